"""The CPU lowering rewrites reductions by shape and size, so its cases have to be large, and call one function each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from backends import XLA
from conformance import check_gradient, check_reduce, check_scan, check_top_k
from reference import check, near
from samples import label

import jax_tilereduce as tr

pytestmark = [pytest.mark.xla, pytest.mark.usefixtures("on_cpu")]

EVEN = [((1 << 20,), None), ((64, 1 << 14), 1), ((1 << 12, 256), 0)]
RAGGED = [((1_048_583,), None), ((101, 10_391), 1), ((4099, 257), 0), ((5, 3001, 71), 1), ((67, 5, 3137), (0, 2))]
NARROW = [((349_529, 3), 1), ((349_529, 3), 0), ((1 << 18, 4), 0), ((149_797, 7), 1)]
SHORT = [((4096, 16), 1), ((2049, 17), 1), ((1001, 100), 1), ((5, 9000), 0), ((100, 301), 0)]


@pytest.mark.parametrize("name", ["sum", "max", "var", "argmin", "logsumexp"])
@pytest.mark.parametrize(("shape", "axis"), NARROW + RAGGED[:3] + SHORT, ids=label)
def test_floats(name, shape, axis):
    check_reduce(XLA, name, samples.normal(shape), axis=axis)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.bool_], ids=label)
@pytest.mark.parametrize(("shape", "axis"), EVEN[:2] + RAGGED[:3] + NARROW[:2], ids=label)
def test_sums_of_bytes(dtype, shape, axis):
    check_reduce(XLA, "sum", samples.values(shape, dtype), axis=axis)


@pytest.mark.parametrize(("name", "dtype"), [("argmax", np.float32), ("argmin", jnp.bfloat16), ("argmax", np.int8)])
@pytest.mark.parametrize(("shape", "axis"), EVEN + RAGGED + SHORT[1:3], ids=label)
def test_the_first_of_many_ties(name, dtype, shape, axis):
    x = samples.sprinkled(samples.tied(shape, dtype), 9 if name == "argmax" else -9, 0.001)
    check_reduce(XLA, name, x, axis=axis)


@pytest.mark.parametrize("name", ["argmax", "argmin", "max", "min", "maxabs"])
@pytest.mark.parametrize(("shape", "axis"), RAGGED[:3] + NARROW[:2], ids=label)
def test_rare_nans(name, shape, axis):
    check_reduce(XLA, name, samples.sprinkled(samples.tied(shape), np.nan, 1e-4), axis=axis)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize(("shape", "axis"), SHORT, ids=label)
def test_nans_in_short_lines(name, shape, axis):
    check_reduce(XLA, name, samples.sprinkled(samples.tied(shape), np.nan, 0.02), axis=axis)


@pytest.mark.parametrize("mean", [0, 100, 500, 30_000])
@pytest.mark.parametrize("shape", [(64, 1000), (2, 100_003)], ids=label)
def test_variance_far_from_zero(mean, shape):
    x = samples.normal(shape) + np.float32(mean)
    check_reduce(XLA, "var", x, axis=1)
    deviations = x - x.mean(1, np.float64, keepdims=True)
    gradient = jax.grad(lambda x: tr.var(x, axis=1).sum())(x) * (shape[1] / 2)
    check(gradient, near(deviations, magnitude=np.abs(deviations).max()))


@pytest.mark.parametrize("special", [0.0, -0.0, -np.nan], ids=str)
def test_top_k_of_short_rows_with_zeros_or_nans(special):
    x = samples.sprinkled(samples.sprinkled(-samples.tied((300, 64)) - 1, special, 0.05), 0, 0.05, seed=3)
    check_top_k(XLA, x, 8)


@pytest.mark.parametrize(("shape", "axis"), RAGGED[:3], ids=label)
def test_argmax_in_the_ragged_end_or_nowhere(shape, axis):
    x = np.full(shape, -np.inf, np.float32)
    check_reduce(XLA, "argmax", x, axis=axis)
    x.flat[-1] = -1
    check_reduce(XLA, "argmax", x, axis=axis)


@pytest.mark.parametrize("name", ["argmax", "mean", "min"])
@pytest.mark.parametrize(("shape", "axis"), RAGGED[:3] + NARROW[:2], ids=label)
def test_masks(name, shape, axis):
    where = samples.mask(shape, 0.5)
    check_reduce(XLA, name, np.where(where, samples.normal(shape), np.nan), axis=axis, where=where)


@pytest.mark.parametrize(("shape", "axis"), EVEN + RAGGED + NARROW[:2], ids=label)
def test_ordered_operators(shape, axis):
    check_reduce(XLA, "digest", samples.values(shape, np.int32), axis=axis)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"exclusive": True}, {"tile": 1000}], ids=label)
@pytest.mark.parametrize("shape", [(1 << 12, 256), (4099, 257), (349_529, 3)], ids=label)
def test_cumsum_down_columns(shape, options):
    check_scan(XLA, "sum", samples.normal(shape), axis=0, **options)


@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32, np.float32], ids=label)
@pytest.mark.parametrize("shape", [(16, 1 << 16), (21, 50_257)], ids=label)
def test_top_k(shape, dtype, mode):
    x = samples.normal(shape) * 30
    check_top_k(XLA, (x if dtype == np.int32 else samples.sprinkled(x, np.nan, 3e-5)).astype(dtype), 8, mode=mode)


@pytest.mark.parametrize(("shape", "axis"), RAGGED[:3] + NARROW[:1], ids=label)
def test_gradient_of_prod(shape, axis):
    # Signs and a few powers of two multiply exactly, in any order.
    x = samples.sprinkled(samples.sprinkled(np.sign(samples.values(shape)), 2, 2e-5), 0.5, 2e-5, seed=3)
    check_gradient(XLA, lambda x: tr.prod(x, axis, backend="xla"), x, x.prod(axis, np.float64, keepdims=True) / x)


def temporary_bytes(fn, *arrays):
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in arrays)
    return jax.jit(fn).lower(*types).compile().memory_analysis().temp_size_in_bytes


def distances(name):
    return lambda a, b: tr.reduce(name, a[:, None], b[None], map=lambda a, b: jnp.abs(a - b), axis=1)


def lookup_gradient(table, indices):
    return jax.grad(lambda t: tr.reduce("sum", indices, map=lambda i: t[i], where=indices > 3))(table)


VECTOR, CUBE = ((65_536,), np.float32), ((129,) * 3, np.float32)
# The inputs, and the most temporary memory in MiB.
FRUGAL = {
    "max of bytes": (lambda x: tr.max(x, 1), [((32_768, 32_768), np.uint8)], 64),
    "argmin of pairs": (distances("argmin"), [VECTOR, VECTOR], 32),
    "var of pairs": (distances("var"), [VECTOR, VECTOR], 32),
    "tiles that barely overhang": (lambda x: tr.var(x, tile=128), [CUBE], 3 * 8.2),
    "their gradient": (jax.grad(lambda x: tr.var(x, tile=128).sum()), [CUBE], 3 * 8.2),
    "a tile far larger than its axes": (lambda x: tr.argmax(x, tile=1024), [CUBE], 2 * 8.2),
    "gradient of a masked lookup": (lookup_gradient, [((4096,), np.float32), ((65_536,), np.int32)], 4),
}


@pytest.mark.parametrize(("fn", "arrays", "mebibytes"), FRUGAL.values(), ids=FRUGAL)
def test_memory_stays_in_proportion(fn, arrays, mebibytes):
    assert temporary_bytes(fn, *arrays) <= mebibytes * 2**20


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this XLA widens bfloat16 before it reduces any")
def test_layers_store_no_widened_copy():
    def layer_norm_step(x, scale, dy):
        y, pull_back = jax.vjp(tr.layer_norm, x, scale)
        return y, pull_back(dy)

    x, most = ((4096, 4096), jnp.bfloat16), 8 * 2**20
    assert temporary_bytes(tr.softmax, x) <= most
    assert temporary_bytes(lambda x: tr.quantize(x, np.int8, tile=(1, 32)), x) <= most
    assert temporary_bytes(layer_norm_step, x, ((4096,), np.float32), x) <= most


@pytest.mark.parametrize("name", ["argmin", "var", "logsumexp"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_computed_elements_in_chunks(name, axis):
    a, b = samples.normal((1201, 1)), samples.normal((1, 1003), seed=1)
    result = jax.jit(lambda a, b: getattr(tr, name)(jnp.abs(a - b), axis))(a, b)
    check(result, reference.reduce(name, np.abs(a - b), axis))


@pytest.mark.parametrize("name", ["argmax", "var"])
def test_tiles_whose_last_is_reduced_apart(name):
    check_reduce(XLA, name, samples.normal((35, 70, 33)), tile=(32, 64, 16), where=samples.mask((35, 1, 33)))


@pytest.mark.parametrize("batch", [1, 4096])
def test_top_k_of_subnormals_does_not_depend_on_the_batch(batch):
    x = np.tile(np.float32([1e-40, 3e-40, 0, 2e-40]), (batch, 1))
    assert tr.top_k(x, 2)[1][0].tolist() == [0, 1]
