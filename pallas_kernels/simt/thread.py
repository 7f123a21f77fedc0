"""What a thread can do beyond arithmetic."""

import dataclasses
import math
from typing import Protocol

import jax
import numpy as np
from jax.extend.core import Primitive

from pallas_kernels.algebra import Arrays, Shape


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One of the kernel's refs, addressed as a flat row-major array."""

    slot: int
    shape: Shape
    dtype: np.dtype
    aligned: bool = True
    """Whether it starts on a 16-byte boundary."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Thread(Protocol):
    @property
    def index(self) -> jax.Array:
        """Within the block, as uint32."""

    def load(self, buffer: Buffer, starts: jax.Array, width: int, mask: jax.Array | None) -> jax.Array:
        """A vector of `width` elements from each start, a multiple of `width`. Zeros where masked."""

    def store(self, buffer: Buffer, starts: jax.Array, vectors: jax.Array, mask: jax.Array | None) -> None: ...

    def read_from(self, source: jax.Array, values: Arrays, *, same_warp: bool) -> Arrays:
        """Thread `source`'s copy of `values`. Every thread of the block must call this."""


load_p, store_p, exchange_p = (Primitive(f"simt_{name}") for name in ("load", "store", "exchange"))
store_p.multiple_results = exchange_p.multiple_results = True
load_p.def_abstract_eval(lambda starts, *_, buffer, width: jax.core.ShapedArray((*starts.shape, width), buffer.dtype))
store_p.def_abstract_eval(lambda *_, buffer: [])
exchange_p.def_abstract_eval(lambda _, *values, same_warp: values)


@dataclasses.dataclass(frozen=True)
class TracedThread:
    """Records each operation for `lowering`."""

    index: jax.Array

    def load(self, buffer: Buffer, starts: jax.Array, width: int, mask: jax.Array | None) -> jax.Array:
        return load_p.bind(starts, *(() if mask is None else (mask,)), buffer=buffer, width=width)

    def store(self, buffer: Buffer, starts: jax.Array, vectors: jax.Array, mask: jax.Array | None) -> None:
        store_p.bind(vectors, starts, *(() if mask is None else (mask,)), buffer=buffer)

    def read_from(self, source: jax.Array, values: Arrays, *, same_warp: bool) -> Arrays:
        return tuple(exchange_p.bind(source, *values, same_warp=same_warp))
