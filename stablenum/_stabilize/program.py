"""A function, or one of its derivatives, in the two forms that a repair needs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stablenum._mesh import on_any_shard
from stablenum._stabilize.rules import Arrays, Flat, float_jvp, floats, placed


class Outcome(NamedTuple):
    """What one run of a program gives.

    Attributes:
      results: its float results.
      sound: for each, where the value that it is a derivative of is finite. Nothing else is repaired.
      values: those values. Where they jump, the limit of the derivative is not the derivative.
    """

    results: Arrays
    sound: Arrays
    values: Arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function of flat arrays.

    Attributes:
      plain: computes it as JAX would.
      careful: computes it with the formulas that a repair starts from.
      arity: the number of its arguments.
      moving: the arguments with respect to which a derivative was taken.
      linear: the arguments that are tangents or cotangents.
      gradient_of: if it is a first derivative in reverse mode, the argument that each result belongs to.
      tangent_of: if it is one in forward mode, the argument that each of its tangents belongs to.
      can_fail: whether it holds a derivative, and so may need a repair.
      has_refs: whether it makes a `jax.Ref`.
      linearize: whether its tangents must come from `jax.linearize` to be transposed.
      avals: the types of its results, if they are known without tracing.
    """

    plain: Flat
    careful: Callable[..., Outcome]
    arity: int
    moving: frozenset[int] = frozenset()
    linear: frozenset[int] = frozenset()
    gradient_of: tuple[int, ...] = ()
    tangent_of: tuple[int, ...] = ()
    can_fail: bool = False
    has_refs: bool = False
    linearize: bool = False
    avals: tuple[Any, ...] = ()

    def result_types(self, args: Sequence[jax.Array]) -> Sequence[Any]:
        return self.avals or jax.make_jaxpr(self.plain)(*args).out_avals

    def only(self, kept: Sequence[int]) -> Program:
        """Returns a derivative with fewer results."""

        def plain(*args: jax.Array) -> Arrays:
            results = self.plain(*args)
            return [results[i] for i in kept]

        def careful(*args: jax.Array) -> Outcome:
            results, sound, values = self.careful(*args)
            return Outcome([results[i] for i in kept], [sound[i] for i in kept], values)

        return dataclasses.replace(self, plain=plain, careful=careful)

    def jvp(self, moving: Sequence[int]) -> Program:
        """Returns the tangents as a function of the arguments, and then of the tangents of `moving`."""
        count = self.arity

        def plain(*args: jax.Array) -> Arrays:
            return float_jvp(self.plain, args[:count], dict(zip(moving, args[count:], strict=True)))[1]

        def careful(*args: jax.Array) -> Outcome:
            def of_moving(*given: jax.Array) -> tuple[Arrays, Outcome]:
                outcome = self.careful(*placed(args[:count], moving, given))
                return outcome.results, outcome

            primals = tuple(args[i] for i in moving)
            _, tangents, outcome = jax.jvp(of_moving, primals, args[count:], has_aux=True)
            return outcome._replace(results=tangents)

        return self._derived(plain, careful, moving, len(moving), tangent_of=moving)

    def vjp(self, moving: Sequence[int], used: Sequence[int]) -> Program:
        """Returns the gradients as a function of the arguments, and then of the cotangents of `used`."""
        count = self.arity

        def plain(*args: jax.Array) -> Arrays:
            def of_moving(*given: jax.Array) -> Arrays:
                results = floats(self.plain(*placed(args[:count], moving, given)))
                return [results[i] for i in used]

            return list(jax.vjp(of_moving, *(args[i] for i in moving))[1](list(args[count:])))

        def careful(*args: jax.Array) -> Outcome:
            def of_moving(*given: jax.Array) -> tuple[Arrays, Outcome]:
                outcome = self.careful(*placed(args[:count], moving, given))
                return [outcome.results[i] for i in used], outcome

            _, pull_back, outcome = jax.vjp(of_moving, *(args[i] for i in moving), has_aux=True)
            gradients, cotangents = list(pull_back(list(args[count:]))), args[count:]
            unsound = [(~outcome.sound[i] & (ct != 0)).any() for i, ct in zip(used, cotangents, strict=True)]
            sound = ~on_any_shard(functools.reduce(jnp.logical_or, unsound))
            # An auxiliary result, such as a count of distances above zero, is free to jump.
            values = outcome.values if self.can_fail else [outcome.values[i] for i in used]
            return Outcome(gradients, [sound] * len(gradients), values)

        return self._derived(plain, careful, moving, len(used), gradient_of=moving)

    def _derived(
        self,
        plain: Flat,
        careful: Callable[..., Outcome],
        moving: Sequence[int],
        added: int,
        gradient_of: Sequence[int] = (),
        tangent_of: Sequence[int] = (),
    ) -> Program:
        arity = self.arity + added
        linear = self.linear.union(range(self.arity, arity))
        return dataclasses.replace(
            self,
            plain=plain,
            careful=careful,
            arity=arity,
            moving=self.moving.union(moving),
            linear=linear,
            gradient_of=() if self.can_fail else tuple(gradient_of),
            tangent_of=() if self.can_fail else tuple(tangent_of),
            can_fail=True,
            avals=(),
        )

    def vmap(self, dims: Sequence[int | None], size: int) -> Program:
        def careful(*args: jax.Array) -> Outcome:
            results, sound, values = self.careful(*args)
            return Outcome(
                results, [jnp.broadcast_to(ok, x.shape) for ok, x in zip(sound, results, strict=True)], values
            )

        plain, mapped = (jax.vmap(fn, tuple(dims), axis_size=size) for fn in (self.plain, careful))
        return dataclasses.replace(self, plain=plain, careful=mapped, avals=())  # type: ignore[arg-type]
