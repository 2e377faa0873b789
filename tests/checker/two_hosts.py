"""One of two processes that train together. Only the second one's data goes bad."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stablenum as sn


def main(port, rank, folder):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}")
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))

    def step(w, x):
        return w + jnp.log(x)

    for lag in (0, 2):
        w = jax.make_array_from_process_local_data(rows, np.zeros(4, np.float32))
        try:
            with sn.guard(jax.jit(step), lag=lag, dump=folder) as guarded:
                for i in range(8):
                    local = np.array([1, 1, -1 if (i, rank) == (3, 1) else 1, 1], np.float32)
                    w = guarded(w, jax.make_array_from_process_local_data(rows, local))
        except sn.NonFiniteError as error:
            origin = error.report.origin
            assert error.dump, error.__notes__
            print(f"lag {lag}: step {error.step}", origin.primitive, origin.index, origin.shard, end=" ")
            print(error.report.examples)
    try:
        sn.guard(jax.jit(step), budget=0)(w, -w)
    except sn.NonFiniteError as error:
        assert error.report.origin is None and "budget" in error.report.notes[0], error
    else:
        raise AssertionError("no failure")
    if rank == 1:  # Alone, it reads a dump of both, and writes one of its own.
        assert sn.load_dump(folder).arrays["x"].min() == -1
        errors = []
        sn.guard(jnp.log, dump=f"{folder}/alone", on_error=errors.append)(-jnp.ones(2))
        assert sn.load_dump(errors[0].dump).arrays["args/0"].tolist() == [-1, -1]


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
