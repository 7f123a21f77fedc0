"""Statistics of a stream that is seen one chunk at a time, with gaps in it, by accumulators."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_tilereduce as tr

SENSORS = 64


def chunks() -> Iterator[np.ndarray]:
    """Readings that lie far from zero, where a sum of squares would lose their spread. NaN marks a gap."""
    rng = np.random.default_rng(0)
    for _ in range(16):
        chunk = 30_000 + rng.standard_normal((8192, SENSORS), np.float32)
        yield np.where(rng.random(chunk.shape) < 0.01, np.nan, chunk)


@jax.jit
def update(seen: dict[str, Any], chunk: jax.Array) -> dict[str, Any]:
    operators = {"low": "min", "high": "max", "moments": "moments"}
    return tr.reduce(operators, chunk, axis=0, where=~jnp.isnan(chunk), initial=seen)


def main() -> None:
    seen: dict[str, Any] = {
        "low": np.full(SENSORS, np.inf, np.float32),
        "high": np.full(SENSORS, -np.inf, np.float32),
        "moments": tr.Moments.empty(SENSORS),
    }
    for chunk in chunks():
        seen = update(seen, chunk)
    moments = seen["moments"]
    print(f"sensor 0: {moments.count[0]} readings from {seen['low'][0]:.2f} to {seen['high'][0]:.2f}")
    print(f"          mean {moments.mean[0]:.2f}, standard deviation {moments.std()[0]:.4f}")

    # jnp needs the whole stream at once, and needs it centred to be as accurate.
    centred = jnp.concatenate(list(chunks())) - 30_000
    np.testing.assert_array_equal(moments.count, jnp.sum(~jnp.isnan(centred), 0))
    np.testing.assert_array_equal(seen["low"], jnp.nanmin(centred, 0) + 30_000)
    np.testing.assert_array_equal(seen["high"], jnp.nanmax(centred, 0) + 30_000)
    np.testing.assert_allclose(moments.mean, jnp.nanmean(centred, 0) + 30_000, rtol=2e-7)
    np.testing.assert_allclose(moments.std(), jnp.nanstd(centred, 0), rtol=1e-4)


if __name__ == "__main__":
    main()
