"""Quantises a matrix to float8 with one scale for each block, from a tiled `maxabs`.

`python examples/quantization.py scales.png` also draws the scales, which needs matplotlib.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_tilereduce as tr

BLOCK = 128
FLOAT8 = jnp.float8_e4m3fn
LARGEST = float(jnp.finfo(FLOAT8).max)


def spread(scales: jax.Array, shape: tuple[int, ...], block: int) -> jax.Array:
    """Each element's own scale."""
    return scales.repeat(block, 0).repeat(block, 1)[: shape[0], : shape[1]]


@jax.jit(static_argnames="block")
def quantize(weights: jax.Array, block: int) -> tuple[jax.Array, jax.Array]:
    # `initial` keeps the scale of a block of zeros positive.
    scales = tr.maxabs(weights, tile=block, initial=1e-12) / LARGEST
    return (weights / spread(scales, weights.shape, block)).astype(FLOAT8), scales


def plain_scales(weights: jax.Array) -> jax.Array:
    padded = jnp.pad(weights, [(0, -n % BLOCK) for n in weights.shape])
    return jnp.abs(padded).reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK).max((1, 3), initial=1e-12) / LARGEST


def error(weights: jax.Array, block: int) -> float:
    """The mean relative error of an element after a round trip."""
    codes, scales = quantize(weights, block)
    restored = codes.astype(jnp.float32) * spread(scales, weights.shape, block)
    return float(tr.reduce("mean", restored, weights, map=lambda a, b: abs(a / b - 1), where=weights != 0))


def draw(scales: jax.Array, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"The scale of each {BLOCK} x {BLOCK} block", xlabel="block column", ylabel="block row")
    figure.colorbar(axes.imshow(np.asarray(scales), norm="log"))
    figure.savefig(path)


def main() -> None:
    # Neither length is a multiple of the block. Rows grow in size, and two columns are outliers.
    weights = np.random.default_rng(0).standard_normal((1500, 3000), np.float32)
    weights *= np.geomspace(1e-3, 1, 1500, dtype=np.float32)[:, None]
    weights[:, [700, 2200]] *= 300
    matrix = jnp.asarray(weights)

    scales = quantize(matrix, BLOCK)[1]
    np.testing.assert_allclose(scales, plain_scales(matrix), rtol=1e-6)
    by_block, by_matrix = error(matrix, BLOCK), error(matrix, max(matrix.shape))
    print(f"mean relative error: {by_block:.1%} with {scales.shape} scales, {by_matrix:.1%} with one")
    assert by_block < 0.03 < by_matrix
    if len(sys.argv) > 1:
        draw(scales, sys.argv[1])


if __name__ == "__main__":
    main()
