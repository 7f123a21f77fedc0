"""`Segments`, and how a call brings its arrays into their order and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_tilereduce._api import arguments
from jax_tilereduce._tracing.inline import any_tracer, inline_jit
from jax_tilereduce._xla.segments import Segmenting, count_below
from pallas_kernels.core.arrays import Arrays, Shape, all_of
from pallas_kernels.core.elements import Elements, Operands
from pallas_kernels.core.grouping import Ragged
from pallas_kernels.core.promotion import standard_promotion


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """Groups of varying length along one axis: a pytree to build once, with a `from_` method, and use often.

    An element in no segment is hidden, and an empty segment gives what a mask that hides everything gives.
    """

    offsets: Array | np.ndarray
    """Segment `i` has the places from `offsets[i]` up to `offsets[i + 1]`."""
    order: Array | None = None
    """For unsorted ids, the element at each place. Otherwise each element is at its own."""
    length: int | None = dataclasses.field(default=None, metadata={"static": True})
    """That of the axis, if ids have told it."""

    @classmethod
    def from_offsets(cls, offsets: ArrayLike) -> "Segments":
        """From where each segment starts, followed by where the last one ends."""
        offsets = _integers("offsets", offsets)
        if offsets.shape[0] == 0:
            raise ValueError("`offsets` needs one entry more than there are segments, got none")
        if (known := _known(offsets)) is not None and (known[0] < 0 or _decreases(known)):
            raise ValueError(f"`offsets` must not be negative or decrease, got {known}")
        return cls(offsets)

    @classmethod
    def from_lengths(cls, lengths: ArrayLike) -> "Segments":
        """From the lengths of segments that follow one another from the start of the axis."""
        lengths = _integers("lengths", lengths)
        if (known := _known(lengths)) is not None and (known < 0).any():
            raise ValueError(f"`lengths` must not be negative, got {known}")
        if known is not None and known.sum(dtype=np.float64) > np.iinfo(known.dtype).max:
            raise ValueError(f"`lengths` add up to more than {known.dtype} can hold")
        if isinstance(lengths, np.ndarray):
            return cls(np.insert(lengths, 0, 0).cumsum(dtype=lengths.dtype))
        return cls(jnp.cumulative_sum(lengths, dtype=lengths.dtype, include_initial=True))

    @classmethod
    def from_ids(cls, ids: ArrayLike, count: int, sorted: bool = False) -> "Segments":
        """From each element's segment. An id outside `0..count-1` hides its element.

        Unless they are promised to be `sorted`, the ids are sorted here, and each use gathers its arrays in that order.
        """
        ids = _integers("ids", ids)
        if not jax.export.is_symbolic_dim(count) and (count := arguments.integer("count", count)) < 0:
            raise ValueError(f"`count` must not be negative, got {count}")
        if sorted and (known := _known(ids)) is not None and _decreases(_padding_last(np, known, count)):
            raise ValueError("`sorted=True` was passed, but the ids decrease somewhere")
        offsets, order = _from_ids(ids, count, bool(sorted))
        return cls(offsets, order, ids.shape[0])

    @property
    def count(self) -> int:
        """The number of segments."""
        return self.offsets.shape[-1] - 1


def _integers(name: str, x: Any) -> Any:
    if isinstance(x, list | tuple | range):
        library: Any = jnp if any_tracer(x) else np
        x = library.asarray(x, None if x else int)
    x = arguments.checked_array(f"`{name}`", x)
    if not jnp.issubdtype(jnp.result_type(x), jnp.integer):
        raise TypeError(f"`{name}` must be integers, got {jnp.result_type(x)}")
    if jnp.ndim(x) != 1:
        raise ValueError(f"`{name}` must have one axis, got shape {jnp.shape(x)}; use vmap for a batch of them")
    if isinstance(x, np.ndarray):
        dtype = jax.dtypes.canonicalize_dtype(np.promote_types(x.dtype, np.int32) if x.itemsize < 4 else x.dtype)
        x = (
            x.astype(dtype)
            if dtype.itemsize >= x.itemsize
            else x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        )
        # Inside `jit` it stays where its values can be checked.
        return x if isinstance(placed := jnp.asarray(x), jax.core.Tracer) else placed
    x, sharding = x.astype(np.int32) if x.dtype.itemsize < 4 else x, jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _known(x: Any) -> np.ndarray | None:
    is_here = not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", isinstance(x, np.ndarray))
    return jax.device_get(x) if is_here else None


def _decreases(x: np.ndarray) -> bool:
    return bool((x[1:] < x[:-1]).any())


def _padding_last(library: Any, ids: Any, count: int) -> Any:
    """Sorted ids are often padded with -1. That hides an element, as an id past the last does."""
    places = library.arange(ids.shape[0])
    first = library.where(ids >= 0, places, ids.shape[0]).min(initial=ids.shape[0])
    return library.where((ids < 0) & (places > first) | (ids > count), count, ids)


def _sorted_ids(ids: Array, count: int, in_order: bool) -> tuple[Array, Array | None]:
    order = None
    if not in_order:
        ids, order = lax.sort_key_val(ids, jnp.arange(ids.shape[0]))
    else:
        ids = _padding_last(jnp, ids, count)
    return count_below(ids, jnp.arange(count + 1, dtype=ids.dtype)), order


_from_ids = inline_jit(_sorted_ids, static_argnums=(1, 2))


def check(segments: Any, shape: Shape, axis: Any, tile: Any) -> int:
    """Returns the axis. It needs the offsets as the user passed them, before any `jit` hides their values."""
    if not (isinstance(segments, Segments) and hasattr(segments.offsets, "ndim")):
        raise TypeError(f"`segments` must be a Segments, such as `Segments.from_ids(ids, count)`, got {type(segments)}")
    if tile is not None:
        raise ValueError("`segments` and `tile` cannot both be given")
    if isinstance(axis, tuple) and len(axis) != 1:
        raise ValueError(f"`segments` lie along one axis, got `axis={axis}`")
    if segments.offsets.ndim != 1:
        raise ValueError(f"`segments` holds a batch, with offsets of shape {segments.offsets.shape}; use it under vmap")
    axis = arguments.canonical_axis(axis[0] if isinstance(axis, tuple) else axis or 0, len(shape))
    if segments.length not in (None, shape[axis]):
        raise ValueError(f"`segments` has {segments.length} ids, but axis {axis} has length {shape[axis]}")
    known = _known(segments.offsets) if segments.length is None and isinstance(shape[axis], int) else None
    if known is not None and known[-1] > shape[axis]:
        raise ValueError(f"`segments` end at {known[-1]}, past the end of axis {axis}, which has length {shape[axis]}")
    return axis


@standard_promotion()
def by_device(segments: Segments, length: int, devices: int) -> tuple[Arrays, Array | None]:
    """The offsets and the order of each device's own piece, one after another, and the element at each place."""
    offsets, order, share = jnp.asarray(segments.offsets), segments.order, length // devices
    if devices == 1:
        return (offsets,) if order is None else (offsets, order), order
    device = jnp.arange(devices, dtype=offsets.dtype)[:, None]
    if order is None:
        local = jnp.clip(offsets, device * share, (device + 1) * share) - device * share
        return (local.reshape(-1),), None
    # Places keep their order on each device, and an offset counts that device's places before it.
    holder, places, order = lax.sort((order // share, jnp.arange(length, dtype=offsets.dtype), order), num_keys=2)
    local = jax.vmap(count_below, (0, None))(places.reshape(devices, share), offsets)
    return (local.reshape(-1), order - holder * share), order


def in_order(
    run: Callable[[Operands, Ragged], Arrays], operands: Operands, grouping: Ragged, per_element: bool, masks: bool
) -> Arrays:
    """Calls `run` with members side by side. It `masks` the elements in no segment, if the grouping will not do."""
    axis, elements, (offsets, *unsorted) = grouping.axis, operands.elements, operands.bounds
    length = elements.shape[axis]

    def permuted(x: Array, order: Array) -> Array:
        return x if x.shape[axis] == 1 else jnp.take(x, order, axis, mode="clip", unique_indices=True)

    def with_ends(x: Array) -> Array:
        return jnp.pad(x, [(int(i == axis),) * 2 for i in range(x.ndim)], "edge" if x.size else "constant")

    for order in unsorted:
        elements = jax.tree.map(lambda x, order=order: permuted(x, order.reshape(-1)), elements)
    if per_element or masks:
        elements = Elements(elements.arrays, all_of(elements.where, Segmenting(elements.shape, axis, offsets).inside()))
    initial = operands.initial
    if per_element:
        # Two more segments hold what lies before the first and after the last, so that those places get results too.
        ends = (jnp.full_like(offsets, end, shape=(1,) * offsets.ndim) for end in (0, length))
        offsets, grouping = (
            lax.concatenate([next(ends), offsets, next(ends)], axis),
            Ragged(grouping.lengths, grouping.count + 2),
        )
        initial = tuple(x if x.shape[axis] == 1 else with_ends(x) for x in initial)
    results = run(Operands(elements, initial, operands.captured, (offsets,)), grouping)
    for order in unsorted if per_element else ():
        places = jnp.zeros_like(order, shape=length).at[order.reshape(-1)].set(jnp.arange(length), unique_indices=True)
        results = tuple(permuted(y, places) for y in results)
    return results
