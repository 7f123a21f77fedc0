"""Operators that users write."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_tilereduce._operators.base import Part, Usage, everywhere, wide
from jax_tilereduce._operators.joint import Fittable, FittedPart
from jax_tilereduce._operators.leaves import Leaves, needs_lanes
from jax_tilereduce._tracing import analysis
from jax_tilereduce._tracing.function import Closures, Function, InLanes, checked_numbers
from pallas_kernels.core.algebra import Traits
from pallas_kernels.core.arrays import Arrays, Shape, all_of, broadcast, choose
from pallas_kernels.core.group import Group
from pallas_kernels.core.monoids import ADD


@dataclasses.dataclass(frozen=True, eq=False)
class Operator(Fittable):
    """An associative operator, written as functions of one element and of its states.

    The functions may close over traced values, which are then batched and differentiated too.

    Args:
      combine: Merges two states, the earlier one first, into a state.
      identity: The state of no elements: a pytree of scalars or small arrays. Its Python numbers
        are weakly typed, so they take the dtype of the elements.
      lift: Turns an element, in its arrays' own dtypes, into a state. By default an element is a state already.
      finalize: Turns a state into the result, any pytree of scalars or arrays. By default it is the state.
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

    @property
    def state_shapes(self) -> tuple[Shape, ...]:
        return tuple(map(np.shape, jax.tree.leaves(self.identity)))

    @property
    def element_ranks(self) -> tuple[int, ...]:
        return tuple(map(len, self.state_shapes)) if self.lift is None else ()

    def fit(self, element: Any, usage: Usage, has_initial: bool, closures: Closures) -> FittedPart:
        tree: Any
        identity, tree = jax.tree.flatten(self.identity)
        if not checked_numbers("`identity`", identity):
            raise ValueError(f"`identity` must hold at least one number, got {self.identity!r}")
        element_types, element_tree = jax.tree.flatten(element)

        def lift(*values: jax.Array) -> list[Any]:
            element = jax.tree.unflatten(element_tree, values)
            if self.lift is None:
                return self._as_state("an element", element)
            return self._as_state("the result of `lift`", self.lift(element))

        def combine(*leaves: jax.Array) -> list[Any]:
            left, right = tree.unflatten(leaves[: len(identity)]), tree.unflatten(leaves[len(identity) :])
            return self._as_state("the result of `combine`", self.combine(left, right))

        def finalize(*leaves: jax.Array) -> Any:
            state = tree.unflatten(leaves)
            results, found = jax.tree.flatten(state if self.finalize is None else self.finalize(state))
            return jax.tree.unflatten(found, checked_numbers("the result of `finalize`", results))

        # The types of the results are those that nothing widened would have.
        narrow = _state_types(identity, jax.eval_shape(lift, *element_types), combine, closures)
        results, result_tree = jax.tree.flatten(jax.eval_shape(finalize, *narrow))
        states = [closures.type(wide(x.dtype), shape=x.shape) for x in narrow]
        lanes = (
            max(x.size for x in (*element_types, *states, *results)) if needs_lanes(self.state_shapes, element) else 0
        )
        trace = functools.partial(_trace, closures, lanes)

        traced_lift = trace("`lift`", lift, element_types, states)
        try:
            traced_combine = trace("`combine`", combine, states * 2, states)
            traced_finalize = trace("`finalize`", finalize, states, results)
        except TypeError as error:  # They have passed already with the narrow types.
            raise TypeError(f"an operator sees 8- and 16-bit states widened to 32 bits, and then: {error}") from error
        as_written = jax.make_jaxpr(combine)(*states * 2).jaxpr if lanes else traced_combine.jaxpr
        of_state, of_result = (Leaves(tuple(x.shape for x in types), lanes) for types in (states, results))
        part = Custom(
            trace("`identity`", lambda: list(map(_known, identity)), [], states),
            traced_lift,
            traced_combine,
            traced_finalize,
            Traits(additive=True, lanes=lanes)
            if not traced_combine.slots and analysis.adds_halves(as_written)
            else Traits(bool(self.commutative), passes=3, native=False, lanes=lanes),
            of_state.repeated([x.dtype for x in states]),
            of_result.repeated([x.dtype for x in results]),
            guards_identity=not analysis.is_polynomial(as_written),
        )
        return FittedPart(part, tree, result_tree, of_state, of_result)

    def _as_state(self, source: str, value: Any) -> list[Any]:
        (leaves, found), tree = jax.tree.flatten(value), jax.tree.structure(self.identity)
        if not stands_for(found, tree):
            raise TypeError(f"{source} has the structure {found}, which does not match `identity`, {tree}")
        for leaf, shape in zip(checked_numbers(source, leaves), self.state_shapes, strict=True):
            if np.shape(leaf) != shape:
                raise ValueError(
                    f"{source} has shape {np.shape(leaf)} where `identity` has shape {shape}; "
                    "`element_ndim` says how many last axes of an array make one element"
                )
        return leaves


def _trace(
    closures: Closures, lanes: int, name: str, fn: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> Function:
    """A function of arrays with the types of `inputs`, as one from their leaves to those of `outputs`."""
    taken, given = (Leaves(tuple(x.shape for x in types), lanes) for types in (inputs, outputs))

    def of_leaves(*leaves: jax.Array) -> list[jax.Array]:
        return _cast(given.of(jax.tree.leaves(fn(*taken.arrays(leaves)))), given.repeated([y.dtype for y in outputs]))

    types = taken.repeated([closures.type(x.dtype, x.weak_type, (lanes,) if lanes else ()) for x in inputs])
    function = closures.trace(name, of_leaves, types, constant=not inputs)
    return InLanes(function.jaxpr, function.slots, function.structure) if lanes else function


def _known(x: Any) -> Any:
    """The entries of a NumPy array become constants of a kernel, where those of a JAX array are its operands."""
    is_here = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_fully_addressable
    return jax.device_get(x) if is_here and x.ndim else x


@dataclasses.dataclass(frozen=True)
class Custom(Part):
    """An `Operator`, traced for the types of its elements and states."""

    traced_identity: Function
    traced_lift: Function
    traced_combine: Function
    traced_finalize: Function
    own_traits: Traits
    states: tuple[np.dtype, ...]
    outputs: tuple[np.dtype, ...]
    guards_identity: bool
    """Sums and products alone cannot make NaN of two identities."""
    captured: Arrays = dataclasses.field(default=(), compare=False)
    live: jax.Array | None = dataclasses.field(default=None, compare=False)

    name = "custom"

    @property
    def traits(self) -> Traits:
        return self.own_traits

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.traced_identity, self.traced_lift, self.traced_combine, self.traced_finalize

    @property
    def initial_dtypes(self) -> tuple[np.dtype, ...]:
        return self.states

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return self.outputs

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return self.states

    def bind(self, captured: Arrays, live: jax.Array | None = None) -> Self:
        return dataclasses.replace(self, captured=captured, live=live)

    def between_elements(self) -> Self:
        return dataclasses.replace(self, guards_identity=False)

    def identity(self) -> Arrays:
        return self.traced_identity(self.captured)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        states = self.traced_lift(self.captured, *values, live=self.live)
        if self.traits.additive:
            return tuple(group.reduce(ADD, leaf) for leaf in states)
        return group.fold(self.combine, self.identity(), broadcast(states, group.shape))

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        """Textbook merges make NaN of two identities, which meet wherever elements are missing."""
        merged = self.traced_combine(self.captured, *left, *right, live=self.live)
        if not self.guards_identity:
            return merged
        # For most operators this is a constant False, and the compiler drops the rest.
        spoils = ~self._same(self._identity_twice, identity := self._fixed_identity)
        spoilt = spoils & self._same(left, identity) & self._same(right, identity)
        if self.traced_identity.slots:  # As for a `jnp.eye` inside `jit`. XLA would repeat all that for each leaf.
            spoilt = jax.lax.optimization_barrier(spoilt)
        return choose(spoilt, identity, merged)

    def lift_initial(self, initial: Arrays) -> Arrays:
        return tuple(_cast(initial, self.states))

    def finalize(self, state: Arrays) -> Arrays:
        return self.traced_finalize(self.captured, *state)

    @property
    def _fixed_identity(self) -> Arrays:
        return self.traced_identity(jax.lax.stop_gradient(self.captured))

    @property
    def _identity_twice(self) -> Arrays:
        return self.traced_combine(jax.lax.stop_gradient(self.captured), *self._fixed_identity * 2)

    def _same(self, a: Arrays, b: Arrays) -> jax.Array:
        return everywhere(all_of(*((x == y) | (x != x) & (y != y) for x, y in zip(a, b, strict=True))), self.traits)


def _state_types(
    identity: Sequence[Any], lifted: Sequence[Any], combine: Callable[..., Any], closures: Closures
) -> list[jax.ShapeDtypeStruct]:
    """The unwidened state: what `identity` and lifted elements promote to, as a scan's carry does."""

    def promoted(*xs: Any) -> jax.ShapeDtypeStruct:
        return closures.type(*jax.dtypes.result_type(*xs, return_weak_type_flag=True), shape=np.shape(xs[0]))

    state = list(map(promoted, identity, lifted))
    for _ in range(2 * len(state) + 1):
        combined = jax.eval_shape(combine, *state, *state)
        for before, after, leaf in zip(state, combined, identity, strict=True):
            if promoted(before, after).dtype != before.dtype and not promoted(leaf).weak_type:
                raise TypeError(f"the result of `combine` is {after.dtype} where `identity` makes it {before.dtype}")
        if (settled := list(map(promoted, state, combined))) == state:
            break
        state = settled
    for leaf, dtype in zip(identity, (x.dtype for x in state), strict=True):
        if isinstance(leaf, int) and dtype.kind in "iu" and not jnp.iinfo(dtype).min <= leaf <= jnp.iinfo(dtype).max:
            raise ValueError(f"`identity` {leaf} does not fit its state, which is {dtype}")
    return state


def stands_for(found: Any, state: Any) -> bool:
    """Whether one pytree structure may serve as another, as a plain tuple does for a named one."""
    named = not jax.tree_util.treedef_is_leaf(state) and issubclass(state.node_data()[0], tuple)
    return found == state or (named and found == jax.tree_util.treedef_tuple(state.children()))


def _cast(values: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[jax.Array]:
    return [jnp.asarray(x, dtype) for x, dtype in zip(values, dtypes, strict=True)]
