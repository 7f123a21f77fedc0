"""Autodiff over pytrees in which None stands for a zero tangent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree import unflatten

Tangents = tuple[jax.Array | None, ...]


def restricted(fn: Callable[[Any], Any], primals: Any, chosen: Sequence[bool]) -> tuple[Callable[..., Any], list[Any]]:
    """`fn` as a function of the chosen leaves of `primals`, and those leaves."""
    leaves, tree = jax.tree.flatten(primals)

    def of_chosen(*values: jax.Array) -> Any:
        given = iter(values)
        return fn(unflatten(tree, [next(given) if free else x for x, free in zip(leaves, chosen, strict=True)]))

    return of_chosen, [x for x, free in zip(leaves, chosen, strict=True) if free]


def push_forward(fn: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp` of a function of one pytree."""
    structure: Any = jax.tree.structure(primals)
    given = structure.flatten_up_to(tangents)
    if all(t is None for t in given):
        return (outputs := fn(primals)), jax.tree.map(lambda _: None, outputs)
    of_moving, moving = restricted(fn, primals, [t is not None for t in given])
    outputs, derivatives = jax.jvp(of_moving, moving, [t for t in given if t is not None])
    return outputs, jax.tree.map(lambda t: None if t.dtype == jax.float0 else t, derivatives)


def pull_back(fn: Callable[[Any], Any], primals: Any, cotangents: Any, wanted: Any) -> Any:
    """`jax.vjp` of a function of one pytree, for the leaves that `wanted` marks."""
    chosen, tree = jax.tree.flatten(wanted)
    of_chosen, values = restricted(fn, primals, chosen)
    results = iter(jax.vjp(of_chosen, *values)[1](cotangents))
    return unflatten(tree, [next(results) if free else None for free in chosen])


def sum_to(x: jax.Array, like: jax.Array) -> jax.Array:
    """The transpose of broadcasting and widening `like` into `x`."""
    axes = tuple(axis for axis, n in enumerate(like.shape) if n != x.shape[axis])
    x = x.sum(axes, keepdims=True) if axes else x
    return (x if jnp.iscomplexobj(like) else x.real).astype(like.dtype)
