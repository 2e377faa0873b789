"""One of two processes with a sharded, donating step. Its search never ends, so that it can be killed."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stablenum as sn
from stablenum._replay.host.operations import HostOperations


def step(w, batch):
    return w + jnp.log(batch["x"])


def hang(self):
    print("searching", flush=True)
    threading.Event().wait()


def main(port, rank, folder):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}")
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    HostOperations.go = hang
    guarded = sn.guard(jax.jit(step, donate_argnums=0), dump=folder)
    w = jax.make_array_from_process_local_data(rows, np.zeros(4, np.float32))
    for i in range(8):
        local = np.array([np.e, np.e, -1 if (i, rank) == (3, 1) else np.e, np.e], np.float32)
        w = guarded(w, {"x": jax.make_array_from_process_local_data(rows, local)})


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
