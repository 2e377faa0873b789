"""What a dump records about the run that wrote it."""

from __future__ import annotations

import collections
import dataclasses
import importlib.metadata
import math
import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

_PACKAGES = ("jaxlib", "numpy", "flax", "optax", "chex", "orbax-checkpoint")
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable")


@dataclasses.dataclass(frozen=True)
class About:
    """What only the guard knows of a failing call.

    Attributes:
      argument_names: the report's name for each positional argument.
    """

    step_name: str
    argument_names: Sequence[str]
    options: Mapping[str, Any]


def _plain(x: Any) -> Any:
    if isinstance(x, (tuple, list)):
        return list(map(_plain, x))
    is_json = x is None or type(x) in (bool, int, str) or (type(x) is float and math.isfinite(x))
    return x if is_json else str(x)


def environment() -> dict[str, Any]:
    """Returns the versions, JAX's options and the devices, as JSON data."""
    return {
        "versions": {
            "stablenum": sys.modules["stablenum"].__version__,
            "python": platform.python_version(),
            "jax": jax.__version__,
            **{name: importlib.metadata.version(name) for name in _PACKAGES},
        },
        "jax_options": {name: _plain(getattr(jax.config, name)) for name in _JAX_OPTIONS},
        "devices": dict(collections.Counter(device.device_kind for device in jax.devices())),
        "processes": jax.process_count(),
    }


def record(about: About, leaves: Sequence[Any]) -> dict[str, Any]:
    """Returns JSON data. The meshes are those of the arrays among `leaves`."""
    shardings = [x.sharding for x in leaves if isinstance(x, jax.Array)]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.sharding.NamedSharding)]
    shapes = dict.fromkeys(tuple(mesh.shape.items()) for mesh in meshes)
    return {
        "step_name": about.step_name,
        "options": {name: _plain(value) for name, value in about.options.items()},
        **environment(),
        "meshes": [{str(axis): size for axis, size in shape} for shape in shapes],
    }
