"""One of the two processes that test_sharding.py starts: `distributed_worker.py ADDRESS RANK`."""

import sys

import jax
import numpy as np
import reference
import samples
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from operators import DIGEST

import jax_tilereduce as tr


def main(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert jax.device_count() == 4

    def call(x):
        return tr.reduce((DIGEST, "argmax", "var"), x, axis=1), tuple(tr.top_k(x, 3))

    x = samples.values((3, 400), np.int32)
    expected = tuple(reference.reduce(name, x, 1) for name in ("digest", "argmax", "var")), reference.top_k(x, 3)
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((4,), ("d",), (axis_type,))
        sharded = jax.make_array_from_callback(x.shape, NamedSharding(mesh, PartitionSpec(None, "d")), x.__getitem__)
        with jax.set_mesh(mesh):
            reference.check(jax.jit(call, out_shardings=NamedSharding(mesh, PartitionSpec()))(sharded), expected)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
