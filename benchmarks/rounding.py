"""What `precision` costs. Each figure comes from a new process, so that its peak memory is its own."""

from __future__ import annotations

import json
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp

import stablenum as sn
from benchmarks import timing
from benchmarks.models import Workload
from benchmarks.timing import Table

_CASES = ("sound", "with a finding in the update", "with a finding in the layers")


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure(case: str, is_bare: bool) -> tuple[float, float]:
    """Returns the seconds of one first call, and the bytes by which it raises the process's peak."""
    is_sound, start = case == _CASES[0], _peak()
    step, state, batch = Workload("transformer", depth=12).make()
    if case == _CASES[1]:  # In bfloat16, weights near 1 cannot take an update of 1e-4.
        state["params"] = jax.tree.map(lambda x: x.astype(jnp.bfloat16), state["params"])
    if case == _CASES[2]:  # Flax's layer norm takes the variance in one pass.
        state["params"]["Dense_0"]["bias"] += 1500
    jax.block_until_ready(state)
    jax.clear_caches()
    found: list[sn.Precision] = []
    bare = jax.jit(step)
    seconds = timing.seconds(
        lambda: bare(state, batch) if is_bare else found.append(sn.precision(bare, state, batch))
    )
    if found and (found[0].ok != is_sound or bool(found[0].origins) == is_sound):
        raise RuntimeError(f"{case}: {found[0]}")
    return seconds, _peak() - start


def _in_a_new_process(*args: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.rounding", *args]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def precision() -> Table:
    """`precision` on a 12-layer transformer's train step, and in brackets as a ratio to the bare step"""
    table = [["", "bare first call", "`precision`", "bare host memory", "`precision`"]]
    for case in _CASES:
        timing.announce(f"precision, {case}")
        (first, used), (seconds, peak) = (_in_a_new_process(case, kind) for kind in ("bare", "precision"))
        time, memory = (
            f"{seconds:.1f} s ({seconds / first:.1f})",
            f"{peak / 2**20:,.0f} MiB ({peak / used:.1f})",
        )
        table.append([case, f"{first:.1f} s", time, f"{used / 2**20:,.0f} MiB", memory])
    return table


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2] == "bare")))
