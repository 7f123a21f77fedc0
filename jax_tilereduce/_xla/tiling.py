"""Tiles as axes of their own, so that XLA's reductions can take them."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._xla.cpu import CpuGroup
from jax_tilereduce._xla.group import XlaGroup
from pallas_kernels.algebra import Operands, Shape, Tile, tile_counts


class Target(NamedTuple):
    """What XLA compiles for."""

    cpu: bool = False
    devices: int = 1
    """How many it partitions the work over by itself."""


ANYWHERE = Target()


def settled(operands: Operands) -> Operands:
    """For work that reads its elements twice. XLA may skip the rounding of a narrow float in only one of the reads."""

    def settle(x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x) if x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating) else x

    return operands._replace(arrays=tuple(map(settle, operands.arrays)))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Views each tiled axis as (tiles, elements of a tile), padded if ragged. XLA fuses the padding."""

    shape: Shape
    tile: Tile
    target: Target = ANYWHERE

    @functools.cached_property
    def factors(self) -> list[Shape]:
        """What each axis becomes."""
        counts = tile_counts(self.shape, self.tile)

        def split(n: Any, length: int | None, count: Any) -> Shape:
            if length is not None:
                return (n,) if length == 1 else (count, length)
            # Each device then folds its own piece before anything has to cross.
            pieces = math.gcd(n, self.target.devices) if isinstance(n, int) and n else 1
            return (n,) if pieces == 1 else (pieces, n // pieces)

        return list(map(split, self.shape, self.tile, counts))

    @property
    def view_shape(self) -> Shape:
        return tuple(n for factors in self.factors for n in factors)

    def elements(self, x: jax.Array) -> jax.Array:
        """The view of an array that broadcasts to the elements."""
        factors = [
            (1,) * len(f) if n != full else f for n, full, f in zip(x.shape, self.shape, self.factors, strict=True)
        ]
        padding = [(0, math.prod(f) - n, 0) for n, f in zip(x.shape, factors, strict=True)]
        if any(high != 0 for _, high, _ in padding):
            x = lax.pad(x, np.zeros((), x.dtype), padding)
        return x.reshape([n for f in factors for n in f])

    def from_elements(self, x: jax.Array) -> jax.Array:
        padded = [math.prod(f) for f in self.factors]
        x = jnp.broadcast_to(x, self.view_shape).reshape(padded)
        if tuple(padded) == self.shape:
            return x
        return lax.pad(x, np.zeros((), x.dtype), [(0, n - p, 0) for n, p in zip(self.shape, padded, strict=True)])

    def tiles(self, x: jax.Array) -> jax.Array:
        """The view of an array that broadcasts to the tiles, and may have further axes of its own."""
        leading = [m for n, f in zip(x.shape, self.factors, strict=False) for m in (n, 1)[: len(f)]]
        return x.reshape(*leading, *x.shape[len(self.shape) :])

    def from_tiles(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, self.group(None).reduced_shape).reshape(tile_counts(self.shape, self.tile))

    def group(self, where: jax.Array | None) -> XlaGroup:
        shape, masks, start = self.view_shape, [], 0
        axes: list[int] = []
        for n, length, factors in zip(self.shape, self.tile, self.factors, strict=True):
            axes += range(start + (length is not None), start + len(factors))
            if math.prod(factors) != n:
                inside = jnp.arange(math.prod(factors)) < n
                masks.append(inside.reshape((1,) * start + factors + (1,) * (len(shape) - start - 2)))
            start += len(factors)
        masks += [] if where is None else [self.elements(where)]
        valid = functools.reduce(jnp.logical_and, masks) if masks else None
        strides = tuple(math.prod(shape[later] for later in axes[i + 1 :]) for i in range(len(axes)))
        cls = CpuGroup if self.target == Target(cpu=True) else XlaGroup
        return cls(shape, tuple(axes), valid, 0, strides, partitioned=self.target.devices > 1)

    def view(self, operands: Operands) -> tuple[Operands, XlaGroup]:
        """The operands' views. The mask moves into the group."""
        initial, captured = jax.tree.map(self.tiles, (operands.initial, operands.captured))
        return Operands(tuple(map(self.elements, operands.arrays)), None, initial, captured), self.group(operands.where)
