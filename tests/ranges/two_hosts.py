"""One of two processes that measure together. Neither can read the other's rows of the batch."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import stablenum as sn


def main(port, rank):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    x, w = (
        jax.make_array_from_process_local_data(jax.NamedSharding(mesh, spec), np.float32(local))
        for spec, local in [(jax.P("data"), np.arange(4) + 4 * rank), (jax.P(), [2])]
    )
    found = sn.ranges(lambda w, x: w - jnp.sum(x * -w), w, x)
    print("rows", [(row.primitive, row.largest, sum(row.histogram.values())) for row in found.rows])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
