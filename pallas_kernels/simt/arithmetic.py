"""JAX's elementwise primitives on single registers, with XLA's answers at the edges."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector

from pallas_kernels.core.floats import ROUGH

Rule = Callable[..., ir.Value]
_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)


def integer(bits: int) -> ir.IntegerType:
    return ir.IntegerType.get_signless(bits)


def is_float8(dtype: np.dtype) -> bool:
    return kind(dtype) == "f" and dtype.itemsize == 1


@functools.cache
def kind(dtype: np.dtype) -> str:
    """'f', 'c', 'i' or 'u'. A bool is an unsigned integer of one bit."""
    return "f" if jnp.issubdtype(dtype, jnp.floating) else dtype.kind if dtype.kind in "ci" else "u"


def component_type(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


def pair(real: ir.Value, imag: ir.Value) -> ir.Value:
    """A complex number, as a vector of two."""
    return vector.from_elements(ir.VectorType.get([2], real.type), [real, imag])


def components(z: ir.Value) -> list[ir.Value]:
    return [vector.extract(z, [], [i]) for i in range(2)]


def register_type(dtype: np.dtype) -> ir.Type:
    """LLVM has no float8, so those stay bytes until they are converted."""
    if kind(dtype) == "c":
        return ir.VectorType.get([2], register_type(component_type(dtype)))
    return integer(8) if is_float8(dtype) else mgpu.utils.dtype_to_ir_type(dtype)


def scalar(value: Any, dtype: np.dtype) -> ir.Value:
    if kind(dtype) == "c":
        return pair(*(scalar(part(value), component_type(dtype)) for part in (np.real, np.imag)))
    bits = np.asarray(value).astype(dtype).view(f"i{dtype.itemsize}")
    return from_bits(mgpu.c(int(bits), integer(8 * dtype.itemsize)), dtype)


def resize(x: ir.Value, bits: int, signed: bool = False) -> ir.Value:
    if x.type.width == bits:
        return x
    cast = arith.trunci if x.type.width > bits else arith.extsi if signed else arith.extui
    return cast(integer(bits), x)


def to_bits(x: ir.Value, dtype: np.dtype) -> ir.Value:
    """As an integer of the size that `dtype` has in memory."""
    bits = 8 * dtype.itemsize
    return resize(x, bits) if isinstance(x.type, ir.IntegerType) else arith.bitcast(integer(bits), x)


def from_bits(bits: ir.Value, dtype: np.dtype) -> ir.Value:
    if dtype == np.bool_:
        return arith.cmpi(arith.CmpIPredicate.ne, bits, mgpu.c(0, bits.type))
    target = register_type(dtype)
    return bits if bits.type == target else arith.bitcast(target, bits)


def convert(x: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    if source == target:
        return x
    if kind(source) == "c":
        part = component_type(target) if kind(target) == "c" else target
        real, imag = (convert(y, component_type(source), part) for y in components(x))
        return pair(real, imag) if kind(target) == "c" else arith.ori(real, imag) if target == np.bool_ else real
    if kind(target) == "c":
        return pair(convert(x, source, component_type(target)), scalar(0, component_type(target)))
    if kind(source) == "f" and source.itemsize < 4:
        return convert(_to_float32(x, source), _F32, target)
    if target == np.bool_:
        return apply("ne", source, x, scalar(0, source))
    if is_float8(target):
        return _to_float8(convert(x, source, _F32), target)
    to = register_type(target)
    if kind(source) != "f":
        if kind(target) != "f":
            return resize(x, 8 * target.itemsize, signed=kind(source) == "i")
        if target.itemsize < 4:
            return convert(convert(x, source, _F32), _F32, target)
        return (arith.sitofp if kind(source) == "i" else arith.uitofp)(to, x)
    if kind(target) == "f":
        return (arith.extf if target.itemsize > source.itemsize else arith.truncf)(to, x)
    return llvm.call_intrinsic(to, "llvm.fptosi.sat" if kind(target) == "i" else "llvm.fptoui.sat", [x], [], [])


def _to_float32(x: ir.Value, dtype: np.dtype) -> ir.Value:
    def shifted(to: np.dtype, by: int, signed: bool = False) -> ir.Value:
        bits = resize(to_bits(x, dtype), 8 * to.itemsize, signed)
        return arith.shli(bits, mgpu.c(by, bits.type))

    if dtype == jnp.bfloat16:
        return from_bits(shifted(_F32, 16), _F32)
    if dtype == jnp.float8_e5m2:
        x = from_bits(shifted(_F16, 8), _F16)
    elif dtype == jnp.float8_e4m3fn:
        arch = mgpu.utils.get_arch()
        if (arch.major, arch.minor) >= (8, 9):
            halves = llvm.inline_asm(integer(32), [resize(x, 16)], "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h")
            x = from_bits(resize(halves, 16), _F16)
        else:
            # Its bits make a float16 that is 2^8 too small, subnormals included.
            small = from_bits(arith.andi(shifted(_F16, 7, signed=True), mgpu.c(~0x4000, integer(16))), _F16)
            is_nan = arith.cmpi(arith.CmpIPredicate.eq, shifted(dtype, 1), mgpu.c(-2, x.type))
            x = arith.select(is_nan, scalar(np.nan, _F16), arith.mulf(small, scalar(256, _F16)))
    return arith.extf(register_type(_F32), x)


def _to_float8(x: ir.Value, dtype: np.dtype) -> ir.Value:
    """Rounds a float32 to nearest, as XLA does: what is too large becomes infinite, or NaN where there is none."""
    limits, word = jnp.finfo(dtype), integer(32)
    dropped, bias = 23 - limits.nmant, 1 - limits.minexp
    nan, overflow = (int(np.float32(value).astype(dtype).view(np.uint8)) for value in (np.nan, np.inf))

    def c(value: int) -> ir.Value:
        return mgpu.c(value, word)

    size, arch = math.absf(x), mgpu.utils.get_arch()
    if (arch.major, arch.minor) >= (8, 9):
        # The instruction saturates, so what is beyond halfway to the next number is put right after it.
        text = f"cvt.rn.satfinite.{dtype.name.removeprefix('float8_').removesuffix('fn')}x2.f32 $0, $1, $1;"
        code = resize(llvm.inline_asm(integer(16), [x], text, "=h,f"), 8)
        halfway = float(limits.max) + 2.0 ** (limits.maxexp - 2 - limits.nmant)
        too_large = apply("gt" if nan == overflow else "ge", _F32, size, scalar(halfway, _F32))
        return arith.select(too_large, arith.addi(code, mgpu.c(1, code.type)), code)
    bits = to_bits(size, _F32)
    # Adding just under half a step, and one more to an odd mantissa, rounds ties to even.
    odd = arith.andi(arith.shrui(bits, c(dropped)), c(1))
    normal = arith.shrui(arith.addi(arith.addi(bits, odd), c((1 << dropped - 1) - 1 - (127 - bias << 23))), c(dropped))
    # A float32 of this size has the spacing of the subnormals, so adding it rounds to them.
    magic = scalar(float(limits.smallest_subnormal) * 2**23, _F32)
    subnormal = arith.subi(to_bits(arith.addf(size, magic), _F32), to_bits(magic, _F32))
    code = arith.select(apply("lt", _F32, size, scalar(limits.tiny, _F32)), subnormal, arith.minui(normal, c(overflow)))
    if nan != overflow:
        code = arith.select(apply("ne", _F32, x, x), c(nan), code)
    return resize(arith.ori(code, arith.andi(arith.shrui(to_bits(x, _F32), c(24)), c(0x80))), 8)


def rounded(x: ir.Value) -> ir.Value:
    """`x`, which no later addition may take in as an unrounded product."""
    return arith.mulf(*x.owner.operands) if isinstance(x.owner, arith.MulFOp) else x


_CONTRACTS = contextvars.ContextVar("contracts", default=True)


@contextlib.contextmanager
def contraction(allowed: bool) -> Iterator[None]:
    token = _CONTRACTS.set(allowed)
    try:
        yield
    finally:
        _CONTRACTS.reset(token)


def _contracting(op: Rule) -> Rule:
    return lambda x, y: op(x, y, fastmath=arith.FastMathFlags.contract if _CONTRACTS.get() else None)


def _comparison(ordered: str, signed: str, unsigned: str) -> dict[str, Rule]:
    return {
        "f": functools.partial(arith.cmpf, arith.CmpFPredicate[ordered]),
        "i": functools.partial(arith.cmpi, arith.CmpIPredicate[signed]),
        "u": functools.partial(arith.cmpi, arith.CmpIPredicate[unsigned]),
    }


def _integers(rule: Rule) -> dict[str, Rule]:
    return {"i": rule, "u": rule}


def _equals(x: ir.Value, value: int) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, x, mgpu.c(value, x.type))


def _division(op: Rule, signed: bool, remainder: bool) -> Rule:
    """x / 0 is -1 and x % 0 is x, and the lowest integer over -1 wraps. LLVM defines none of them."""

    def rule(x: ir.Value, y: ir.Value) -> ir.Value:
        by_zero = unsafe = _equals(y, 0)
        if signed:
            unsafe = arith.ori(by_zero, arith.andi(_equals(x, -(1 << x.type.width - 1)), _equals(y, -1)))
        result = op(x, arith.select(unsafe, mgpu.c(1, y.type), y))
        return arith.select(by_zero, x if remainder else mgpu.c(-1, x.type), result)

    return rule


def _shift(op: Rule, keeps_sign: bool = False) -> dict[str, Rule]:
    def rule(x: ir.Value, by: ir.Value) -> ir.Value:
        most = mgpu.c(x.type.width - 1, x.type)
        if keeps_sign:
            return op(x, arith.minui(by, most))
        return arith.select(arith.cmpi(arith.CmpIPredicate.ule, by, most), op(x, by), mgpu.c(0, x.type))

    return _integers(rule)


def _exp2(x: ir.Value) -> ir.Value:
    if isinstance(x.type, ir.F32Type):
        return llvm.inline_asm(x.type, [x], "ex2.approx.ftz.f32 $0, $1;", "=f,f")
    return math.exp2(x)


def _exp(x: ir.Value, accuracy: Any = None) -> ir.Value:
    return _exp2(arith.mulf(x, mgpu.c(np.log2(np.e), x.type))) if accuracy is ROUGH else math.exp(x)


def _reciprocal(x: ir.Value) -> ir.Value:
    return arith.divf(mgpu.c(1.0, x.type), x)


def _float_sign(x: ir.Value) -> ir.Value:
    nonzero = arith.cmpf(arith.CmpFPredicate.ONE, x, mgpu.c(0.0, x.type))
    return arith.select(nonzero, math.copysign(mgpu.c(1.0, x.type), x), x)


def _round(x: ir.Value, rounding_method: lax.RoundingMethod) -> ir.Value:
    return (math.roundeven if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else math.round)(x)


def _integer_pow(multiply: Rule, x: ir.Value, y: int) -> ir.Value:
    if y < 0:
        return _reciprocal(_integer_pow(multiply, x, -y))
    if y < 2:
        return x if y else mgpu.c(1, x.type)
    half = _integer_pow(multiply, x, y // 2)
    return multiply(multiply(half, half), x) if y % 2 else multiply(half, half)


def _one_minus_square(x: ir.Value) -> ir.Value:
    """Factored, it keeps its digits near 1."""
    one = mgpu.c(1.0, x.type)
    return arith.mulf(arith.addf(one, x), arith.subf(one, x))


def _polynomial(x: ir.Value, *coefficients: ir.Value, unroll: int | None = None) -> ir.Value:
    """By Horner's rule, with the constant term first."""
    return functools.reduce(lambda higher, lower: math.fma(higher, x, lower), reversed(coefficients))


_LIBDEVICE = (
    "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "sin", "cos", "tan", "asin", "acos", "atan",
    "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "floor", "ceil",
)  # fmt: skip

RULES: dict[str, dict[str, Rule]] = {
    "add": {"f": _contracting(arith.addf), **_integers(arith.addi)},
    "sub": {"f": _contracting(arith.subf), **_integers(arith.subi)},
    "mul": {"f": _contracting(arith.mulf), **_integers(arith.muli)},
    "div": {"f": arith.divf, "i": _division(arith.divsi, True, False), "u": _division(arith.divui, False, False)},
    "rem": {"i": _division(arith.remsi, True, True), "u": _division(arith.remui, False, True)},
    "max": {"f": arith.maximumf, "i": arith.maxsi, "u": arith.maxui},
    "min": {"f": arith.minimumf, "i": arith.minsi, "u": arith.minui},
    "neg": {"f": arith.negf, **_integers(lambda x: arith.subi(mgpu.c(0, x.type), x))},
    "abs": {"f": math.absf, "i": math.absi},
    "sign": {
        "f": _float_sign,
        "i": lambda x: arith.maxsi(arith.minsi(x, mgpu.c(1, x.type)), mgpu.c(-1, x.type)),
        "u": lambda x: arith.minui(x, mgpu.c(1, x.type)),
    },
    "square": {"f": lambda x: _contracting(arith.mulf)(x, x), **_integers(lambda x: arith.muli(x, x))},
    "integer_pow": {
        "f": functools.partial(_integer_pow, arith.mulf),
        **_integers(functools.partial(_integer_pow, arith.muli)),
    },
    "one_minus_square": {"f": _one_minus_square},
    "polynomial": {"f": _polynomial},
    "fma": {"f": math.fma},
    "fmuladd": {"f": math.fma},
    "and": _integers(arith.andi),
    "or": _integers(arith.ori),
    "xor": _integers(arith.xori),
    "not": _integers(lambda x: arith.xori(x, mgpu.c(-1, x.type))),
    "shift_left": _shift(arith.shli),
    "shift_right_logical": _shift(arith.shrui),
    "shift_right_arithmetic": _shift(arith.shrsi, keeps_sign=True),
    "population_count": _integers(math.ctpop),
    "clz": _integers(math.ctlz),
    "eq": _comparison("OEQ", "eq", "eq"),
    "ne": _comparison("UNE", "ne", "ne"),
    "lt": _comparison("OLT", "slt", "ult"),
    "le": _comparison("OLE", "sle", "ule"),
    "gt": _comparison("OGT", "sgt", "ugt"),
    "ge": _comparison("OGE", "sge", "uge"),
    "is_finite": {"f": lambda x: arith.cmpf(arith.CmpFPredicate.OLT, math.absf(x), mgpu.c(np.inf, x.type))},
    "exp": {"f": _exp},
    "exp2": {"f": _exp2},
    "logistic": {"f": lambda x: _reciprocal(arith.addf(mgpu.c(1.0, x.type), math.exp(arith.negf(x))))},
    "pow": {"f": math.powf},
    "round": {"f": _round},
    "complex": {"f": pair},
    "real": {"c": lambda z: components(z)[0]},
    "imag": {"c": lambda z: components(z)[1]},
    **{name: {"f": getattr(math, name)} for name in _LIBDEVICE},
}
RULES["add_any"] = RULES["add"]


def apply(name: str, dtype: np.dtype, *args: ir.Value, **params: Any) -> ir.Value:
    """One primitive of `RULES` on operands of `dtype`. Narrow floats compute in float32."""
    rule = RULES[name][kind(dtype)]
    if kind(dtype) != "f" or dtype.itemsize >= 4:
        return rule(*args, **params)
    result = rule(*(convert(x, dtype, _F32) for x in args), **params)
    return convert(result, _F32, dtype) if isinstance(result.type, ir.F32Type) else result
