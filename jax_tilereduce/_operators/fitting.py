"""From what a user passes as `op`, `map` and `initial` to a `Fused`, and from its outputs back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_tilereduce._operators.base import Part
from jax_tilereduce._operators.custom import Elements, Operator, PyTreeDef, fit_map, fit_operator, stands_for
from jax_tilereduce._operators.extrema import MaxAbs
from jax_tilereduce._operators.function import Closures
from jax_tilereduce._operators.fused import Fused
from jax_tilereduce._operators.named import Extent, Named, named
from jax_tilereduce._operators.statistics import Moments
from pallas_kernels.algebra import Arrays

_LEAF = jax.tree.structure(0)


class Fitted(NamedTuple):
    operator: Fused
    initial: Arrays
    captured: Arrays
    tree: PyTreeDef
    """Of the results."""

    def assemble(self, outputs: Sequence[jax.Array]) -> Any:
        dtypes = [dtype for part in self.operator.parts for dtype in part.result_dtypes]
        return self.tree.unflatten([x.astype(dtype) for x, dtype in zip(outputs, dtypes, strict=True)])


def flatten_operators(op: Any) -> tuple[list[Named | Operator], PyTreeDef]:
    leaves, tree = jax.tree.flatten(op, is_leaf=lambda x: x is None)
    if not leaves or not all(isinstance(leaf, str | Named | Operator) for leaf in leaves):
        raise TypeError(f"`op` must be a name, an Operator, or a tuple or dict of these, got {op!r}")
    return [named(leaf) if isinstance(leaf, str) else leaf for leaf in leaves], tree


def fit(
    op: Any,
    dtypes: Sequence[np.dtype],
    extent: Extent,
    map: Callable[..., Any] | None = None,
    initial: Any = None,
    varying: frozenset[Any] = frozenset(),
) -> Fitted:
    """Fits `op` to arrays of `dtypes` that vary over the mesh axes in `varying`."""
    ops, tree = flatten_operators(op)
    closures = Closures(varying)
    if map is None:
        function, elements = (
            None,
            Elements(jax.tree.structure(0 if len(dtypes) == 1 else (0,) * len(dtypes)), (*dtypes,)),
        )
    else:
        function, elements = fit_map(map, dtypes, closures)
    try:
        initials = [None] * len(ops) if initial is None else tree.flatten_up_to(initial)
    except (TypeError, ValueError):
        raise ValueError(f"`initial` must have the structure of `op`, {tree}, got {initial!r}") from None

    parts, results, seeds = [], [], []
    for one, start in zip(ops, initials, strict=True):
        part, state_tree, result_tree = _fit_one(one, elements, extent, closures)
        _check_initial(one, extent, start is not None)
        if start is not None:
            seeds += _seed(part, state_tree, start)
        parts.append(part)
        results.append(result_tree.unflatten([0] * result_tree.num_leaves))
    operator = Fused(tuple(parts), tuple(start is not None for start in initials), function)
    return Fitted(operator, tuple(seeds), tuple(closures.captured), jax.tree.structure(tree.unflatten(results)))


def fit_for_kernel(
    op: Any, dtypes: Sequence[np.dtype], size: int, backwards: bool, seeded: bool
) -> tuple[Fused, Arrays]:
    """For a call inside a user's kernel, which has no XLA to fall back on."""
    _check_initial(op, Extent(size), seeded)
    fitted = fit(op, dtypes, Extent(size, backwards=backwards))
    if obstacle := fitted.operator.obstacle([x.shape for x in fitted.captured]):
        raise ValueError(f"this operator cannot run inside a kernel: {obstacle}")
    return dataclasses.replace(fitted.operator, seeded=(seeded,)), fitted.captured


def _check_initial(op: Named | Operator, extent: Extent, given: bool) -> None:
    if not isinstance(op, Named):
        return
    if given and not op.takes_initial:
        raise ValueError(f'{op.name} takes no `initial`; to stream a mean or a variance use "moments"')
    if not given and op.needs_elements and extent.size == 0 and not extent.scans:
        if op.is_index:
            raise ValueError(f"attempt to get {op.name} of an empty sequence")
        raise ValueError(f"zero-size array to reduction operation {op.name} which has no identity; pass `initial`")


def _fit_one(op: Named | Operator, elements: Elements, extent: Extent, closures: Closures) -> tuple[Part, Any, Any]:
    if isinstance(op, Operator):
        return fit_operator(op, elements, closures)
    if elements.tree != _LEAF:
        raise TypeError(f"{op.name} reduces single numbers, but an element is {elements.tree}; join them with `map`")
    tree = jax.tree.structure(Moments(*range(5))) if op.name == "moments" else _LEAF
    return op.fit(elements.dtypes[0], extent), tree, tree


def _seed(part: Part, tree: PyTreeDef, initial: Any) -> list[jax.Array]:
    leaves, found = jax.tree.flatten(initial)
    if not stands_for(found, tree):
        raise TypeError(f"`initial` must be {'an array or a scalar' if tree == _LEAF else tree}, got {initial!r}")
    if isinstance(part, MaxAbs):
        leaves = [abs(x) if isinstance(x, int) else part.element(jnp.asarray(x)) for x in leaves]
    return [_as_dtype(leaf, dtype) for leaf, dtype in zip(leaves, part.initial_dtypes, strict=True)]


def _as_dtype(x: Any, dtype: np.dtype) -> jax.Array:
    if isinstance(x, int) and dtype.kind in "iu":
        if not jnp.iinfo(dtype).min <= x <= jnp.iinfo(dtype).max:
            raise ValueError(f"`initial` {x!r} does not fit {dtype}")
        return jnp.asarray(dtype.type(x))
    return jnp.asarray(float(x) if isinstance(x, int) else x).astype(dtype)
