"""Operators and maps that users write."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_tilereduce._operators.base import Part, Specializable, rounded, wide
from jax_tilereduce._operators.function import Closures, Function, dependents
from pallas_kernels.algebra import Arrays, Group, broadcast

PyTreeDef = Any


@dataclasses.dataclass(frozen=True, eq=False)
class Operator(Specializable):
    """An associative operator, written as functions of scalars.

    The functions may close over traced values, which are then batched and differentiated too.

    Args:
      combine: Merges two states, the earlier one first, into a state.
      identity: The state of no elements: a pytree of scalars. Its Python numbers are weakly
        typed, so they take the dtype of the elements.
      lift: Turns an element into a state. By default an element is a state already.
      finalize: Turns a state into the result, any pytree of scalars. By default it is the state.
      commutative: Promises that order does not matter, which lets the kernels work faster.
    """

    combine: Callable[[Any, Any], Any]
    identity: Any
    _: dataclasses.KW_ONLY
    lift: Callable[[Any], Any] | None = None
    finalize: Callable[[Any], Any] | None = None
    commutative: bool = False

    def __post_init__(self) -> None:
        for name in ("combine", "lift", "finalize"):
            fn = getattr(self, name)
            if not callable(fn) and (fn is not None or name == "combine"):
                raise TypeError(f"`{name}` must be a function, got {fn!r}")


class Elements(NamedTuple):
    """What an operator is fitted to."""

    tree: PyTreeDef
    dtypes: tuple[np.dtype, ...]
    """As they would be without widening."""


@dataclasses.dataclass(frozen=True)
class Custom(Part):
    """An `Operator`, traced for widened elements."""

    traced_identity: Function
    traced_lift: Function
    traced_combine: Function
    traced_finalize: Function
    declared_commutative: bool
    elements: tuple[np.dtype, ...]
    states: tuple[np.dtype, ...]
    results: tuple[np.dtype, ...]
    captured: Arrays = dataclasses.field(default=(), compare=False)

    name = "custom"

    @property
    def commutative(self) -> bool:
        return self.declared_commutative

    @property
    def initial_dtypes(self) -> tuple[np.dtype, ...]:
        return self.states

    @property
    def result_dtypes(self) -> tuple[np.dtype, ...]:
        return self.results

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return self.states

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.traced_identity, self.traced_lift, self.traced_combine, self.traced_finalize

    def bind(self, captured: Arrays) -> Self:
        return dataclasses.replace(self, captured=captured)

    def identity(self) -> Arrays:
        return self.traced_identity(self.captured)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        states = self.traced_lift(self.captured, *_cast(values, self.elements))
        return group.fold(self.combine, self.identity(), broadcast(states, group.shape))

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return self.traced_combine(self.captured, *left, *right)

    def seed(self, initial: Arrays) -> Arrays:
        return tuple(_cast(initial, self.states))

    def finalize(self, state: Arrays) -> Arrays:
        return self.traced_finalize(self.captured, *state)


def fit_operator(op: Operator, elements: Elements, closures: Closures) -> tuple[Custom, PyTreeDef, PyTreeDef]:
    """The traced operator, and the structures of its state and its result."""
    tree: PyTreeDef
    identity, tree = jax.tree.flatten(op.identity)
    if not identity:
        raise ValueError(f"`identity` must hold at least one number, got {op.identity!r}")
    _scalars("`identity`", identity)

    def as_state(source: str, value: Any) -> list[jax.Array]:
        leaves, found = jax.tree.flatten(value)
        if not stands_for(found, tree):
            raise TypeError(f"{source} has the structure {found}, which does not match `identity`, {tree}")
        return _scalars(source, leaves)

    def lift(*values: jax.Array) -> list[jax.Array]:
        element = elements.tree.unflatten(values)
        return (
            as_state("an element", element) if op.lift is None else as_state("the result of `lift`", op.lift(element))
        )

    def combine(*leaves: jax.Array) -> list[jax.Array]:
        left, right = tree.unflatten(leaves[: len(identity)]), tree.unflatten(leaves[len(identity) :])
        return as_state("the result of `combine`", op.combine(left, right))

    def finalize(*leaves: jax.Array) -> Any:
        state = tree.unflatten(leaves)
        results, found = jax.tree.flatten(state if op.finalize is None else op.finalize(state))
        return jax.tree.unflatten(found, _scalars("the result of `finalize`", results))

    narrow = _state_types(identity, jax.eval_shape(lift, *map(closures.scalar, elements.dtypes)), combine, closures)
    results, result_tree = jax.tree.flatten(jax.eval_shape(finalize, *narrow))
    inputs, states = tuple(map(wide, elements.dtypes)), tuple(wide(x.dtype) for x in narrow)
    dtypes = tuple(x.dtype for x in results)
    part = Custom(
        closures.trace(lambda: _cast(list(map(_wrapped, identity, states)), states), ()),
        closures.trace(lambda *xs: _cast(lift(*xs), states), inputs),
        closures.trace(lambda *xs: _cast(combine(*xs), states), states * 2),
        closures.trace(lambda *xs: list(map(rounded, jax.tree.leaves(finalize(*xs)), dtypes)), states),
        bool(op.commutative),
        inputs,
        states,
        dtypes,
    )
    return part, tree, result_tree


def fit_map(fn: Callable[..., Any], dtypes: Sequence[np.dtype], closures: Closures) -> tuple[Function, Elements]:
    if not callable(fn):
        raise TypeError(f"`map` must be a function, got {fn!r}")
    rule = "`map` must be elementwise: it is given one scalar from each array"

    def checked(*values: jax.Array) -> Any:
        try:
            leaves, tree = jax.tree.flatten(fn(*values))
        except (IndexError, ValueError) as error:
            raise ValueError(f"{rule}, and raised: {error}") from error
        if shapes := [np.shape(leaf) for leaf in leaves if np.ndim(leaf)]:
            raise ValueError(f"{rule}, and returned shape {shapes[0]}. Pass other arrays as operands")
        return jax.tree.unflatten(tree, _scalars("the result of `map`", leaves))

    closed, narrow = jax.make_jaxpr(checked, return_shape=True)(*map(closures.scalar, dtypes))
    from_elements = dependents(closed.jaxpr, closed.jaxpr.invars)
    for eqn in closed.eqns:
        if eqn.outvars and eqn.outvars[0] in from_elements and (name := _reduces_a_scalar(eqn)):
            raise ValueError(f"{rule}, so `{name}` cannot see the others")
    leaves, tree = jax.tree.flatten(narrow)
    elements = Elements(tree, tuple(x.dtype for x in leaves))
    outputs = tuple(map(wide, elements.dtypes))
    return closures.trace(lambda *xs: _cast(jax.tree.leaves(checked(*xs)), outputs), map(wide, dtypes)), elements


def _reduces_a_scalar(eqn: Any) -> str | None:
    """Such as `x.mean()`, which traces without complaint and means something else."""
    name = eqn.params.get("name", eqn.primitive.name)
    if eqn.params.get("axes") == () or name in ("argmax", "argmin", "cumsum", "cumprod", "sort"):
        return None if any(var.aval.size > 1 for var in eqn.invars) else name
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return next(filter(None, map(_reduces_a_scalar, inner)), None)


def _state_types(
    identity: Sequence[Any], lifted: Sequence[Any], combine: Callable[..., Any], closures: Closures
) -> list[jax.ShapeDtypeStruct]:
    """The unwidened state: what `identity` and lifted elements promote to, as a scan's carry does."""

    def promoted(*xs: Any) -> jax.ShapeDtypeStruct:
        return closures.scalar(*jax.dtypes.result_type(*xs, return_weak_type_flag=True))

    state = list(map(promoted, identity, lifted))
    for _ in range(2 * len(state) + 1):
        combined = jax.eval_shape(combine, *state, *state)
        for before, after, leaf in zip(state, combined, identity, strict=True):
            if promoted(before, after).dtype != before.dtype and not jax.typeof(leaf).weak_type:
                raise TypeError(f"the result of `combine` is {after.dtype} where `identity` makes it {before.dtype}")
        if (settled := list(map(promoted, state, combined))) == state:
            break
        state = settled
    return state


def stands_for(found: PyTreeDef, state: PyTreeDef) -> bool:
    """A plain tuple may serve as a named one."""
    named = not jax.tree_util.treedef_is_leaf(state) and issubclass(state.node_data()[0], tuple)
    return found == state or (named and found == jax.tree_util.treedef_tuple(state.children()))


def _scalars(source: str, leaves: Sequence[Any]) -> list[jax.Array]:
    for leaf in leaves:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | bool | int | float | complex):
            raise TypeError(f"{source} must hold numbers, got {leaf!r}")
        if np.ndim(leaf):
            raise ValueError(f"{source} must hold scalars, got shape {np.shape(leaf)}")
    return [leaf if isinstance(leaf, int) and abs(leaf) >= 2**31 else jnp.asarray(leaf) for leaf in leaves]  # type: ignore[misc]


def _wrapped(x: Any, dtype: np.dtype) -> Any:
    """-1 is all ones in an unsigned type, as in `x & -1`."""
    return x % 2 ** (8 * dtype.itemsize) if isinstance(x, int) and dtype.kind == "u" else x


def _cast(values: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[jax.Array]:
    return [jnp.asarray(x, dtype) for x, dtype in zip(values, dtypes, strict=True)]
