"""Reductions of an array that is sharded over every device. Without a GPU, the CPU plays four devices."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_tilereduce as tr

OPERATORS = ("mean", "var", "argmax")


def column_statistics(x: jax.Array) -> tuple[jax.Array, ...]:
    """With explicit mesh axes, the call is the one that you would write for a single device."""
    return tr.reduce(OPERATORS, x, axis=0)


@jax.shard_map(in_specs=jax.P("rows"), out_specs=jax.P())
def column_statistics_by_hand(shard: jax.Array) -> tuple[jax.Array, ...]:
    """Inside `shard_map`, `axis_name` finishes the reduction across devices."""
    return tr.reduce(OPERATORS, shard, axis=0, axis_name="rows")


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.device_count()
    x = np.random.default_rng(0).standard_normal((4096 * devices, 256), np.float32)
    expected = jnp.mean(x, 0), jnp.var(x, 0), jnp.argmax(x, 0)

    with jax.set_mesh(jax.make_mesh((devices,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(x, jax.P("rows"))
        print(f"{jax.typeof(sharded)} on {devices} device(s)")
        for fn in (column_statistics, column_statistics_by_hand):
            print(f"{fn.__name__}: {tr.explain(fn, sharded)}")
            for result, plain in zip(jax.jit(fn)(sharded), expected, strict=True):
                np.testing.assert_allclose(result, plain, rtol=1e-5, atol=1e-6)
    print("both match jnp on one device")


if __name__ == "__main__":
    main()
