"""Runs the checks, and prints each row as it ends, so that a crash or a hang shows where it was."""

from __future__ import annotations

import os
import platform
import time
import traceback
from collections.abc import Callable

import jax

from stablenum._dump import about, show
from stablenum._report.render import printable
from stablenum._selfcheck import checker, functions, rounding, training
from stablenum._selfcheck.compare import Mismatch

# A check raises if its promise is broken, and may return a remark.
CHECKS: dict[str, Callable[[], str | None]] = {
    "safe functions at singular points": functions.singular_points,
    "safe functions near a dtype's limits": functions.limits,
    "safe functions hide no NaN": functions.nans_stay,
    "batch norm": functions.batch_statistics,
    "guard leaves a healthy run as it is": checker.same_run,
    "half-precision overflows": checker.overflows,
    "origins, forward and backward": checker.origins,
    "origins in loops": checker.loops,
    "origins in shards": checker.shards,
    "origins under set_mesh": checker.ambient_mesh,
    "kept inputs and dumps": checker.dumps,
    "skipping and clipping": training.skipping,
    "skipping spikes": training.spikes,
    "stabilize gives true derivatives": training.repairs,
    "precision finds lost digits": rounding.lost_digits,
    "guard's cost": training.cost,
}


def _environment() -> list[tuple[str, str]]:
    found, backend = about.environment(), jax.devices()[0].client
    settings = {
        name: value for name, value in os.environ.items() if name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
    }
    return [
        *show.software_and_devices(found),
        ("Backend", " ".join(f"{backend.platform}, {backend.platform_version}".split())),
        ("System", platform.platform()),
        ("Options", show.pairs(found["jax_options"] | settings, "=")),
    ]


def run() -> bool:
    """Returns whether every check passed."""
    for label, value in _environment():
        print(printable(f"{label:9} {value}"))
    width, failures = max(map(len, CHECKS)), {}
    print(f"\n{'Check':{width}}  Result  Seconds")
    for name, check in CHECKS.items():
        print(f"{name:{width}}", end="  ", flush=True)
        began = time.perf_counter()
        try:
            verdict, remark = "timed" if check is training.cost else "ok", check()
        except Exception as error:  # Whatever it is, the other checks still run.
            failures[name] = str(error) if isinstance(error, Mismatch) else traceback.format_exc()
            verdict, remark = "FAILED", None
        print(f"{verdict:6}  {time.perf_counter() - began:7.1f}  {remark or ''}".rstrip(), flush=True)
    for name, text in failures.items():
        print(f"\nFAILED {name}:", *(f"  {printable(line)}" for line in text.splitlines()), sep="\n")
    if failures:
        print(f"\n{len(failures)} of {len(CHECKS)} checks failed. Put all of this output in a bug report.")
    else:
        print("\nAll checks passed.")
    return not failures
