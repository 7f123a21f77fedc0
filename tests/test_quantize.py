"""Quantisation by tiles, against NumPy's rounding."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from reference import check, exactly, near
from samples import label

import jax_tilereduce as tr

E4M3, E5M2, POWERS = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu
LARGEST = {E4M3: 448, E5M2: 57344, np.int8: 127}


def round_trip(backend, x, dtype, tile, **options):
    def call(x):
        values, scales = tr.quantize(x, dtype, tile=tile, backend=backend.name, **options)
        return values, scales, tr.dequantize(values, scales, tile=tile, backend=backend.name)

    return map(np.asarray, backend.run(call, x))


def check_quantize(backend, x, dtype, tile, scale_dtype=np.float32):
    values, scales, restored = round_trip(backend, x, dtype, tile, scale_dtype=scale_dtype)
    exact = reference.reduce("maxabs", x, tile=tile).value / LARGEST[dtype]
    check(scales, exactly(2 ** np.ceil(np.log2(exact)), POWERS) if scale_dtype == POWERS else near(exact, scale_dtype))

    spread = scales.astype(np.float64)[
        np.ix_(*(np.arange(n) // length for n, length in zip(x.shape, tile, strict=True)))
    ]
    quotient = np.clip(x.astype(np.float64) / spread, -LARGEST[dtype], LARGEST[dtype])
    # A GPU divides to within two units in the last place, so a value at a tie may go either way.
    ends = [quotient * (1 + error) for error in (-(2.0**-22), 2.0**-22)]
    ends = [(np.rint(end) if dtype == np.int8 else end).astype(dtype) for end in ends]
    assert values.dtype == dtype
    assert np.all((values == ends[0]) | (values == ends[1]))
    check(restored, exactly(values.astype(np.float64) * spread))


@pytest.mark.xla
@pytest.mark.parametrize("dtype", [E4M3, np.int8], ids=label)
@pytest.mark.parametrize("scale_dtype", [np.float32, POWERS], ids=label)
@pytest.mark.parametrize("source", [np.float32, jnp.bfloat16, np.float16], ids=label)
def test_the_largest_floats_come_back_as_they_were(dtype, scale_dtype, source):
    x = np.array([jnp.finfo(source).min, jnp.finfo(source).max], source)
    restored = tr.dequantize(*tr.quantize(x, dtype, tile=2, scale_dtype=scale_dtype), tile=2, dtype=source)
    check(restored, near(x, source))


@pytest.mark.xla
def test_what_is_far_too_large_for_its_dtype_comes_back_infinite():
    quantized = tr.quantize(np.float32([1e5, 0]), np.int8, tile=2)
    check(tr.dequantize(*quantized, tile=2, dtype=np.float16), exactly([np.inf, 0], np.float16))


@pytest.mark.parametrize("dtype", LARGEST, ids=label)
def test_formats(backend, dtype):
    check_quantize(backend, samples.normal((6, 70)) ** 3, dtype, (4, 32))


@backends.compiled
@pytest.mark.parametrize("tile", [(1, 32), (128, 1), (128, 128), (1, 1000), (300, 300)], ids=label)
def test_tiles(backend, tile):
    check_quantize(backend, samples.normal((260, 384), jnp.bfloat16), E4M3, tile)


@backends.compiled
@pytest.mark.parametrize("dtype", [E4M3, np.int8], ids=label)
@pytest.mark.parametrize("scale_dtype", [POWERS, jnp.bfloat16, E4M3], ids=label)
def test_narrow_scales_make_values_saturate(backend, dtype, scale_dtype):
    check_quantize(backend, 100 * samples.normal((64, 64)), dtype, (1, 32), scale_dtype)


@backends.compiled
@pytest.mark.parametrize("dtype", [E4M3, np.int8], ids=label)
@pytest.mark.parametrize("scale_dtype", [np.float32, POWERS], ids=label)
def test_edges(backend, dtype, scale_dtype):
    x = np.float32([[0, 0], [np.nan, 1], [-np.inf, 1], [3e38, 0], [2e-38, 0]])
    _, scales, restored = round_trip(backend, x, dtype, (1, 2), scale_dtype=scale_dtype)
    assert float(scales[0, 0]) == 1
    assert restored[0].tolist() == [0, 0]
    assert not np.isfinite(restored[1:3, 0]).any()
    assert restored[3, 0] == pytest.approx(3e38, rel=1 / 16)
    assert np.isfinite(restored[4]).all()


@pytest.mark.xla
def test_the_derivative_is_zero():
    gradient = jax.grad(lambda x: tr.dequantize(*tr.quantize(x, E4M3, tile=4), tile=4).sum())(samples.normal((8,)))
    check(gradient, exactly(np.zeros(8)))


@pytest.mark.xla
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: tr.quantize(x, np.float16, tile=4), TypeError, "int8 or a signed float8"),
        (lambda x: tr.quantize(x, E4M3, tile=4, scale_dtype=np.int8), TypeError, "`scale_dtype`"),
        (lambda x: tr.dequantize(x, x, tile=4), ValueError, r"`scales` must have shape \(2,\)"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call(np.ones(8, np.float32))
