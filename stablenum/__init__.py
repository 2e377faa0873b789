"""Prevent, find and repair NaNs in JAX."""

import importlib as _importlib
import typing as _typing

__version__ = "0.3.0"
_SUBMODULES = ("linen", "nnx", "keras")  # Each is loaded by itself, since Flax and Keras are slow to import.

if _typing.TYPE_CHECKING:
    from stablenum._api import *  # noqa: F403
else:
    # Nothing imports JAX before a name is used. A program under `stablenum run` may have to set it up first.

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = _importlib.import_module(f"{__name__}._api")
            globals().update({public: getattr(api, public) for public in ["__all__", *api.__all__]})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
