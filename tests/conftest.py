import gc
import os
import pathlib

# These must come before JAX starts.
# A real mesh on a machine with no accelerator.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("KERAS_BACKEND", "jax")
# Compiling is most of the tests' time, so a second run reads the executables from disk.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parent.parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES", "-1")
# JAX keeps millions of objects from tracing, and the usual rate of collection costs a tenth of the time.
gc.set_threshold(100_000)


def pytest_configure(config):
    # Older versions of Keras get this from NumPy 2 whenever a variable is read.
    config.addinivalue_line("filterwarnings", "ignore:__array__ implementation:DeprecationWarning")
