"""Measures stablenum beside its peers: python -m benchmarks [--write] [section ...]"""

from __future__ import annotations

import argparse
import os
import pathlib
import platform
import re
import subprocess
import sys

import jax

from benchmarks import (
    accuracy,
    auditing,
    failing,
    functions,
    healthy,
    measuring,
    memory,
    rounding,
    spiking,
    timing,
    warning,
)

SECTIONS = {
    section.__name__: section
    for section in (
        healthy.steps,
        healthy.host,
        warning.warnings_of_spikes,
        spiking.spikes,
        spiking.spike_cost,
        failing.failures,
        failing.patches,
        memory.memory,
        auditing.audits,
        measuring.measurements,
        rounding.precision,
        functions.speed,
        accuracy.accuracy,
    )
}
PAGE = pathlib.Path(__file__).parent.parent / "docs" / "performance.md"


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = pathlib.Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}"


def measure(name: str, write: bool) -> None:
    table = timing.markdown(SECTIONS[name]())
    text = f"{SECTIONS[name].__doc__}. JAX {jax.__version__}, {hardware()}.\n\n{table}\n"
    print(text, flush=True)
    if write:
        before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
        PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    parser.add_argument("--write", action="store_true", help="put the tables in docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    if len(options.sections) == 1:
        return measure(options.sections[0], options.write)
    # Each gets a new process, so that what one leaves on the heap does not slow the next.
    flags = ["--write"] if options.write else []
    for name in options.sections or SECTIONS:
        subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)


if __name__ == "__main__":
    main()
