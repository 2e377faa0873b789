"""Writes a program, gets its patch, applies that with git, and runs what comes of it."""

import runpy
import subprocess
import textwrap

import jax
import numpy as np

import stablenum as sn

HEADER = "import jax\nimport jax.numpy as jnp\n\n\n"


def write(folder, source, name="train.py", header=HEADER):
    (folder / name).write_text(header + textwrap.dedent(source).lstrip("\n"))
    return folder / name


def load(file):
    """The file defines `step`, and `args` too unless the test has them."""
    names = runpy.run_path(str(file))
    return names["step"], names.get("args")


def apply(patch, folder):
    subprocess.run(["git", "apply", "-"], input=patch.encode(), cwd=folder, check=True)


def added(patch):
    return [line[1:].strip() for line in patch.splitlines()[2:] if line.startswith("+")]


def cured(file, *args):
    """Returns the report, and what the patched file gives."""
    step, own = load(file)
    report = sn.diagnose(step, *(args or own))
    assert report.patch, str(report)
    apply(report.patch, file.parent)
    step, own = load(file)
    return report, step(*(args or own))


def refused(file, *args):
    step, own = load(file)
    report = sn.diagnose(step, *(args or own))
    assert not report.ok and report.patch is None and not report.trial.replacement, str(report)
    assert "failed:" not in report.trial.words
    return report


def assert_true(got, true, tolerance=1e-4):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(true), strict=True):
        np.testing.assert_allclose(np.float64(x), y, rtol=0, atol=tolerance * np.abs(y).max() + 1e-7)
