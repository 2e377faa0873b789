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


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
