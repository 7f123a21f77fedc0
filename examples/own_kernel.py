"""A Pallas kernel of your own that calls `reduce_tile` and `scan_tile`: the cumulative softmax of each row.

It needs JAX 0.11.2 or later. Without a GPU it runs in JAX's GPU interpreter.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import jax_tilereduce as tr
from pallas_kernels import reduce_tile, scan_tile


def cumulative_softmax(logits: jax.Array, *, interpret: bool) -> jax.Array:
    """One block takes each row, whose length must be a multiple of 128."""

    def body(logits_gmem: Any, out_gmem: Any, normalizer_smem: Any) -> None:
        row = jax.lax.axis_index("row")
        values = logits_gmem[row]
        reduce_tile(tr.named("logsumexp"), values, normalizer_smem, interpret=interpret)
        scan_tile(tr.named("sum"), jnp.exp(values - normalizer_smem[0]), out_gmem.at[row], interpret=interpret)

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(logits.shape, logits.dtype),
        grid=(len(logits),),
        grid_names=("row",),
        scratch_types=[plgpu.SMEM((1,), logits.dtype)],
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(logits)


def main() -> None:
    interpret = jax.default_backend() != "gpu"
    logits = jax.random.normal(jax.random.key(0), (4, 1024))
    result = jax.jit(cumulative_softmax, static_argnames="interpret")(logits, interpret=interpret)
    np.testing.assert_allclose(result, jnp.cumsum(jax.nn.softmax(logits), axis=-1), rtol=1e-5)
    print(f"the kernel, run {'in the interpreter' if interpret else 'on the GPU'}, matches jnp")


if __name__ == "__main__":
    main()
