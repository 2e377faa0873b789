"""Compiles and runs a step in float64, on the host where that is possible."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from stablenum._jaxpr import effects, source
from stablenum._jaxpr.nodes import Body, Node, Value
from stablenum._primitives import Kind
from stablenum._step.traced import TracedStep
from stablenum._wide import evaluator, operations
from stablenum._wide.evaluator import Given, WideEvaluator, Wiring
from stablenum._wide.operations import DOUBLE, OWN, SINGLE

Line = tuple[str | None, int | None]  # The user's file and line.
Records = Mapping[Node, Sequence[np.ndarray]]
# A loop that iterates until nothing changes can cycle for ever in float64. A small one is here in seconds.
_MOST_TRIPS = 10_000_000
# With excess precision, XLA drops a cast to float16 that a cast back follows.
_OPTIONS = {"xla_allow_excess_precision": False}
_QUICK_ON_CPU = {"xla_backend_optimization_level": 1}


class WideRun(NamedTuple):
    """The results of one run.

    Attributes:
      outputs: the step's flat results. Floats are in float64, and a key is its data.
      records: the results of each recorded node. Their first axes are for the shards and then the scans
        around it. Of a `while`, or a scan that would take too much room, only the last iteration is kept.
      trips: the most that a `while` made.
      is_cut_off: whether a `while` was stopped before its end, so that the outputs mean nothing.
      not_widened: the operations that ran in their own dtypes, other than those of `jax.random`.
    """

    outputs: list[np.ndarray]
    records: Records
    trips: int
    is_cut_off: bool
    not_widened: Sequence[Node]


def _is_key(x: Value) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def to_host(x: Value) -> np.ndarray:
    """Returns the whole of an array, or the data of a key. Every process that holds a part must call this."""
    x = jax.random.key_data(x) if _is_key(x) else x
    is_here = not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
    return np.asarray(x) if is_here else multihost_utils.process_allgather(x, tiled=True)


def line_of(node: Node) -> Line:
    frames = source.stack(node)
    depth = source.user_depth(frames)
    return (None, None) if depth is None else frames[depth][:2]


class WideStep:
    """A traced step, from which programs in float64 are made.

    Args:
      body: an unfolding of the step, if the caller has one whose nodes it will name.
      platform: whose products to imitate where they round. By default, that of the step's own devices.

    Raises:
      ValueError: if the step has a side effect that can neither be left out nor repeated.
    """

    def __init__(self, step: TracedStep, body: Body | None = None, platform: str | None = None) -> None:
        self.body, self.platform = body or step.unfold(expand=True), platform or jax.default_backend()
        self.nodes, taped = list(self.body.walk()), effects.recordable(self.body)
        for node in self.nodes:
            has_effect = node.op.kind is Kind.EFFECT or node.eqn.params.get("has_side_effect")
            if has_effect and node not in taped and any(var.aval.size for var in node.eqn.outvars):
                raise ValueError(
                    f"The float64 run needs the results of `{node.name}`, and cannot get them without "
                    "repeating its side effect. Those of an `io_callback` are kept, unless it is inside a "
                    "`while_loop` or a `shard_map`. Pass its results to the step as an argument."
                )
        self._own = [node for node in self.nodes if not evaluator.is_draw(node)]
        foreign = filter(evaluator.is_foreign, self._own)
        self.not_widened = [node for node in foreign if not any(map(effects.quiet_branch, node.lineage()))]
        self.device = self._choose_device()
        self.consts = jax.tree.map(self.place, [body.consts for body in evaluator.closures(self.body)])
        self.tapes: effects.Tapes = []

    def with_tapes(self, tapes: effects.Tapes) -> WideStep:
        """Returns it with the results that its `io_callback`s gave in the real run. It cannot run without."""
        other = copy.copy(self)
        other.tapes = jax.tree.map(self.place, tapes)
        return other

    @functools.cached_property
    def rounding(self) -> list[Node]:
        """The nodes that can round, in program order."""
        return [node for node in self._own if operations.can_round(node) and not evaluator.is_foreign(node)]

    @functools.cached_property
    def choices(self) -> list[Node]:
        return list(filter(operations.is_choice, self._own))

    def is_below_single(self, node: Node) -> bool:
        """Tells whether the node would round less in true float32."""
        return operations.width(node) < SINGLE or bool(operations.product_bits(node, self.platform))

    def _choose_device(self) -> Any:
        """The host has float64, which a TPU lacks, and the most memory. But it runs no accelerator's kernel,
        and the "rbg" generator draws other bits there.
        """
        has_kernel = any(n.op.kind is Kind.OPAQUE and n.name != "pure_callback" for n in self.not_widened)
        draws = (
            atom.aval.dtype for node in self.nodes if node.name == "random_bits" for atom in node.eqn.invars
        )
        if not has_kernel and not any("rbg" in dtype.name for dtype in draws):
            with contextlib.suppress(RuntimeError):  # `JAX_PLATFORMS` may leave the host out.
                return jax.local_devices(backend="cpu")[0]
        return jax.local_devices()[0]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """These hold in this thread alone."""
        with (
            jax.enable_x64(True),
            jax.set_mesh(None),
            jax.default_device(self.device),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            yield

    def place(self, x: Value) -> jax.Array:
        data = to_host(x)
        with self.settings():
            placed = jax.device_put(data, self.device)
            return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(x)) if _is_key(x) else placed

    def inputs(self, arrays: Sequence[Value]) -> list[Value]:
        """Brings the step's arrays to the device, each with the value that it has in the step's own dtype."""
        pairs = zip(arrays, (var.aval.dtype for var in self.body.invars), strict=True)
        return [self.place(x if _is_key(x) else np.asarray(to_host(x), dtype)) for x, dtype in pairs]

    def in_float64(self, inputs: Sequence[Value]) -> list[Value]:
        """Widens `inputs` on the host, so that one executable also takes values that their dtypes lack."""
        return operations.widened([x if _is_key(x) else np.asarray(x) for x in inputs], self.body.invars)


class WideProgram:
    """One executable. Each call says anew which of the `rounding` nodes round, so it compiles once.

    Args:
      recorded: the nodes whose results come back.
      sample: the most elements to record of each result, or None for all.
      outputs: the positions of the step's results that come back, or None for all.
      walker: makes the evaluator.
    """

    def __init__(
        self,
        wide: WideStep,
        rounding: Sequence[Node] = (),
        recorded: Sequence[Node] = (),
        sample: int | None = None,
        outputs: Sequence[int] | None = None,
        walker: Callable[..., WideEvaluator] = WideEvaluator,
    ) -> None:
        numbers = ({node: i for i, node in enumerate(nodes)} for nodes in (rounding, recorded))
        self._wide, self._wiring = wide, (wiring := Wiring(wide.platform, *numbers, sample))  # type: ignore[call-arg,arg-type]

        def program(arrays: list[Value], given: Given, records: dict[int, list[Value]]) -> Any:
            walk = walker(wide.body, wiring, given, records)
            outs = walk.run(wide.body, operations.widened(arrays, wide.body.invars))
            return outs if outputs is None else [outs[i] for i in outputs], walk.state

        quick = _QUICK_ON_CPU if wide.device.platform == "cpu" else {}
        self._run = jax.jit(program, compiler_options=_OPTIONS | quick)

    def __call__(
        self,
        inputs: Sequence[Value],
        bits: Mapping[Node, int] | None = None,
        repeated: Records | None = None,
        most_trips: int = _MOST_TRIPS,
        extra: Any = None,
    ) -> WideRun:
        """Runs the step on `WideStep.inputs`.

        Args:
          bits: `OWN` or `SINGLE` for each node that rounds.
          repeated: records of choices from an earlier run, which this one makes in the same way.
        """
        wide, wiring, bits, repeated = self._wide, self._wiring, bits or {}, repeated or {}
        levels = {level: wide.place(np.int32(level)) for level in (OWN, SINGLE, DOUBLE)}
        given = Given(
            wide.consts,
            wide.tapes,
            [levels[bits.get(node, DOUBLE)] for node in wiring.rounding],
            [np.bool_(node in repeated) for node in wiring.recorded],
            np.int32(min(most_trips, _MOST_TRIPS)),
            extra,
        )
        records = {
            number: list(repeated.get(node) or evaluator.blank_record(node, wiring.sample))
            for node, number in wiring.recorded.items()
        }
        with wide.settings():
            outs, (found, trips) = jax.tree.map(to_host, self._run(list(inputs), given, records))
        by_node = {node: found[number] for node, number in wiring.recorded.items()}
        return WideRun(outs, by_node, int(trips), bool(trips >= given.most_trips), wide.not_widened)
