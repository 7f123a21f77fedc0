"""Users' functions of scalars, traced once and then applied to whole arrays."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jax_tilereduce._operators.replay import replay
from jax_tilereduce._operators.varying import typed
from pallas_kernels.algebra import Arrays


@dataclasses.dataclass(frozen=True)
class Function:
    """Equal to any function with the same equations, so that a fresh lambda compiles nothing."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    slots: range
    """Which of the call's captured values come before the arguments."""
    structure: Hashable = dataclasses.field(repr=False)

    def __call__(self, captured: Arrays, *args: jax.Array) -> Arrays:
        """Maps over `args` and the leading axes of `captured`, which all broadcast together."""
        inputs = [*(captured[slot] for slot in self.slots), *args]
        outer = [x.shape[: x.ndim - var.aval.ndim] for x, var in zip(inputs, self.jaxpr.invars, strict=True)]  # type: ignore[attr-defined]
        shape = jnp.broadcast_shapes(*outer)
        mapped = [[len(s) == len(shape) and s[axis] != 1 for s in outer] for axis in range(len(shape))]
        apply: Callable[..., Any] = functools.partial(replay, self.jaxpr)
        for along in filter(any, reversed(mapped)):
            apply = jax.vmap(apply, [0 if varies else None for varies in along])
        squeezed = (
            jnp.squeeze(x, tuple(axis for axis, n in enumerate(s) if n == 1))
            for x, s in zip(inputs, outer, strict=True)
        )
        units = tuple(axis for axis, along in enumerate(mapped) if not any(along))
        return tuple(jnp.expand_dims(y, units) for y in apply(*squeezed))


class Closures:
    """Traces the functions of one call, and gathers what they close over into its operands."""

    def __init__(self, varying: frozenset[Any] = frozenset()) -> None:
        self.captured: list[jax.Array] = []
        self._varying = varying

    def scalar(self, dtype: np.dtype, weak: bool = False) -> jax.ShapeDtypeStruct:
        return typed((), dtype, weak, self._varying)

    def trace(self, fn: Callable[..., Sequence[jax.Array]], dtypes: Iterable[np.dtype]) -> Function:
        """Work that no argument feeds, such as `jnp.exp(params[0])`, is done here and captured."""
        try:
            closed = jax.make_jaxpr(fn)(*map(self.scalar, dtypes))
        except (TypeError, ValueError) as error:  # It has passed already with the dtypes as given.
            raise TypeError(f"user functions see 8- and 16-bit values widened to 32 bits, and then: {error}") from error
        jaxpr = closed.jaxpr
        varying = dependents(jaxpr, jaxpr.invars)
        fixed = dependents(jaxpr, jaxpr.constvars) - varying
        inner = _needed([eqn for eqn in jaxpr.eqns if fixed.isdisjoint(eqn.outvars)], jaxpr.outvars)
        used = _variables([*(var for eqn in inner for var in eqn.invars), *jaxpr.outvars])
        frontier = [var for var in dict.fromkeys(used) if var in fixed]
        outer = jaxpr.replace(
            constvars=[], invars=jaxpr.constvars, outvars=frontier, eqns=_needed(jaxpr.eqns, frontier)
        )
        first = len(self.captured)
        self.captured += map(jnp.asarray, jax.core.eval_jaxpr(outer, (), *closed.consts))
        jaxpr = jaxpr.replace(constvars=[], invars=[*frontier, *jaxpr.invars], eqns=inner)
        return Function(jaxpr, range(first, len(self.captured)), _structure(jaxpr))


def dependents(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """`sources` and every variable that they feed."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(_variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _needed(eqns: Sequence[JaxprEqn], outputs: Iterable[Any]) -> list[JaxprEqn]:
    live, kept = set(_variables(outputs)), []
    for eqn in reversed(eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(_variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
"""Fresh objects at each trace. Only compiled code is shared by structure, and it never runs them."""


def _structure(x: Any) -> Hashable:
    if isinstance(x, Jaxpr | ClosedJaxpr):
        jaxpr: Jaxpr = getattr(x, "jaxpr", x)
        defined = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
        numbers = {var: number for number, var in enumerate(defined)}

        def names(atoms: Iterable[Any]) -> Hashable:
            return tuple((a.aval, _bytes(a.val)) if isinstance(a, Literal) else numbers[a] for a in atoms)

        eqns = tuple((eqn.primitive, names(eqn.invars), _structure(eqn.params)) for eqn in jaxpr.eqns)
        return tuple(var.aval for var in defined), eqns, names(jaxpr.outvars), *map(_bytes, getattr(x, "consts", ()))
    if isinstance(x, dict):
        return tuple((key, _structure(value)) for key, value in x.items() if key not in _DERIVATIVE_RULES)
    return tuple(map(_structure, x)) if isinstance(x, tuple | list) else x


def _bytes(x: Any) -> bytes:
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()
