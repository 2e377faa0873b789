"""Leaves and their paths."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(x: Any) -> bool:
    return isinstance(x, (jax.Array, np.ndarray, np.generic))


def is_inexact(x: Any) -> bool:
    """Tells whether an array or an abstract value could hold a NaN."""
    dtype = getattr(x, "dtype", None)
    return dtype is not None and not isinstance(x, type) and jnp.issubdtype(dtype, jnp.inexact)


def inexact_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def path_name(root: str, path: Iterable[Any]) -> str:
    """Spells a key path as `root/params/kernel`. Brackets would clash with glob patterns."""
    # An NNX variable keeps its array in `.value`, which tells the reader nothing.
    keys = tuple(path)
    if len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value") and hasattr(keys[-2], "key"):
        keys = keys[:-1]
    return "/".join(filter(None, (root, jax.tree_util.keystr(keys, simple=True, separator="/"))))


def named_leaves(tree: Any, root: str = "") -> list[tuple[str, Any]]:
    return [(path_name(root, path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
