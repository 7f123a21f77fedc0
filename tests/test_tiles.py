"""`tile=`: one result for each tile."""

import backends
import jax.numpy as jnp
import numpy as np
import pytest
import samples
from conformance import ARITHMETIC, BITWISE, EXTREMES, LOGICAL, REPRESENTATIVE, check_reduce
from reference import check, exactly
from samples import label

import jax_tilereduce as tr


@pytest.mark.parametrize(
    ("shape", "axis", "tile"),
    [
        ((32, 64), None, (16, 16)),
        ((37, 53), None, (16, 16)),
        ((1000,), None, 32),
        ((5, 100), None, (1, 32)),
        ((70, 9), 0, 8),
        ((2, 9, 11, 3), (1, 2), 2),
        ((130, 140), None, (128, 128)),
        ((7, 4, 11), (2, 0), (5, 3)),
    ],
    ids=label,
)
def test_tile_shapes(backend, shape, axis, tile):
    check_reduce(backend, REPRESENTATIVE, samples.values(shape), axis=axis, tile=tile)


@backends.compiled
@pytest.mark.parametrize(
    ("shape", "axis", "tile"),
    [
        ((6, 7), None, 1),
        ((6, 7), None, (6, 7)),
        ((6, 7), None, (8, 10)),
        ((9, 10, 11), None, (2, 3, 4)),
        ((3, 5, 4, 7, 2), (1, 3, -1), (2, 3, 2)),
        ((3, 2000), -1, 999),
        ((33, 33), None, 32),
    ],
    ids=label,
)
def test_unusual_tile_shapes(backend, shape, axis, tile):
    check_reduce(backend, REPRESENTATIVE, samples.values(shape), axis=axis, tile=tile)


@backends.native
@pytest.mark.parametrize("name", ARITHMETIC + EXTREMES + LOGICAL + BITWISE)
@pytest.mark.parametrize("shape", [(8, 9), (10, 11)], ids=["even", "ragged"])
def test_each_function(backend, name, shape):
    x = samples.values(shape, np.int16 if name in BITWISE else np.float32)
    if name in LOGICAL:
        x = samples.mask(shape, 0.1 if name == "any" else 0.9)
    check_reduce(backend, name, x, tile=(4, 3))


def test_edge_tiles_hold_only_real_elements(backend):
    x = -np.arange(15, 0, -1, dtype=np.float32).reshape(3, 5)
    result = backend.run(lambda x: tr.reduce(("mean", "max", "argmax"), x, tile=(2, 4), backend=backend.name), x)
    means, maxima, indices = [[-11, -8.5], [-3.5, -1]], [[-7, -6], [-2, -1]], [[7, 4], [3, 0]]
    check(result, (exactly(means), exactly(maxima), exactly(indices, np.int32)))


def test_no_index_names_padding_when_the_elements_equal_the_identity(backend):
    where = np.arange(35).reshape(5, 7) % 3 > 0
    check_reduce(backend, "argmax", np.full((5, 7), -np.inf, np.float32), tile=4, where=where)


def test_order_within_a_tile_is_row_major(backend):
    check_reduce(backend, "digest", samples.values((21, 37), np.int32), axis=(1, 0), tile=(16, 8))


@backends.compiled
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "axis", "tile"),
    [
        ("sum", (1501, 1403), np.float32, None, (16, 16)),
        ("min", (2_000_003,), np.float32, None, 32),
        ("max", (4, 113, 111, 32), np.float16, (1, 2), 2),
        ("mean", (4, 223, 225, 3), np.float32, (1, 2), 3),
        ("maxabs", (512, 4096), jnp.bfloat16, None, (1, 32)),
        ("maxabs", (1100, 2000), jnp.bfloat16, None, (128, 128)),
        ("argmax", (1500, 1400), np.float32, None, (1024, 1000)),
    ],
    ids=label,
)
def test_pooling_and_block_scales_at_size(backend, name, shape, dtype, axis, tile):
    check_reduce(backend, name, samples.normal(shape, dtype), axis=axis, tile=tile)
