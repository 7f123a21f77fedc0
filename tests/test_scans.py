"""`tr.scan` and the cumulative functions."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from conformance import check_scan
from operators import RECURRENCE
from reference import check, exactly, near
from samples import label

import jax_tilereduce as tr

CUMULATIVE = ("sum", "prod", "max", "min")
BOTH = {"reverse": True, "exclusive": True}
DIRECTIONS = [{}, {"reverse": True}, {"exclusive": True}, BOTH]


@pytest.mark.parametrize("name", CUMULATIVE)
def test_each_function(backend, name):
    check_scan(backend, name, samples.values((5, 203)), axis=1)


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((1,), 0, {"exclusive": True}),
        ((4099,), 0, {}),
        ((2, 2500), 1, BOTH),
        ((130, 3), -1, {"reverse": True}),
        ((9, 128), 1, {"exclusive": True}),
        ((301, 3), 0, {"reverse": True}),
        ((33, 132), 0, {"exclusive": True}),
        ((3, 41, 7), 1, BOTH),
        ((3, 100), 1, {"tile": 32}),
        ((3, 1000), 1, {"tile": 300, **BOTH}),
        ((50, 6), 0, {"tile": 7, "reverse": True}),
    ],
    ids=label,
)
def test_layouts_in_order(backend, shape, axis, options):
    check_scan(backend, "digest", samples.values(shape, np.int32), axis=axis, **options)


@backends.native
@pytest.mark.parametrize("direction", DIRECTIONS, ids=label)
@pytest.mark.parametrize("tile", [None, 4])
@pytest.mark.parametrize("name", CUMULATIVE)
def test_each_function_with_every_option(backend, name, tile, direction):
    x, where, initial = samples.values((10, 3)), samples.mask((10, 3)), samples.values(3, seed=2)
    check_scan(backend, name, x, axis=0, tile=tile, where=where, initial=initial, **direction)


@backends.native
@pytest.mark.parametrize("tile", [1, 10, 64])
def test_tiles_of_one_element_or_of_all(backend, tile):
    check_scan(backend, "sum", samples.values((3, 10)), axis=1, tile=tile, **BOTH)


def test_defaults_of_axis():
    x = np.int32([[1, 2], [3, 4]])
    check(tr.cumsum(x), exactly([1, 3, 6, 10], np.int32))
    check(tr.cumsum(x, where=np.array([True, False])), exactly([1, 1, 4, 4], np.int32))
    check(tr.scan("sum", x), exactly([[1, 2], [4, 6]], np.int32))


@pytest.mark.parametrize("dtype", [np.int8, np.bool_, jnp.bfloat16, np.float64], ids=label)
def test_dtypes(backend, dtype):
    with jax.enable_x64(dtype == np.float64):
        check_scan(backend, ("sum", "max"), samples.values((3, 301), dtype), axis=1)


@backends.compiled
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64, np.float16, jnp.float8_e5m2], ids=label)
def test_exclusive_scans_start_from_the_identity_of_the_dtype(backend, dtype):
    with jax.enable_x64(dtype == np.int64):
        check_scan(backend, CUMULATIVE, samples.values((20, 8), dtype), axis=0, exclusive=True)


@backends.native
@pytest.mark.parametrize("name", ["sum", "prod"])
@pytest.mark.parametrize(
    ("given", "asked"), [(np.int8, None), (np.uint8, np.uint8), (np.float16, np.float32)], ids=label
)
def test_promotion_and_the_dtype_argument(backend, name, given, asked):
    check_scan(backend, name, samples.values((2, 30), given), axis=1, dtype=asked)


def test_operators_with_a_finalize(backend):
    check_scan(backend, ("mean", "var", "logsumexp", "argmax"), samples.normal((2, 150)), axis=1)


@backends.compiled
def test_bitwise_and_logical_operators(backend):
    x = samples.sprinkled(samples.values((9, 12), np.int16), 0, 0.2)
    check_scan(backend, ("any", "all", "reduce_and", "reduce_or", "reduce_xor", "maxabs"), x, axis=1)


def test_a_masked_position_holds_the_running_result(backend):
    def running(x):
        return tr.scan(("sum", "max"), x, where=jnp.isfinite(x), backend=backend.name)

    result = backend.run(running, np.float32([np.nan, 2, np.inf, -1, np.nan, 4]))
    check(result, (exactly([0, 2, 2, 1, 1, 5]), exactly([-np.inf, 2, 2, 2, 2, 4])))


def test_a_broadcast_mask_with_initial_in_every_tile(backend):
    x, where, initial = samples.values((45, 6)), samples.mask((45, 1)), samples.values(6, seed=2)
    check_scan(backend, "sum", x, axis=0, tile=16, where=where, initial=initial, exclusive=True)


@backends.compiled
def test_nan_reaches_every_later_extreme(backend):
    x = samples.values((3, 5000))
    x[0, 0] = x[1, 4321] = np.nan
    check_scan(backend, ("max", "min"), x, axis=1)


@backends.compiled
def test_an_exclusive_sum_is_not_the_inclusive_one_less_the_element(backend):
    result = backend.run(lambda x: tr.cumsum(x, exclusive=True, backend=backend.name), np.float32([1, 2, 1e30, np.inf]))
    check(result, near([0, 1, 3, 1e30]))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_linear_recurrence_from_a_state(backend, reverse):
    def states(a, b):
        return tr.scan(RECURRENCE, a, b, axis=1, reverse=reverse, initial=(0.0, 3.0), backend=backend.name)

    a, b, step = samples.uniform((3, 300), 0.5, 1), samples.uniform((3, 300), 0, 1, seed=1), -1 if reverse else 1
    check(backend.run(states, a, b), near(reference.recurrence(a[:, ::step], b[:, ::step], 3.0)[:, ::step]))


def test_map_over_broadcast_arrays_with_a_closure(backend):
    def running(x, weight, shift):
        return tr.scan("sum", x, weight, map=lambda x, weight: x * weight + shift, axis=1, backend=backend.name)

    x, weight, shift = samples.tied((4, 70), np.int32), samples.tied(70, np.int32, seed=1), np.int32(-5)
    check(backend.run(running, x, weight, shift), reference.scan("sum", x * weight + shift, 1))


@backends.compiled
@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        *[((2, 1_000_003), 1, direction) for direction in DIRECTIONS],
        ((1 << 21,), 0, {"tile": 700_001}),
        ((400_009, 5), 0, {"exclusive": True}),
        ((8191, 260), 0, {"reverse": True}),
        ((2003, 1001), 1, {}),
    ],
    ids=label,
)
def test_large_ragged_shapes_in_order(backend, shape, axis, options):
    check_scan(backend, "digest", samples.values(shape, np.int32), axis=axis, **options)


@backends.compiled
@pytest.mark.parametrize("direction", [{}, BOTH], ids=label)
def test_a_long_masked_cumsum_from_initial(backend, direction):
    x, where = samples.normal(2_000_003), samples.mask(2_000_003)
    check_scan(backend, "sum", x, axis=0, where=where, initial=np.float32(100), **direction)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=label)
@pytest.mark.parametrize("name", ["cumsum", "cummax"])
def test_empty_arrays(name, shape):
    check(getattr(tr, name)(np.zeros(shape, np.float32), axis=1), exactly(np.zeros(shape)))
