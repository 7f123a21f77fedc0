"""`tr.normalize`: any operator, grouping and mask, under every transformation."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from conformance import check_derivatives
from operators import COMPOUND, DIGEST
from reference import check, exactly, near
from samples import label

import jax_tilereduce as tr


def beside_each_element(name, x, axis=None, tile=None, where=None):
    """The reference's result for each element's group."""
    expected = reference.reduce(name, x, axis, tile=tile, where=where, keepdims=True)
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis)

    def spread(y):
        y = np.broadcast_to(y, expected.value.shape)
        for a, length in zip(axes, np.broadcast_to(tile, len(axes)), strict=True):
            y = y if length is None else np.take(y, np.arange(x.shape[a]) // length, a)
        return np.broadcast_to(y, x.shape)

    return reference.Expected(spread(expected.value), expected.dtype, spread(expected.magnitude))


def check_normalize(backend, name, x, where=None, **options):
    def call(x, where):
        op = DIGEST if name == "digest" else name
        return tr.normalize(op, x, apply=lambda r, v: (r, v), where=where, backend=backend.name, **options)

    check(backend.run(call, x, where), (beside_each_element(name, x, where=where, **options), exactly(x, x.dtype)))


@pytest.mark.parametrize("name", ["sum", "var", "argmax"])
def test_rows(backend, name):
    check_normalize(backend, name, samples.values((5, 70)), samples.mask((5, 70)), axis=1)


GROUPINGS = [
    ((300, 3), {"axis": 1}),
    ((7, 1001), {"axis": 1}),
    ((3, 20000), {"axis": -1}),
    ((2, 70001), {"axis": 1}),
    ((130, 70), {"axis": 0}),
    ((5, 33, 24), {"axis": 1}),
    ((6, 10, 12), {"axis": (0, 2)}),
    ((37, 41), {}),
    ((150, 200), {"tile": (128, 128)}),
    ((9, 100), {"axis": 1, "tile": 32}),
    ((11, 13, 7), {"tile": (4, 5, 3)}),
]


@backends.compiled
@pytest.mark.parametrize(
    ("name", "dtype"), [("std", np.float32), ("maxabs", jnp.bfloat16), ("digest", np.int32)], ids=label
)
@pytest.mark.parametrize(("shape", "options"), GROUPINGS, ids=label)
def test_groupings(backend, name, dtype, shape, options):
    where = samples.mask(shape, 0.9) if name == "maxabs" else None
    check_normalize(backend, name, samples.values(shape, dtype), where, **options)


@backends.compiled
@pytest.mark.parametrize("name", ["prod", "mean", "norm", "logsumexp", "min", "any", "count"])
def test_operators(backend, name):
    check_normalize(backend, name, samples.values((9, 50), np.float16), samples.mask((9, 50)), axis=1)


@backends.compiled
@pytest.mark.parametrize(("columns", "dtype"), [(5, jnp.bfloat16), (6, np.int8), (7, np.float16)], ids=label)
def test_a_few_narrow_columns(backend, columns, dtype):
    check_normalize(backend, "max", samples.values((33, columns), dtype), axis=0)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)], ids=label)
def test_no_elements(backend, shape):
    check_normalize(backend, "sum", np.zeros(shape, np.float32), axis=1)


def test_several_operators_a_map_and_a_closed_over_value(backend):
    a, b = samples.values((6, 40)), samples.values((40,), seed=1)

    def call(a, b, gain):
        def apply(ends, a, b):
            return {"y": gain * (a * b - ends["low"]) / (ends["high"] - ends["low"])}

        ops = {"low": "min", "high": "max"}
        return tr.normalize(ops, a, b[None], map=jnp.multiply, apply=apply, axis=1, backend=backend.name)

    product = a.astype(np.float64) * b
    expected = 3 * (product - product.min(1, keepdims=True)) / np.ptp(product, 1, keepdims=True)
    check(backend.run(call, a, b, np.float32(3)), {"y": near(expected, magnitude=3.0)})


@backends.compiled
def test_only_an_iota_is_reduced_and_in_two_passes(backend):
    x = samples.values((8, 70_000))

    def call(x):
        places, options = jax.lax.broadcasted_iota(np.int32, x.shape, 1), {"axis": 1, "backend": backend.name}
        return tr.normalize("max", x, places, map=lambda _, i: i, apply=lambda last, v, i: (last - i, v), **options)

    check(backend.run(call, x), (exactly(np.tile(np.arange(70_000)[::-1], (8, 1)), np.int32), exactly(x)))


@backends.compiled
def test_vmap_over_the_arrays_and_over_what_apply_closes_over(backend):
    x, gains = samples.values((5, 3, 40)), np.float32([1, 2, 4])

    def centred(x, gain):
        return tr.normalize("mean", x, apply=lambda mean, v: gain * (v - mean), axis=1, backend=backend.name)

    expected = np.moveaxis(x - x.mean(2, np.float64, keepdims=True), 1, 0) * gains[:, None, None]
    check(backend.run(jax.vmap(centred, (1, 0)), x, gains), near(expected, magnitude=4.0))
    alone = jax.vmap(centred, (None, 0))
    check(backend.run(alone, x[:, 0], gains), near(expected[0] * gains[:, None, None], magnitude=4.0))


MASK = samples.mask((3, 12), 0.8)
IN_NUMPY = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "std": np.std,
    "max": lambda x, **options: np.max(x, initial=-np.inf, **options),
    "norm": lambda x, **options: np.sqrt(np.sum(x * x, **options)),
    "logsumexp": lambda x, **options: np.log(np.sum(np.exp(x), **options)),
    "custom": lambda x, **options: np.prod(1 + x, **options) - 1,
}


@backends.compiled
@pytest.mark.parametrize("name", IN_NUMPY)
def test_derivatives(backend, name):
    def fn(x, w):
        op, options = COMPOUND if name == "custom" else name, {"axis": 1, "where": MASK, "backend": backend.name}
        return tr.normalize(op, x, w, map=lambda x, w: x / 2, apply=lambda r, x, w: jnp.sin(r * x) * w, **options)

    def in_numpy(x, w):
        return np.sin(IN_NUMPY[name](x / 2, axis=1, where=MASK, keepdims=True) * x) * w

    check_derivatives(backend, fn, in_numpy, samples.values((3, 12)), samples.values((1, 12), seed=1))


@backends.compiled
def test_derivatives_over_ragged_tiles_and_in_a_closed_over_value(backend):
    def in_numpy(x, gain):
        return gain * x * beside_each_element("mean", x, tile=(2, 4)).value

    def fn(x, gain):
        return tr.normalize("mean", x, apply=lambda r, x: gain * x * r, tile=(2, 4), backend=backend.name)

    x = samples.values((5, 9))
    check_derivatives(backend, fn, in_numpy, x, np.array(1.5, np.float32))
    check_derivatives(backend, lambda x: fn(x, 2.0), lambda x: in_numpy(x, 2.0), x)


@backends.compiled
@pytest.mark.parametrize(
    ("shape", "weight_shape"),
    [((300_004, 3), (1, 3)), ((50_002, 6, 3), (1, 6, 3)), ((50_002, 6, 3), (1, 1, 1)), ((128, 1), (1, 1))],
    ids=label,
)
def test_a_weights_gradient_is_summed_over_rows_that_share_a_thread(backend, shape, weight_shape):
    """Small integers keep every sum exact."""
    x, w = samples.tied(shape, levels=2), np.ones(weight_shape, np.float32)

    def total(w, x):
        options = {"map": lambda v, w: v, "apply": lambda r, v, w: r * v * w, "axis": -1, "backend": backend.name}
        return tr.normalize("sum", x, w, **options).sum()

    axes = tuple(axis for axis, n in enumerate(weight_shape) if n == 1)
    expected = (x.sum(-1, np.float64, keepdims=True) * x).sum(axes, keepdims=True)
    check(backend.run(jax.grad(total), w, x), exactly(expected))


@backends.compiled
def test_second_derivatives(backend):
    weights = samples.values((2, 6), seed=3)

    def gradient(x):
        return jax.grad(lambda x: (tr.softmax(x, backend=backend.name) * weights).sum())(x)

    def in_numpy(x):
        p = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        return p * (weights - (p * weights).sum(1, keepdims=True))

    check_derivatives(backend, gradient, in_numpy, samples.values((2, 6)))


@pytest.mark.xla
@pytest.mark.parametrize(
    ("apply", "error", "words"),
    [(None, TypeError, "`apply` must be a function"), (lambda r, x: jnp.stack([r, x]), ValueError, "apply")],
)
def test_errors(apply, error, words):
    with pytest.raises(error, match=words):
        tr.normalize("sum", np.ones(4), apply=apply)
