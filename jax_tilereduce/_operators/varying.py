"""Inside `shard_map`, the mesh axes over which values differ from device to device."""

from typing import Any, TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")


def varying_axes(tree: Any) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary(tree: Tree, axes: frozenset[Any]) -> Tree:
    """Marks every leaf as varying over at least `axes`."""
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(sorted(axes - varying_axes(x))), to="varying"), tree)
