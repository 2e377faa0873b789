"""What a user told `jit`, so that a rewritten program can be compiled in the same way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.layout import Format

from stablenum._jaxpr.nodes import Body

Place = Format | jax.sharding.Sharding | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """For each array that goes in or comes out, its sharding, memory kind and layout, or None for any."""

    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]
    donated: tuple[int, ...] = ()
    keep_unused: bool = False
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_jit(cls, params: Mapping[str, Any], skipped: int = 0) -> Placement:
        """Reads the parameters of a `jit` equation, less its first `skipped` operands."""
        return cls(
            _places(params["in_shardings"], params["in_layouts"])[skipped:],
            _places(params["out_shardings"], params["out_layouts"]),
            tuple(i for i, gives in enumerate(params["donated_invars"][skipped:]) if gives),
            params["keep_unused"],
            dict(params["compiler_options_kvs"]),
        )

    @classmethod
    def of_wrapper(cls, body: Body) -> Placement:
        """Reads the `jit` that a wrapper such as `nnx.jit` or `pmap` passes its arguments to."""
        places: dict[int, Place] = {}
        donated, keep_unused = set(), False
        for eqn in (node.eqn for node in body.nodes if node.name == "jit"):
            inner = cls.of_jit(eqn.params)
            places.update(
                zip(map(id, (*eqn.invars, *eqn.outvars)), inner.inputs + inner.outputs, strict=True)
            )
            donated |= {id(eqn.invars[i]) for i in inner.donated}
            keep_unused |= inner.keep_unused
        return cls(
            tuple(places.get(id(var)) for var in body.invars),
            tuple(places.get(id(atom)) for atom in body.outvars),
            tuple(i for i, var in enumerate(body.invars) if id(var) in donated),
            keep_unused,
        )

    @classmethod
    def anywhere(cls, body: Body) -> Placement:
        return cls((None,) * len(body.invars), (None,) * len(body.outvars))

    def put(self, arrays: Sequence[Any]) -> list[Any]:
        """Shards the arrays that go in as the step would, for code that is not compiled with it."""
        shardings = [place.sharding if isinstance(place, Format) else place for place in self.inputs]
        return [
            x if sharding is None or getattr(x, "committed", False) else jax.device_put(x, sharding)
            for x, sharding in zip(arrays, shardings, strict=True)
        ]

    def jit(self, fn: Callable[..., tuple[list[jax.Array], Any]]) -> Callable[..., Any]:
        """Compiles a function of the step's arrays that returns the step's results and something more."""
        return jax.jit(
            fn,
            in_shardings=self.inputs,
            out_shardings=(list(self.outputs), None),
            donate_argnums=self.donated,
            keep_unused=self.keep_unused,
            compiler_options=dict(self.compiler_options),
        )


def _places(shardings: Sequence[Any], layouts: Sequence[Any]) -> tuple[Place, ...]:
    known = [s if isinstance(s, jax.sharding.Sharding) else None for s in shardings]
    return tuple(s if layout is None else Format(layout, s) for s, layout in zip(known, layouts, strict=True))
