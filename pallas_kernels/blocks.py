"""The bodies of the reduce and scan kernels, for use inside your own `plgpu.kernel`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.algebra import Algebra, Arrays, Operands, Tile, tile_counts, tile_lengths
from pallas_kernels.geometry import Geometry
from pallas_kernels.plan import make_plan
from pallas_kernels.reduce import reduce_body
from pallas_kernels.scan import scan_body
from pallas_kernels.walk import repeat_while


class TileOperator(Protocol):
    """A `jax_tilereduce.Operator`, or what `jax_tilereduce.named` returns."""

    def specialize(
        self, dtypes: Sequence[np.dtype], size: int, backwards: bool, seeded: bool
    ) -> tuple[Algebra, Arrays]:
        """The algebra for `size` elements of `dtypes`, and the scalars that it closes over."""


def reduce_tile(
    op: TileOperator, tile: Any, out: Any, *, axis: int | None = None, initial: Any = None, interpret: bool = False
) -> None:
    """Reduces a tile with all 128 threads of the calling warpgroup, and stores the result in `out`.

    Args:
      op: A `jax_tilereduce.Operator`, or a built-in such as `jax_tilereduce.named("argmax")`.
      tile: An array in registers, a ref, or a tuple of these of one shape. A ref, in shared or
        global memory, must be contiguous and have no tiling or swizzle.
      out: A ref for the result, or a pytree of refs for a result of several numbers.
      axis: The axis to reduce, or None for the whole tile.
      initial: An accumulator, folded in first: scalars, or refs of the size of `out`, which may be
        `out` itself. For an `Operator` it is a state.
      interpret: Pass True when the kernel runs in JAX's interpreter.
    """
    shape = jax.tree.leaves(tile)[0].shape
    lengths = (None,) * len(shape) if axis is None else _along(axis, len(shape))
    _run(op, tile, out, initial, lengths, interpret, None)


def scan_tile(
    op: TileOperator,
    tile: Any,
    out: Any,
    *,
    axis: int = 0,
    reverse: bool = False,
    exclusive: bool = False,
    initial: Any = None,
    interpret: bool = False,
) -> None:
    """Scans a tile along `axis`, and stores the running results in `out`, of the tile's size.

    `reverse` and `exclusive` are as in `jax_tilereduce.scan`, and the rest as in `reduce_tile`.
    `initial` has one entry for each line of the scan.
    """
    rank = len(jax.tree.leaves(tile)[0].shape)
    _run(op, tile, out, initial, _along(axis, rank), interpret, (reverse, exclusive))


def _along(axis: int, rank: int) -> Tile:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of bounds for a tile of rank {rank}")
    return tuple(None if i == axis % rank else 1 for i in range(rank))


def _is_ref(x: Any) -> bool:
    return hasattr(x, "transforms") or isinstance(x, jax.Ref)


def _run(
    op: TileOperator, tile: Any, out: Any, initial: Any, lengths: Tile, interpret: bool, scan: tuple[bool, bool] | None
) -> None:
    if not hasattr(op, "specialize"):
        raise TypeError(f"`op` must be a jax_tilereduce.Operator or jax_tilereduce.named(...), got {op!r}")
    tiles, outs, seeds = (jax.tree.leaves(x) for x in (tile, out, initial))
    if len(shapes := {tuple(x.shape) for x in tiles}) > 1:
        raise ValueError(f"the arrays of a tile must have one shape, got {sorted(shapes)}")
    [shape] = shapes
    counts, size = tile_counts(shape, lengths), math.prod(tile_lengths(shape, lengths))
    algebra, captured = op.specialize([x.dtype for x in tiles], size, bool(scan and scan[0]), bool(seeds))
    if len(outs) != len(algebra.output_dtypes) or not all(map(_is_ref, outs)):
        raise TypeError(f"`out` must hold {len(algebra.output_dtypes)} ref(s), got {out!r}")

    def with_staging(*staging: Any) -> None:
        refs, spare = [], iter(staging)

        def buffer(name: str, shape: tuple[int, ...], x: Any) -> simt.Buffer:
            if not _is_ref(x):
                x, value = next(spare), x
                x[...] = value.astype(x.dtype)
            if math.prod(x.shape) != math.prod(shape):
                raise ValueError(f"`{name}` must have {math.prod(shape)} elements, got shape {x.shape}")
            refs.append(x)
            # A slice of a ref may start anywhere.
            return simt.Buffer(len(refs) - 1, shape, np.dtype(x.dtype), aligned=not hasattr(x, "transforms"))

        arrays = tuple(buffer("tile", shape, x) for x in tiles)
        starts = tuple(buffer("initial", counts, x) if np.shape(x) or _is_ref(x) else jnp.asarray(x) for x in seeds)
        outputs = [buffer("out", shape if scan else counts, x) for x in outs]
        operands: Any = Operands(arrays, None, starts, captured)  # type: ignore[arg-type]
        geometry = Geometry.of(operands, lengths)
        plan = make_plan(geometry, operands, algebra, None, scan=scan is not None)
        body: Callable[..., None] = functools.partial(scan_body if scan else reduce_body, algebra, geometry, plan)
        flags = scan or (False,)
        simt.run_threads(
            lambda thread: repeat_while(0, plan.blocks, lambda i, _: body(*flags, thread, i, operands, outputs), None),
            refs,
            interpret=interpret,
        )

    in_registers = [x for x in (*tiles, *seeds) if not _is_ref(x) and np.shape(x)]
    # Mosaic packs bools into bits, and the bodies read them as bytes.
    scratch = [plgpu.SMEM(x.shape, np.int32 if x.dtype == np.bool_ else x.dtype) for x in in_registers]
    pl.run_scoped(with_staging, *scratch)
