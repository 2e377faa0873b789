"""`ranges`: traces a step, runs it with a probe on each float result, and writes the rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from stablenum._guard.guard import step_of
from stablenum._jaxpr import phases, source
from stablenum._jaxpr.nodes import Node
from stablenum._jaxpr.sites import holds_floats
from stablenum._ranges import cotangents, inputs, notes, tally
from stablenum._ranges.host import MeasuredRun, Total
from stablenum._ranges.limits import limits_of
from stablenum._ranges.masks import Masks
from stablenum._ranges.meter import Meter
from stablenum._ranges.probe import Probe
from stablenum._ranges.results import Ranges
from stablenum._ranges.rows import Range
from stablenum._replay.replay import Replay
from stablenum._replay.search import undisturbed
from stablenum._step.single import trace_call


def ranges(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Ranges:
    """Runs `fn(*args, **kwargs)` once, and measures every float operation, forward and backward.

    Run it in float32 or bfloat16 to learn whether the step would survive float16 or float8, which layers
    must stay wide, and which loss scale it needs. It donates no argument and changes no NNX object. Each
    array is measured on the devices that hold it. Side effects of `fn` happen once.

    Args:
      fn: a step, jitted or not, as `diagnose` takes it.
      *args: its arguments.
      **kwargs: its keyword arguments.

    Returns:
      A row for each operation. Printed, it is a summary by layer.

    Raises:
      TypeError: if JAX cannot trace `fn`.

    Examples:
      >>> import jax, jax.numpy as jnp, stablenum as sn
      >>> def model(x):
      ...     with jax.named_scope("scores"):
      ...         scores = jnp.exp(x)
      ...     return scores / scores.sum()
      >>> first = sn.ranges(model, jnp.array([1.0, 12.0])).overflows("float16")[0]
      >>> first.scope, first.primitive, round(first.largest)
      ('scores', 'exp', 162755)
    """
    step, call = trace_call("ranges", step_of(fn), (args, kwargs))
    with undisturbed():
        replay, arrays = Replay(step), step.placement.put(call.arrays)
        meter = Meter(step.placement.compiler_options, arrays)
        given = inputs.find(replay.body, arrays, step.input_paths, meter)
        masks = Masks({id(each.value): each.mask for each in given})
        masks.run(replay.body, [masks.constant(x, jax.typeof(x)) if np.ndim(x) else None for x in arrays])
        probes = {node: found for node in masks.results if (found := _probes(replay, masks, node))}
        run = MeasuredRun(replay, probes, meter)
        run.run(replay.body, arrays)
    rows = dict(_rows(replay, masks, run.totals))
    remarks = tuple(notes.about(replay, probes, run.totals, rows))
    return Ranges(tuple(rows.values()), remarks, tuple(inputs.rows(given, rows)))


def _probes(replay: Replay, masks: Masks, node: Node) -> list[Probe]:
    mask, given = masks.results[node], masks.operands[node]
    floors = tuple(each.floor if each and each.is_placed else math.inf for each in given)
    return [
        Probe(
            replay.signature(node),
            node.op,
            slot,
            var.aval.dtype,
            mask.floor if mask else math.inf,
            floors,
            excuses_masks=any(each and each.is_placed and each.is_limit for each in given),
        )
        for slot, var in enumerate(node.eqn.outvars)
        if holds_floats(var.aval) and var.aval.size and not notes.is_unfinished_sum(var.aval)
    ]


def _rows(
    replay: Replay, masks: Masks, totals: Mapping[tuple[Node, np.dtype], Total]
) -> Iterator[tuple[tuple[Node, np.dtype], Range]]:
    """Yields each row under the key of its total. Only results of different dtypes make two of one node."""
    order = {node: number for number, node in enumerate(replay.body.walk())}
    scaled = cotangents.scaled_by_loss(replay.body)
    first_scaled = min(map(order.__getitem__, scaled), default=math.inf)
    for (node, dtype), total in sorted(totals.items(), key=lambda item: order[item[0][0]]):
        frames, mask = source.stack(node), masks.results[node]
        depth = source.user_depth(frames)
        holds_number_mask = mask and not mask.is_limit and total.largest >= mask.floor
        row = Range(
            file=None if depth is None else frames[depth].file,
            line=None if depth is None else frames[depth].line,
            scope=replay.scope(node),
            phase="backward" if replay.phases.is_backward(node) else "forward",
            primitive=node.name,
            dtype=dtype.name,
            largest=total.largest,
            iteration=total.iteration,
            peak=total.peak,
            mask=total.largest if holds_number_mask else 0.0,
            overflowed=bool(total.counts[tally.OVERFLOWED]) or total.peak > limits_of(dtype).last_to_fit,
            vanished=int(total.counts[tally.VANISHED]),
            histogram=tally.histogram(total.counts, dtype),
            scales_with_loss=node in scaled,
            after_gradient=order[node] > first_scaled and not phases.is_differentiated(node),
        )
        yield (node, dtype), row
