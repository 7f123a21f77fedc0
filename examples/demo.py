"""A first look: reductions under jit, vmap and grad, each checked against NumPy, with what ran them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_tilereduce as tr


def show(title: str, fn: Callable[[Any], Any], x: np.ndarray, expected: Any) -> None:
    """Runs `fn` under jit, compares it with NumPy's answer, and prints what ran."""
    print(f"\n{title}")
    for decision in tr.explain(fn, x):
        print(f"  {decision}")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), jax.jit(fn)(x), expected)
    print("  matches NumPy")


def main() -> None:
    print(f"jax_tilereduce {tr.__version__}, JAX {jax.__version__}, on {jax.devices()[0].device_kind}")
    x = np.random.default_rng(0).standard_normal((8, 1024, 2048), np.float32)
    exact = x.astype(np.float64)

    show(
        "jit: three statistics of every row, in one call",
        lambda x: tr.reduce(("mean", "std", "argmax"), x, axis=-1),
        x,
        (exact.mean(-1), exact.std(-1), x.argmax(-1)),
    )
    show(
        "vmap: the largest magnitude in each 16 x 16 tile of every matrix",
        jax.vmap(lambda matrix: tr.maxabs(matrix, tile=16)),
        x,
        np.abs(x).reshape(8, 64, 16, 128, 16).max((2, 4)),
    )
    is_peak = x == x.max(-1, keepdims=True)
    show(
        "vmap of grad: the gradient of the row maxima",
        jax.vmap(jax.grad(lambda matrix: tr.max(matrix, axis=1).sum())),
        x,
        is_peak / is_peak.sum(-1, keepdims=True),
    )
    show(
        "scan: a running count of the positive elements",
        lambda x: tr.scan("sum", x, map=lambda value: value > 0, axis=-1),
        x,
        np.cumsum(x > 0, -1),
    )
    rows = x.reshape(256, -1)
    show("top-k: the five largest of each row", lambda x: tr.top_k(x, 5)[0], rows, np.sort(rows)[:, :-6:-1])

    if jax.default_backend() == "gpu":
        return
    if jax.__version_info__ < (0, 11, 2):
        print("\nThe kernels need JAX 0.11.2 or later, so none ran.")
        return
    show(
        "no GPU here: a small kernel in JAX's GPU interpreter",
        lambda x: tr.reduce("sum", x, map=jnp.square, axis=1, backend="interpret"),
        x[0, :4, :500],
        np.square(exact[0, :4, :500]).sum(1),
    )


if __name__ == "__main__":
    main()
