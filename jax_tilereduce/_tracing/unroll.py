"""Rewrites the small arrays inside a function of scalars as their entries.

A product of 3 x 3 matrices becomes 27 multiplications. Those live in a kernel's registers, XLA runs them as one
elementwise loop, and a derivative can tell which entries it needs. What has no such form stays an array operation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_tilereduce._tracing import replay
from jax_tilereduce._tracing.varying import vary, varying_axes
from pallas_kernels.core import jaxprs
from pallas_kernels.core.moves import MOVES, REDUCTIONS

MOST_ENTRIES = 32
"""Of a state or a closed-over array that is unrolled."""
_MOST_INTERMEDIATE_ENTRIES = 1024
_INDEX_TYPES = np.bool_, np.int32, np.int64

_ELEMENTWISE = {
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp",
    "clz", "complex", "conj", "convert_element_type", "copy", "cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2",
    "expm1", "floor", "fma", "fmuladd", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log", "log1p", "log2",
    "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "one_minus_square", "or", "polynomial",
    "population_count", "pow", "real", "rem", "round", "rsqrt", "select_n", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor",
}  # fmt: skip
_ON_KNOWN_INDICES: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "eq": np.equal, "lt": np.less, "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(which, cases), "convert_element_type": np.asarray,
}  # fmt: skip
"""What JAX does to an index before it uses it."""


class _Entries(NamedTuple):
    """An array, as the numbers of its scalars."""

    numbers: np.ndarray


def unrolled(closed: Any) -> Any:
    """A closed jaxpr that computes the same."""
    eqns = list(jaxprs.equations(closed.jaxpr))
    if any(x.shape for x in closed.in_avals) or not any(var.aval.shape for eqn in eqns for var in eqn.outvars):
        return closed

    def run(*args: jax.Array) -> list[Any]:
        unroller = _Unroller()
        return list(map(unroller.whole, unroller.run(closed, list(map(unroller.entries, args)))))

    return jax.make_jaxpr(run)(*closed.in_avals)


class _Unroller:
    """A value is a whole array or its `_Entries`. A scalar is a tracer, or a NumPy number where it is known."""

    def __init__(self) -> None:
        self._scalars: list[Any] = []

    def run(self, program: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, values = jaxprs.opened(program)
        values = {var: self._constant(var.aval, x) for var, x in values.items()}
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return self.entries(np.asarray(atom.val).astype(atom.aval.dtype)) if is_literal else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def entries(self, x: Any) -> _Entries:
        if isinstance(x, _Entries):
            return x
        scalars = x.flat if isinstance(x, np.ndarray) else jnp.unstack(jnp.ravel(x)) if jnp.ndim(x) else [x]
        return self._numbered(list(scalars), np.shape(x))

    def whole(self, x: Any) -> Any:
        if not isinstance(x, _Entries):
            return x
        scalars = [self._scalars[number] for number in x.numbers.flat]
        if self._is_known(x):
            return np.array(scalars).reshape(x.numbers.shape)
        return jnp.stack(_alike(scalars)).reshape(x.numbers.shape) if x.numbers.ndim else scalars[0]

    def _constant(self, aval: Any, x: Any) -> Any:
        """A small NumPy array may be an index."""
        is_index = (
            not isinstance(x, jax.Array | jax.Ref) and aval.dtype in _INDEX_TYPES and 0 < aval.size <= MOST_ENTRIES
        )
        return self.entries(np.asarray(x).astype(aval.dtype)) if is_index else x

    def _equation(self, eqn: Any, args: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name in ("pvary", "reshard"):
            return args
        if not jaxprs.custom_rule(eqn) and (callee := jaxprs.callee(eqn)) is not None:
            return self.run(callee, args)
        if self._pays(eqn, args) and (results := self._by_entry(eqn, list(map(self.entries, args)))) is not None:
            return [_Entries(np.asarray(x)) for x in (results if eqn.primitive.multiple_results else [results])]
        return replay.equation(eqn, _alike(list(map(self.whole, args))))

    def _pays(self, eqn: Any, args: Sequence[Any]) -> bool:
        """Work on whole arrays and constants alone, such as `2 * params`, is better left whole."""
        avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
        if any(
            jnp.issubdtype(x.dtype, jax.dtypes.extended) or not 0 < x.size <= _MOST_INTERMEDIATE_ENTRIES for x in avals
        ):
            return False
        whole = [x for x in args if not isinstance(x, _Entries)]
        varies = any(isinstance(x, _Entries) and not self._is_known(x) for x in args)
        return not whole or (all(x.size <= MOST_ENTRIES for x in whole) and (varies or not any(x.ndim for x in whole)))

    def _by_entry(self, eqn: Any, args: Sequence[_Entries]) -> Any:
        """The numbers of the results, or None."""
        name, params, arrays = eqn.primitive.name, eqn.params, [x.numbers for x in args]
        aval = eqn.outvars[0].aval if eqn.outvars else None
        if name in MOVES:
            return MOVES[name](*arrays, **params)
        if name == "iota":
            return self.entries(np.indices(params["shape"], params["dtype"])[params["dimension"]]).numbers
        if name in _ELEMENTWISE and aval:
            if name in _ON_KNOWN_INDICES and aval.dtype.kind in "iub" and all(map(self._is_known, args)):
                return self.entries(np.asarray(_ON_KNOWN_INDICES[name](*map(self.whole, args)), aval.dtype)).numbers
            return self._mapped(lambda *xs: replay.equation(eqn, xs)[0], *arrays)
        if name in REDUCTIONS:
            return self._reduced(getattr(lax, f"{REDUCTIONS[name]}_p").bind, arrays[0], params["axes"])
        if name == "dot_general" and aval:
            return self._dot(arrays[0], arrays[1], params["dimension_numbers"], aval.dtype)
        if name == "dynamic_slice":
            return self._looked_up(arrays[0], args[1:], params["slice_sizes"])
        if name == "pad" and all(min(config) >= 0 == config[2] for config in params["padding_config"]):
            return np.pad(arrays[0], [config[:2] for config in params["padding_config"]], constant_values=arrays[1])
        if name == "gather" and self._is_known(args[1]):
            return _gathered(arrays[0], self.whole(args[1]), params["dimension_numbers"], params["slice_sizes"])
        if name in ("scatter", "scatter-add") and self._is_known(args[1]) and arrays[1].ndim == 1:
            return self._updated(name, arrays[0], self.whole(args[1]), arrays[2], params["dimension_numbers"])
        return None

    def _updated(self, name: str, x: np.ndarray, index: np.ndarray, update: np.ndarray, axes: Any) -> np.ndarray | None:
        update = np.expand_dims(update, axes.inserted_window_dims)
        if (window := _window(x, index, axes.scatter_dims_to_operand_dims, update.shape)) is None:
            return None
        x = x.copy()
        x[window] = update if name == "scatter" else self._mapped(jnp.add, x[window], update)
        return x

    def _dot(self, a: np.ndarray, b: np.ndarray, dimensions: Any, dtype: np.dtype) -> np.ndarray:
        def arranged(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
            free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
            return self._mapped(lambda value: jnp.asarray(value, dtype), x).transpose(*batch, *free, *summed)

        (a_summed, b_summed), (a_batch, b_batch) = dimensions
        a, b = arranged(a, a_summed, a_batch), arranged(b, b_summed, b_batch)
        batch, a_end, b_end = len(a_batch), a.ndim - len(a_summed), b.ndim - len(b_summed)
        a, b = np.expand_dims(a, [*range(a_end, a_end + b_end - batch)]), np.expand_dims(b, [*range(batch, a_end)])
        products = self._mapped(jnp.multiply, a, b)
        return self._reduced(jnp.add, products, range(products.ndim - len(a_summed), products.ndim))

    def _looked_up(self, table: np.ndarray, starts: Sequence[_Entries], sizes: Sequence[int]) -> np.ndarray:
        """Registers have no addresses, so a start that is not known selects among the slices that it may give."""
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            first, last = self.whole(start), table.shape[axis] - size
            slices = [table.take(range(i, i + size), axis) for i in range(last + 1)]
            if self._is_known(start):
                table = slices[np.clip(first, 0, last)]
                continue
            table = slices[0]
            for i in range(1, last + 1):
                table = self._mapped(lax.select, self.entries(first >= i).numbers, slices[i], table)
        return table

    def _mapped(self, fn: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
        """Calls `fn` once for each distinct set of scalars."""

        @functools.cache
        def result(*numbers: int) -> int:
            self._scalars.append(fn(*_alike([self._scalars[number] for number in numbers])))
            return len(self._scalars) - 1

        return np.asarray(np.frompyfunc(result, len(arrays), 1)(*arrays), int)

    def _reduced(self, combine: Callable[..., Any], x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        x = np.moveaxis(x, axes, range(len(axes)))
        parts = map(np.asarray, x.reshape(-1, *x.shape[len(axes) :]))
        return functools.reduce(functools.partial(self._mapped, combine), parts)

    def _numbered(self, scalars: list[Any], shape: tuple[int, ...]) -> _Entries:
        self._scalars += scalars
        return _Entries(np.arange(len(self._scalars) - len(scalars), len(self._scalars)).reshape(shape))

    def _is_known(self, x: _Entries) -> bool:
        return all(isinstance(self._scalars[number], np.generic) for number in x.numbers.flat)


def _alike(values: list[Any]) -> list[Any]:
    return vary(values, varying_axes(values))


def _window(x: np.ndarray, index: np.ndarray, axes: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...] | None:
    """None if it is out of bounds, where the primitive's mode decides."""
    starts = np.zeros(x.ndim, int)
    starts[list(axes)] = index
    return tuple(map(slice, starts, starts + sizes)) if all((starts >= 0) & (starts + sizes <= x.shape)) else None


def _gathered(x: np.ndarray, indices: np.ndarray, axes: Any, sizes: Sequence[int]) -> np.ndarray | None:
    windows = [_window(x, indices[i], axes.start_index_map, sizes) for i in np.ndindex(indices.shape[:-1])]
    if None in windows or axes.operand_batching_dims:
        return None
    slices = np.array([x[window].squeeze(axes.collapsed_slice_dims) for window in windows])
    slices = slices.reshape((*indices.shape[:-1], *slices.shape[1:]))
    return np.moveaxis(slices, range(indices.ndim - 1, slices.ndim), axes.offset_dims)
