"""Turns a thread's jaxpr into MLIR.

An array is a NumPy array of registers, so slices, reshapes and broadcasts cost no instruction.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from pallas_kernels.core import jaxprs
from pallas_kernels.core.floats import ROUGH
from pallas_kernels.core.moves import MOVES, REDUCTIONS
from pallas_kernels.core.promotion import standard_promotion
from pallas_kernels.gpu import dtype_obstacle
from pallas_kernels.simt import arithmetic, complex_numbers
from pallas_kernels.simt.memory import Memory
from pallas_kernels.simt.thread import barrier_p, load_p, shuffle_p, store_p, vote_p

Registers = np.ndarray

_MOVES: dict[str, Callable[..., Any]] = MOVES | {
    "iota": lambda dtype, shape, dimension, **_: constant(np.indices(shape, dtype)[dimension]),
}
_EXP_OPTIONS = {"accuracy": ROUGH}, {"accuracy": lax.AccuracyMode.HIGHEST}


def registers(values: Any) -> Registers:
    return np.asarray(values, object)


def constant(x: np.ndarray) -> Registers:
    scalar = functools.cache(lambda data: arithmetic.scalar(np.frombuffer(data, x.dtype)[0], x.dtype))
    return registers([scalar(value.tobytes()) for value in x.flat]).reshape(x.shape)


def jaxpr_obstacle(jaxpr: Jaxpr) -> str | None:
    """Why `lower` would fail on user code, or None if it would not."""
    for eqn in jaxprs.equations(jaxpr):
        name = eqn.primitive.name
        dtypes = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars)]
        if obstacle := next(filter(None, map(dtype_obstacle, dtypes)), None):
            return obstacle
        structural = name in jaxprs.IDENTITIES or name in _MOVES or jaxprs.callee(eqn) is not None
        if not structural and _scalar_rule(eqn) is None:
            return f"the kernels cannot compute `{name}` of {dtypes[0]}"
    return None


def written_slots(jaxpr: Jaxpr) -> set[int]:
    return {eqn.params["buffer"].slot for eqn in jaxprs.equations(jaxpr) if eqn.primitive is store_p}


def lower(jaxpr: Jaxpr, consts: Sequence[Registers], args: Sequence[Registers], memory: Memory) -> list[Registers]:
    env: dict[Var, Registers] = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(var: Any) -> Registers:
        dtype = var.aval.dtype
        return constant(np.asarray(var.val).astype(dtype)) if isinstance(var, Literal) else env[var]

    for eqn in jaxpr.eqns:
        results = _lower_equation(eqn, [read(var) for var in eqn.invars], memory)
        env.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return [read(var) for var in jaxpr.outvars]


def _call(callee: Any, args: Sequence[Registers], memory: Memory) -> list[Registers]:
    jaxpr, consts = jaxprs.opened(callee)
    return lower(jaxpr, [constant(np.asarray(x)) for x in consts.values()], args, memory)


def _lower_equation(eqn: Any, args: Sequence[Registers], memory: Memory) -> Any:
    name, params = eqn.primitive.name, eqn.params
    if name in _MOVES:
        return _MOVES[name](*args, **params)
    if name == "optimization_barrier":
        return [_elementwise(arithmetic.rounded, x) for x in args]
    if name in jaxprs.IDENTITIES:
        return args if eqn.primitive.multiple_results else args[0]
    if (callee := jaxprs.callee(eqn)) is not None:
        return _call(callee, args, memory)
    if name == "while":
        return _while(eqn, args, memory)
    if eqn.primitive in (load_p, store_p, shuffle_p, vote_p, barrier_p):
        return _access(eqn, args, memory)
    rule = _scalar_rule(eqn)
    assert rule is not None, f"`{name}` should have been refused by jaxpr_obstacle"
    return _reduce(rule, args[0], params["axes"]) if name in REDUCTIONS else _elementwise(rule, *args)


def _scalar_rule(eqn: JaxprEqn) -> arithmetic.Rule | None:
    name, params = eqn.primitive.name, eqn.params
    dtypes: list[np.dtype] = [var.aval.dtype for var in eqn.invars]  # type: ignore[attr-defined]
    if name in REDUCTIONS:
        name, params, dtypes = REDUCTIONS[name], {}, dtypes * 2
    options = {key: value for key, value in params.items() if value is not None}
    if name in complex_numbers.FORMULAS and all(dtype.kind == "c" for dtype in dtypes) and "accuracy" not in options:
        formula = _complex_formula(name, tuple(dtypes), tuple(options.items()))
        return lambda *xs: _call(formula, list(map(registers, xs)), None)[0].item()  # type: ignore[arg-type]
    if name == "convert_element_type":
        return lambda x: arithmetic.convert(x, dtypes[0], params["new_dtype"])
    if name == "bitcast_convert_type" and dtypes[0].itemsize == params["new_dtype"].itemsize:
        return lambda x: arithmetic.from_bits(arithmetic.to_bits(x, dtypes[0]), params["new_dtype"])
    if name == "select_n" and dtypes[0] == np.bool_ and len(dtypes) == 3:
        return lambda condition, no, yes: arith.select(condition, yes, no)
    if name == "reduce_precision" and params["exponent_bits"] >= 8 and dtypes[0].itemsize < 4:
        return (lambda x: x) if params["mantissa_bits"] >= jnp.finfo(dtypes[0]).nmant else None
    if name == "clamp":
        return lambda low, x, high: arithmetic.apply("min", dtypes[1], arithmetic.apply("max", dtypes[1], x, low), high)
    understood = options.keys() <= {"y", "rounding_method", "unroll"} or (name == "exp" and options in _EXP_OPTIONS)
    if understood and len(set(dtypes)) == 1 and arithmetic.kind(dtypes[0]) in arithmetic.RULES.get(name, ()):
        return functools.partial(arithmetic.apply, name, dtypes[0], **options)
    return None


@functools.cache
def _complex_formula(name: str, dtypes: tuple[np.dtype, ...], options: tuple[Any, ...]) -> Any:
    formula = functools.partial(complex_numbers.FORMULAS[name], **dict(options))
    with jax.enable_x64(True), standard_promotion():
        return jax.make_jaxpr(formula)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))


def _elementwise(rule: arithmetic.Rule, *args: Registers) -> Registers:
    """Applies `rule` once for each distinct set of operands, of which broadcasts make few."""
    results: dict[tuple[int, ...], ir.Value] = {}

    def apply(*operands: ir.Value) -> ir.Value:
        key = tuple(map(id, operands))
        if key not in results:
            results[key] = rule(*operands)
        return results[key]

    return registers(np.frompyfunc(apply, len(args), 1)(*args))


def _reduce(combine: arithmetic.Rule, x: Registers, axes: Sequence[int]) -> Registers:
    """A balanced tree, whose branches the GPU can run side by side."""
    x = np.moveaxis(x, axes, range(len(axes)))
    x = x.reshape(-1, *x.shape[len(axes) :])
    while (half := len(x) // 2) > 0:
        x = np.concatenate([_elementwise(combine, x[:half], x[half : 2 * half]), x[2 * half :]])
    return x[0, ...]


def _flatten(arrays: Sequence[Registers]) -> list[ir.Value]:
    return [value for x in arrays for value in x.flat]


def _unflatten(values: Any, like: Sequence[Registers]) -> list[Registers]:
    remaining = iter(values)
    return [registers([next(remaining) for _ in x.flat]).reshape(x.shape) for x in like]


def _while(eqn: JaxprEqn, args: Sequence[Registers], memory: Memory) -> list[Registers]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    carry = args[second:]
    types = [value.type for value in _flatten(carry)]
    loop = scf.WhileOp(types, _flatten(carry))
    with ir.InsertionPoint(head := loop.before.blocks.append(*types)):
        [proceed] = _call(eqn.params["cond_jaxpr"], [*args[:first], *_unflatten(head.arguments, carry)], memory)
        scf.condition(proceed.item(), head.arguments)
    with ir.InsertionPoint(body := loop.after.blocks.append(*types)):
        results = _call(eqn.params["body_jaxpr"], [*args[first:second], *_unflatten(body.arguments, carry)], memory)
        scf.yield_(_flatten(results))
    return _unflatten(loop.results, carry)


def _access(eqn: Any, args: Sequence[Registers], memory: Memory) -> Any:
    if eqn.primitive is barrier_p:
        memory.barrier()
        return []
    if eqn.primitive is vote_p:
        return _elementwise(memory.vote, *args)
    if eqn.primitive is shuffle_p:
        shuffle = functools.partial(memory.shuffle, args[0].item())
        pairs = zip(args[1:], eqn.outvars, strict=True)
        return [_elementwise(functools.partial(shuffle, dtype=var.aval.dtype), x) for x, var in pairs]
    if eqn.primitive is load_p:
        width = eqn.params["width"]
        vectors = [memory.load(width, *place) for place in _places(eqn, *args)]
        return registers(vectors).reshape(*args[0].shape, width)
    for vector, place in zip(args[0].reshape(-1, args[0].shape[-1]), _places(eqn, *args[1:]), strict=True):
        memory.store(list(vector), *place)
    return []


def _places(eqn: Any, starts: Registers, *mask: Registers) -> Iterator[tuple[Any, ...]]:
    """For each vector, the buffer moved on by its offset, its start and its mask."""
    buffers = (eqn.params["buffer"].moved(offset) for offset in eqn.params["offsets"])
    return zip(buffers, starts.flat, *(x.flat for x in mask), strict=True)
