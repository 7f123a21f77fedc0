"""`tr.top_k`: exact and stable."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples
from conformance import check_top_k
from reference import check, exactly
from samples import label

import jax_tilereduce as tr

both_modes = pytest.mark.parametrize("mode", ["largest", "smallest"])


@pytest.mark.parametrize(
    ("shape", "k", "axis", "mode"),
    [
        ((1,), 1, 0, "largest"),
        ((9, 64), 8, -1, "largest"),
        ((3, 13), 13, 1, "smallest"),
        ((2, 3001), 5, 1, "largest"),
        ((700,), 40, 0, "smallest"),
        ((50, 6), 3, 0, "smallest"),
        ((2, 37, 3), 1, 1, "largest"),
    ],
    ids=label,
)
def test_layouts(backend, shape, k, axis, mode):
    check_top_k(backend, samples.normal(shape), k, axis=axis, mode=mode)


@both_modes
def test_ties_keep_their_order(backend, mode):
    check_top_k(backend, samples.tied((2, 600), levels=100), 12, mode=mode)


@pytest.mark.parametrize(
    ("mode", "indices"), [("largest", [2, 5, 4, 7, 0, 1, 6, 3]), ("smallest", [2, 5, 3, 0, 1, 6, 7, 4])], ids=label
)
def test_every_nan_comes_first_and_zeros_tie(backend, mode, indices):
    x = np.float32([-0.0, 0, -np.nan, -np.inf, np.inf, np.nan, -0.0, 1])
    values, found = backend.run(lambda x: tuple(tr.top_k(x, 8, mode=mode, backend=backend.name)), x)
    check((values, found), (exactly(x[indices]), exactly(indices, np.int32)))
    np.testing.assert_array_equal(np.signbit(values)[2:], np.signbit(x[indices])[2:])


@pytest.mark.parametrize(("dtype", "mode"), [(jnp.bfloat16, "largest"), (np.int8, "smallest")], ids=label)
def test_narrow_dtypes(backend, dtype, mode):
    check_top_k(backend, samples.values((3, 201), dtype), 6, mode=mode)


@backends.compiled
@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        (np.bool_, "largest"),
        (np.uint8, "largest"),
        (np.int16, "largest"),
        (np.int32, "smallest"),
        (np.uint32, "smallest"),
        (np.int64, "smallest"),
        (np.uint64, "largest"),
        (np.float16, "smallest"),
        (jnp.float8_e4m3fn, "largest"),
        (np.float64, "largest"),
    ],
    ids=label,
)
def test_other_dtypes(backend, dtype, mode):
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        check_top_k(backend, samples.values((3, 201), dtype), 6, mode=mode)


@both_modes
def test_a_mask_may_leave_too_little(backend, mode):
    where = samples.mask((4, 150), np.array([[0.7], [0.02], [0], [1]]))
    check_top_k(backend, np.where(where, samples.normal((4, 150)), np.nan), 7, mode=mode, where=where)


@backends.compiled
@pytest.mark.parametrize(
    ("identity", "mode"),
    [(np.float32(-np.inf), "largest"), (np.int32(-(2**31)), "largest"), (np.uint8(255), "smallest")],
    ids=label,
)
def test_elements_equal_to_the_identity_are_found(backend, identity, mode):
    check_top_k(backend, np.full((2, 300), identity), 5, mode=mode, where=np.arange(300) % 100 == 99)


@backends.compiled
@pytest.mark.parametrize(
    ("shape", "k", "dtype", "mode"),
    [
        ((1, 50_257), 1, np.float32, "largest"),
        ((1, 50_257), 256, np.float32, "smallest"),
        ((33, 50_257), 50, jnp.bfloat16, "largest"),
        ((1, 131_072), 64, jnp.bfloat16, "largest"),
        ((8, 131_072), 256, np.float32, "largest"),
        ((4099, 64), 8, np.float32, "largest"),
        ((2048, 160), 8, jnp.bfloat16, "largest"),
        ((2049, 256), 8, np.float32, "smallest"),
    ],
    ids=label,
)
def test_sampling_and_routing_at_size(backend, shape, k, dtype, mode):
    check_top_k(backend, samples.normal(shape, dtype), k, mode=mode)


@backends.compiled
def test_winners_that_crowd_into_one_tile_or_one_lane(backend):
    position = np.arange(50_257)
    rows = [position, -position, 0 * position, (position % 1024 == 5) * position, -abs(position - 30_000)]
    check_top_k(backend, np.float32(rows), 64)


@backends.compiled
def test_a_vocabulary_with_nan_and_a_sparse_mask(backend):
    x = samples.sprinkled(samples.normal((3, 50_257)), np.nan, 2e-4)
    check_top_k(backend, x, 40, where=samples.mask(x.shape, np.array([[1], [0.3], [3e-4]])))


@pytest.mark.parametrize(("shape", "k"), [((3, 5), 0), ((0, 5), 2)], ids=label)
def test_empty_results(shape, k):
    nothing = np.zeros((shape[0], k))
    check(tuple(tr.top_k(np.zeros(shape, np.float32), k)), (exactly(nothing), exactly(nothing, np.int32)))
