"""The rows by layer, as a page."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp

from stablenum._primitives import Kind, op_of
from stablenum._ranges.limits import Limits, limits_of
from stablenum._ranges.rows import Range, is_too_large, is_too_small, scale_exponents, share_lost, size
from stablenum._report import render
from stablenum._report.page import Folded, Heading, Page, Rows, Table, Tone
from stablenum._report.render import count

USUAL = "float16"  # The dtype that the summary looks at most closely.
_DTYPES = (USUAL, "bfloat16", "float8_e5m2", "float8_e4m3fn")
_MOST_LAYERS, _MOST_NAMED = 10, 3


def layer_of(row: Range) -> str:
    """Code with no scope goes by its line."""
    return row.scope or render.place(row.file, row.line)


def locate(row: Range) -> str:
    backward = "backward " if row.phase == "backward" else ""
    scope = f" of {row.scope}" if row.scope else ""
    iteration = f", iteration {render.subscript(row.iteration)}" if row.iteration else ""
    return f"{backward}{row.primitive}{scope} at {render.place(row.file, row.line)}{iteration}"


def would_change(rows: Sequence[Range]) -> Callable[[Range], bool]:
    """Returns a test for the rows that a change of the model's dtype would touch.

    Those are not the optimizer's, nor those that a model in mixed precision keeps wide already.
    """
    is_mixed = any(op_of(row.primitive).kind is Kind.PRODUCT and not _is_wide(row) for row in rows)
    return lambda row: not row.after_gradient and not (is_mixed and _is_wide(row))


def _is_wide(row: Range) -> bool:
    return jnp.dtype(row.dtype).itemsize >= 4


def _by_layer(rows: Sequence[Range]) -> dict[str, list[Range]]:
    layers: dict[str, list[Range]] = {}
    for row in rows:
        layers.setdefault(layer_of(row), []).append(row)
    return dict(sorted(layers.items(), key=lambda item: -max(map(size, item[1]))))


def _failing(rows: Sequence[Range], test: Callable[[Range, Limits], bool], limits: Limits) -> list[str]:
    return list(dict.fromkeys(layer_of(row) for row in rows if test(row, limits)))


def _scales(rows: Sequence[Range], limits: Limits) -> str:
    if (exponents := scale_exponents(list(rows), limits)) is None:
        return "-"
    low, high = exponents
    return f"2**{low:.0f} to 2**{high}" if low <= high else f"at most 2**{high}, where some underflow"


def _dtype_table(rows: Sequence[Range], model: Sequence[Range], inputs: Sequence[Range]) -> Table:
    def cell(test: Callable[[Range, Limits], bool], limits: Limits) -> str:
        counts = {"layer": len(_failing(model, test, limits)), "input": len(_failing(inputs, test, limits))}
        return ", ".join(count(number, noun) for noun, number in counts.items() if number) or "none"

    table = []
    for limits in map(limits_of, _DTYPES):
        cells = [cell(test, limits) for test in (is_too_large, is_too_small)]
        table.append([limits.name, _limit(limits), *cells, _scales(rows, limits)])
    return Table(("dtype", "limit", "overflow", "underflow", "loss scale"), table)


def _limit(limits: Limits) -> str:
    return f"{limits.largest:.0f}" if limits.largest < 1e5 else render.number(limits.largest)


def _layer_table(model: Sequence[Range], limits: Limits) -> Table:
    table = []
    for name, rows in _by_layer(model).items():
        top, lost = max(rows, key=size), max(share_lost(row, limits) for row in rows)
        sizes = [[size(row) for row in rows if row.phase == phase] for phase in ("forward", "backward")]
        ratio = size(top) / limits.largest
        table.append(
            [
                name,
                *(render.number(max(each)) if each else "-" for each in sizes),
                f"{render.number(float(f'{ratio:.3g}'))} times" if ratio > 1 else _percent(ratio),
                _percent(lost),
                top.primitive + (f", {render.place(top.file, top.line)}" if top.scope else ""),
            ]
        )
    return Table(
        ("layer", "forward", "backward", f"of {limits.name}'s limit", "lost to 0", "largest in"), table
    )


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{100 * share:.3g}%" if share >= 0.1 else f"{100 * share:.2g}%"


def some(names: Sequence[str]) -> str:
    return render.listed(names, _MOST_NAMED)


def _remarks(rows: Sequence[Range], limits: Limits) -> Iterator[tuple[str, str]]:
    changes, name = would_change(rows), limits.name
    model = list(filter(changes, rows))
    if first := next((row for row in model if is_too_large(row, limits)), None):
        yield "First", f"{locate(first)} reaches {render.number(size(first))}."
    if wide := [row for row in rows if not (row.after_gradient or changes(row))]:
        needed = _failing(sorted(wide, key=size, reverse=True), is_too_large, limits)
        advice = f" Keep them so in {some(needed)}, where {name} would overflow." if needed else ""
        yield "Wide", f"Left out above: {count(len(wide), 'operation')} in {wide[0].dtype}.{advice}"
    small = [row for row in model if not row.scales_with_loss and is_too_small(row, limits)]
    if small:
        small.sort(key=lambda row: -share_lost(row, limits))
        names = some(_failing(small, is_too_small, limits))
        yield "Small", f"Values in {names} underflow {name}, and a loss scale does not multiply them."
    if masked := [row for row in rows if row.mask > limits.last_to_fit]:
        where = f"{render.number(masked[0].mask)} at {render.place(masked[0].file, masked[0].line)}"
        advice = "Take it from jnp.finfo(dtype)."
        yield "Mask", f"A constant of size {where} would be infinite in {name}. {advice}"
    elif any(row.largest > row.peak and not row.mask for row in rows):
        yield "Mask", "Masks of finfo.min are left out. They must be those of the new dtype."
    if later := [row for row in rows if row.after_gradient]:
        over, under = (sum(test(row, limits) for row in later) for test in (is_too_large, is_too_small))
        advice = " Keep the optimizer in float32." if over or under else ""
        yield (
            "Update",
            f"Of {count(len(later), 'operation')} after the gradient, left out above, {over:,} would "
            f"overflow {name} and {under:,} would underflow it.{advice}",
        )


def _input_remarks(inputs: Sequence[Range], limits: Limits) -> Iterator[tuple[str, str]]:
    for test, outcome in ((is_too_large, "overflow"), (is_too_small, "underflow")):
        failing = (row for row in inputs if test(row, limits))
        if names := [row.scope or f"an array read at {layer_of(row)}" for row in failing]:
            yield "Input", f"{some(names)} would {outcome} {limits.name}. Rescale before the cast."


def page(rows: Sequence[Range], inputs: Sequence[Range], notes: Sequence[str]) -> Page:
    model, limits = list(filter(would_change(rows), rows)), limits_of(USUAL)
    inputs = list(filter(would_change(rows), inputs))
    remarks = [*_remarks(rows, limits), *_input_remarks(inputs, limits), *(("Note", note) for note in notes)]
    if not rows:
        return Page([Heading("no float operation ran"), Rows(remarks)], Tone.GOOD)
    wide, layers = len(_failing(model, is_too_large, limits)), count(len(_by_layer(model)), "layer")
    if wide:
        too_large = f"{wide:,} of {layers}"
    elif _failing(inputs, is_too_large, limits):
        too_large = "only an input"
    else:
        too_large = "only a constant" if any(row.mask > limits.last_to_fit for row in rows) else ""
    verdict = too_large or f"none of {layers}"
    backward = sum(row.phase == "backward" for row in rows)
    headline = f"{verdict} would overflow {USUAL} ({count(len(rows), 'operation')}, {backward:,} backward)"
    columns, lines = _layer_table(model, limits)
    shown, rest = list(lines[:_MOST_LAYERS]), lines[_MOST_LAYERS:]
    more = [[f"and {len(rest):,} more", *[""] * (len(columns) - 1)]] if rest else []
    parts = Heading(headline), _dtype_table(rows, model, inputs), Table(columns, shown + more)
    return Page(
        [*parts, Folded("The other layers", Table(columns, rest)), Rows(remarks)],
        Tone.BAD if too_large else Tone.GOOD,
    )
