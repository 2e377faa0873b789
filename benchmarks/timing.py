"""Timing that stands up to a noisy machine: contenders take turns, and each turn gives a ratio."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

TURNS = 25
TURN_SECONDS = 0.12

Loop = Callable[[int], Any]  # Makes that many calls, and returns the last result.
Table = list[list[str]]


def announce(what: str) -> None:
    print(f"measuring {what}", file=sys.stderr, flush=True)


def markdown(table: Table) -> str:
    head, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def as_code(name: str) -> str:
    """Spells a function, which may be followed by a comma and a variant."""
    function, comma, variant = name.partition(",")
    return f"`{function}`{comma}{variant}"


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def repeat(fn: Callable[..., Any], *args: Any) -> Loop:
    def loop(count: int) -> Any:
        for _ in range(count):
            out = fn(*args)
        return out

    return loop


def train(step: Callable[..., Any], state: Any, batch: Any) -> Loop:
    def loop(count: int) -> Any:
        nonlocal state
        for _ in range(count):
            state, _ = step(state, batch)
        getattr(step, "flush", lambda: None)()
        return state

    return loop


def per_call(loop: Loop, count: int) -> float:
    return seconds(lambda: loop(count)) / count


def turns(bare: Loop, other: Loop) -> list[tuple[float, float]]:
    """Returns the seconds per call of both, for each turn."""
    for loop in (bare, other):
        per_call(loop, 2)
    count = max(2, round(TURN_SECONDS / per_call(bare, 2)))
    return [(per_call(bare, count), per_call(other, count)) for _ in range(TURNS)]


def ratio(bare: Loop, other: Loop) -> float:
    return statistics.median(b / a for a, b in turns(bare, other))
