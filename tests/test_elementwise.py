"""What user functions may contain. The kernels lower each of JAX's primitives themselves."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples
import scipy.special
from jax import lax
from reference import check, exactly, near
from samples import label

import jax_tilereduce as tr

pytestmark = backends.only("ptx", "gpu")


def apply(backend, functions, *arrays):
    """Every function of every element, from one kernel whose tiles hold one element each."""

    def lift(values):
        return {name: fn(*values[:arity]) for name, (fn, arity) in functions.items()}

    types = jax.eval_shape(lift, [jax.ShapeDtypeStruct((), x.dtype) for x in arrays])
    op = tr.Operator(
        lambda a, b: jax.tree.map(jnp.add, a, b), jax.tree.map(lambda t: t.dtype.type(0), types), lift=lift
    )
    return backend.run(lambda *arrays: tr.reduce(op, *arrays, axis=(), backend=backend.name), *arrays)


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


SMOOTH = (
    "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "cbrt", "sin", "cos", "tan", "arcsin", "arccos", "arctan",
    "sinh", "cosh", "tanh", "arcsinh", "arctanh", "square",
)  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=label)
def test_smooth_functions(backend, dtype):
    if backend.marker == "ptx" and dtype == np.float64:
        pytest.skip("the simulator cannot follow the calls in float64 trigonometry")
    x, y = (samples.uniform(200, 0.05, 0.95, seed).astype(dtype) for seed in (0, 1))
    both = {name: (getattr(jnp, name), getattr(np, name), 1) for name in SMOOTH} | {
        "rsqrt": (lax.rsqrt, lambda x: x**-0.5, 1),
        "acosh": (lambda x: jnp.arccosh(2 + x), lambda x: np.arccosh(2 + x), 1),
        "erf": (lax.erf, scipy.special.erf, 1),
        "erfc": (lax.erfc, scipy.special.erfc, 1),
        "logistic": (lax.logistic, scipy.special.expit, 1),
        "cube": (lambda x: x**3, lambda x: x**3, 1),
        "inverse square": (lambda x: x**-2, lambda x: x**-2, 1),
        "power": (jnp.power, np.power, 2),
        "atan2": (jnp.arctan2, np.arctan2, 2),
        "hypot": (jnp.hypot, np.hypot, 2),
    }
    exact = x.astype(np.float64), y.astype(np.float64)
    with jax.enable_x64(dtype == np.float64):
        results = apply(backend, {name: (fn, arity) for name, (fn, _, arity) in both.items()}, x, y)
    check(results, {name: near(fn(*exact[:arity]), dtype) for name, (_, fn, arity) in both.items()})


SLOPES = {
    "tanh": (jnp.tanh, lambda x: np.cosh(x) ** -2),
    "arcsin": (jnp.arcsin, lambda x: (1 - x * x) ** -0.5),
    "arctanh": (jnp.arctanh, lambda x: 1 / (1 - x * x)),
    "erf": (lax.erf, lambda x: 2 / np.sqrt(np.pi) * np.exp(-x * x)),
    "sigmoid": (jax.nn.sigmoid, lambda x: scipy.special.expit(x) * scipy.special.expit(-x)),
    "ndtr": (jax.scipy.special.ndtr, lambda x: np.exp(-x * x / 2) / np.sqrt(2 * np.pi)),
}


def test_slopes(backend):
    """JAX writes these with primitives that the functions themselves do not use."""
    x = samples.uniform(200, 0.05, 0.95)
    results = apply(backend, {name: (jax.grad(fn), 1) for name, (fn, _) in SLOPES.items()}, x, x)
    check(results, {name: near(slope(x.astype(np.float64))) for name, (_, slope) in SLOPES.items()})


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no fused multiply-add")
def test_a_fused_multiply_add_is_rounded_once(backend):
    x = np.full((4, 8), 1 + 2.0**-13, np.float32)

    def rounding_errors(x):
        return tr.cumsum(lax.fma(x, x, -(x * x)), 1, tile=1, backend=backend.name)

    check(backend.run(rounding_errors, x), exactly(np.full(x.shape, 2.0**-26)))


def in_both_libraries(backend, unary, binary, x, y):
    arities = dict.fromkeys(unary, 1) | dict.fromkeys(binary, 2)
    results = apply(backend, {name: (getattr(jnp, name), arity) for name, arity in arities.items()}, x, y)
    with np.errstate(all="ignore"):
        expected = {name: getattr(np, name)(*(x, y)[:arity]) for name, arity in arities.items()}
    check(results, {name: exactly(value, value.dtype) for name, value in expected.items()})


COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "maximum", "minimum")


def test_floats_at_their_edges(backend):
    x, y = pairs(np.float32([np.nan, -np.inf, -2.5, -0.5, -0.0, 0, 0.5, 1.5, 4, np.inf]))
    unary = ("negative", "abs", "sign", "floor", "ceil", "rint", "isfinite", "isnan", "signbit")
    in_both_libraries(backend, unary, ("add", "subtract", "multiply", "copysign", *COMPARISONS), x, y)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64], ids=label)
def test_integers_at_their_edges(backend, dtype):
    limits = np.iinfo(dtype)
    x, y = pairs(np.concatenate([np.array([-7, -2, 1, 2, 7, 100]).astype(dtype), np.array([limits.max], dtype)]))
    binary = ("add", "subtract", "multiply", "floor_divide", "remainder", "bitwise_and", "bitwise_or", "bitwise_xor")
    with jax.enable_x64(dtype == np.int64):
        in_both_libraries(backend, ("negative", "abs", "sign", "invert", "square"), binary + COMPARISONS, x, y)


def test_auto_leaves_float_remainders_to_xla(backend):
    x = np.full((1024, 2048), 2.25, np.float32)
    check(backend.run(lambda x: tr.reduce("max", x, map=lambda x: x % 1), x), exactly(0.25))


def test_what_c_leaves_undefined_follows_xla(backend):
    lowest = np.iinfo(np.int32).min
    x, y = np.int32([-8, -8, lowest, 5]), np.int32([0, 40, -1, 1])
    names = ("div", "rem", "shift_left", "shift_right_arithmetic", "shift_right_logical")
    functions = {name: (getattr(lax, name), 2) for name in names}
    expected = {
        "div": [-1, 0, lowest, 5],
        "rem": [-8, -8, 0, 0],
        "shift_left": [-8, 0, 0, 10],
        "shift_right_arithmetic": [-8, -1, -1, 2],
        "shift_right_logical": [-8, 0, 0, 2],
    }
    check(apply(backend, functions, x, y), {name: exactly(value, np.int32) for name, value in expected.items()})


def test_casts_to_integers_saturate(backend):
    x = np.float32([np.nan, -1e20, -1.9, 200.7, 1e20])
    functions = {name: (lambda x, name=name: x.astype(name), 1) for name in ("int8", "int32", "uint32")}
    expected = {
        "int8": exactly([0, -128, -1, 127, 127], np.int8),
        "int32": exactly([0, -(2**31), -1, 200, 2**31 - 1], np.int32),
        "uint32": exactly([0, 0, 0, 200, 2**32 - 1], np.uint32),
    }
    check(apply(backend, functions, x, x), expected)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2], ids=label)
def test_every_float8_value_is_read_exactly(backend, dtype):
    x = np.arange(256, dtype=np.uint8).view(dtype)
    result = backend.run(lambda x: tr.max(x, axis=(), dtype=np.float32, backend=backend.name), x)
    with np.errstate(invalid="ignore"):
        check(result, exactly(x.astype(np.float32)))
