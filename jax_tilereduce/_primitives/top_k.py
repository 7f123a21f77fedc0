"""The top-k primitive.

The best k elements all lie in the k tiles with the best extremes. So a long axis takes one tiled
reduction, a selection among its results, and a selection among the elements of k tiles.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.base import is_inexact
from jax_tilereduce._operators.fused import Fused
from jax_tilereduce._operators.named import Extent, Named
from jax_tilereduce._primitives.backends import Launch
from jax_tilereduce._primitives.call import Call
from jax_tilereduce._primitives.partitioning import unsplit
from jax_tilereduce._primitives.tangents import Tangents
from jax_tilereduce._xla import reduce as xla_reduce
from jax_tilereduce._xla import top_k as xla
from jax_tilereduce._xla.tiling import Target, settled
from pallas_kernels import plan
from pallas_kernels.algebra import Algebra, Arrays, Operands, Shape, Tile
from pallas_kernels.gpu import Gpu


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopK(Call, primitive="tile_top_k"):
    k: int
    axis: int
    largest: bool
    dtype: np.dtype

    name = "top_k"

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return self.dtype, np.dtype(np.int32)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], self.k, *shape[self.axis + 1 :])

    def with_batch_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, axis=self.axis + (self.axis >= axis))

    def obstacle(self, operands: Operands) -> str | None:
        return f"k = {self.k} is more than the {plan.MAX_K} that a block can hold" if self.k > plan.MAX_K else None

    def xla_advantage(self, operands: Operands) -> str | None:
        return None

    def plan(self, operands: Operands, gpu: Gpu) -> str:
        n, stages = operands.shape[self.axis], []
        while length := plan.pruning_tile(n, self.k):
            stages.append(f"extremes of tiles of {length}")
            n = -(-n // length)
        return ", ".join([*stages, f"a selection among {n}"])

    def on_xla(self, operands: Operands, target: Target) -> Arrays:
        if 0 in operands.shape:
            return tuple(jnp.zeros(self.output_shape(operands.shape), dtype) for dtype in self.output_dtypes)

        def select(operands: Operands) -> Arrays:
            x, *named = operands.arrays
            valid = named[0] >= 0 if named else operands.where
            values, positions = xla.select_best(x, valid, self.axis, self.k, self.largest, target)
            return values, jnp.where(positions < 0, -1, self._take(named[0], positions)) if named else positions

        operands, n = settled(operands), operands.shape[self.axis]
        # XLA has a fast selection for float32 alone.
        if target.devices > 1 or not isinstance(n, int) or (self.dtype == np.float32 and n < 384 * self.k):
            return select(operands)
        reduce = functools.partial(xla_reduce.reduce, target=target)
        return self._pruned(reduce, select, functools.partial(jnp.sort, axis=self.axis), operands)

    def on_gpu(self, operands: Operands, gpu: Gpu, launch: Launch) -> Arrays:
        from pallas_kernels.reduce import reduce
        from pallas_kernels.select import select_best

        extremes = functools.partial(reduce, gpu=gpu, name="tile_top_k_extremes")
        select = functools.partial(
            select_best, axis=self.axis, k=self.k, largest=self.largest, gpu=gpu, name="tile_top_k_select"
        )
        return launch(functools.partial(self._pruned, extremes, select, lambda tiles: tiles), operands)

    def jvp(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        values, indices = self(operands)
        if tangents.arrays[0] is None or not is_inexact(self.dtype):
            return (values, indices), (None, None)
        # Given indices that are split along the axis, XLA would all-reduce the whole gradient.
        whole = unsplit(indices, self.axis)
        return (values, indices), (
            unsplit(jnp.where(whole < 0, 0, self._take(tangents.arrays[0], whole)), self.axis),
            None,
        )

    def _take(self, x: jax.Array, indices: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, jnp.clip(indices, 0, x.shape[self.axis] - 1), self.axis, mode="promise_in_bounds")

    def _pruned(
        self,
        reduce: Callable[[Algebra, Operands, Tile], Arrays],
        select: Callable[[Operands], Arrays],
        arrange: Callable[[jax.Array], jax.Array],
        operands: Operands,
    ) -> Arrays:
        """`arrange` puts the chosen tiles in whatever order `select` needs to stay stable."""
        [x], where, shape = operands.arrays, operands.where, operands.shape
        if not (length := plan.pruning_tile(shape[self.axis], self.k)):
            return select(operands)

        def per_tile(name: str, operands: Operands) -> jax.Array:
            part = Named(name).fit(operands.arrays[0].dtype, Extent(length))
            tile = tuple(length if axis == self.axis else 1 for axis in range(len(shape)))
            return reduce(Fused((part,), (False,)), operands, tile)[0]

        extremes = per_tile("max" if self.largest else "min", operands)
        occupied = where if where is None or where.shape[self.axis] == 1 else per_tile("any", Operands((where,)))
        tiles = arrange(self._pruned(reduce, select, arrange, Operands((extremes,), occupied))[1])
        tiles = jnp.expand_dims(tiles, self.axis + 1)
        offsets = jnp.arange(length, dtype=np.int32).reshape(length, *[1] * (len(shape) - self.axis - 1))
        indices = lax.collapse(tiles * length + offsets, self.axis, self.axis + 2)
        valid = (indices >= 0) & (indices < shape[self.axis]) & (True if where is None else self._take(where, indices))
        return select(Operands((self._take(x, indices), jnp.where(valid, indices, -1))))
