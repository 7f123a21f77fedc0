"""`jax.jit` for the library's entry points, and the test of whether a call is being traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_WHILE_TRACING = jax.Inline.JAX_EARLY if jax.__version_info__ >= (0, 11) else True


def any_tracer(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def inline_jit(fn: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Leaves no inner function in the caller's program, which would hide the producers of a call's operands."""

    @functools.wraps(fn)
    def of_arrays(*args: Any) -> Any:
        """`jax.disable_jit` and `jax.debug_nans` pass Python and NumPy numbers on as they are."""
        return fn(*(x if i in static_argnums else jax.tree.map(jnp.asarray, x) for i, x in enumerate(args)))

    return jax.jit(of_arrays, static_argnums=static_argnums, inline=_WHILE_TRACING)
