"""The softmaxes, the norms and cross-entropy: against NumPy, at their edges, and against Flax and Optax."""

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples
from conformance import check_derivatives, check_gradient
from reference import check, cross_entropy, exactly, layer_norm, log_softmax, near, rms_norm, softmax
from samples import label

import jax_tilereduce as tr

INF, NAN = np.inf, np.nan
LAYERS = {"softmax": softmax, "log_softmax": log_softmax, "layer_norm": layer_norm, "rms_norm": rms_norm}


def run(backend, name, x, *arrays, **options):
    return backend.run(lambda x, *arrays: getattr(tr, name)(x, *arrays, backend=backend.name, **options), x, *arrays)


def check_layer(backend, name, x, **options):
    expected = LAYERS[name](x, **options)
    magnitude = expected * (1 - np.log(expected + 1e-300)) if name == "softmax" else 1 + np.abs(expected)
    check(run(backend, name, x, **options), near(expected, x.dtype, magnitude))


@pytest.mark.parametrize("name", LAYERS)
def test_rows(backend, name):
    check_layer(backend, name, samples.normal((5, 70)))


@backends.compiled
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((9, 5000), -1, jnp.bfloat16),
        ((2, 50257), 1, np.float32),
        ((3, 100, 36), 1, np.float16),
        ((6, 5, 20), (0, 1), np.float32),
    ],
    ids=label,
)
def test_shapes(backend, name, shape, axis, dtype):
    check_layer(backend, name, samples.normal(shape, dtype), axis=axis)


@pytest.mark.xla
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("axis", [0, 1])
def test_large_input(name, axis):
    x = samples.normal((2100, 1030))
    x[5] += 100 * (name != "softmax")
    x[:, 7] *= 1e-3
    check_layer(backends.XLA, name, x, axis=axis)


@pytest.mark.xla
def test_many_short_narrow_rows_one_of_which_needs_care():
    x = samples.normal((12288, 16), jnp.bfloat16)
    x[7] *= 1e30
    check_layer(backends.XLA, "layer_norm", x)


@pytest.mark.xla
@pytest.mark.parametrize("rows", [40, 1200])
def test_layer_norm_at_any_distance_from_zero(rows):
    means = np.geomspace(0.1, 30_000, rows, dtype=np.float32)[:, None]
    check_layer(backends.XLA, "layer_norm", means + samples.normal((rows, 500)))


@pytest.mark.xla
@pytest.mark.parametrize("name", LAYERS)
def test_integers_count_as_floats(name):
    x = np.arange(12, dtype=np.int32).reshape(3, 4) ** 2 % 7
    check(getattr(tr, name)(x), near(LAYERS[name](x), magnitude=4.0))


@pytest.mark.xla
def test_python_and_numpy_numbers_without_jit():
    x, labels = samples.normal((2, 3), np.float64), np.array([0, 2])
    with jax.disable_jit():
        results = tr.layer_norm(x, 2.0), tr.softmax(x), tr.cross_entropy(x, labels, label_smoothing=0.1)
    expected = layer_norm(x, 2.0), softmax(x), cross_entropy(x, labels, 0.1)
    check(results, tuple(near(y, magnitude=2.0) for y in expected))


EDGES = np.float32([[-INF, -INF, -INF, -INF], [INF, 3, INF, -INF], [0, -INF, 0, -INF], [5e7] * 4, [1, NAN, 2, 3]])
SHARES = np.array([[0, 0, 0, 0], [0.5, 0, 0.5, 0], [0.5, 0, 0.5, 0], [0.25] * 4, [NAN] * 4])


def test_softmax_at_its_edges(backend):
    check(run(backend, "softmax", EDGES), exactly(SHARES))
    with np.errstate(divide="ignore"):
        check(run(backend, "log_softmax", EDGES), near(np.log(SHARES)))


@backends.compiled
def test_log_softmax_keeps_a_result_near_zero(backend):
    check(run(backend, "log_softmax", np.float32([0, -20])), near([-np.log1p(np.exp(-20)), -20]))


@backends.compiled
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_hidden_elements(backend, name):
    x, where = np.float32([[1, NAN, 1, INF], [NAN, 1, 2, 3]]), np.array([[1, 0, 1, 0], [0, 0, 0, 0]], bool)

    def fn(x):
        return getattr(tr, name)(x, where=where, backend=backend.name)

    share, hidden = (0.5, 0) if name == "softmax" else (np.log(0.5), -INF)
    check(backend.run(fn, x), near(np.where(where, share, hidden)))
    slope = 0.25 if name == "softmax" else 0.5
    check_gradient(backend, lambda x: jnp.where(where, fn(x), 0)[:, 0], x, [[slope, 0, -slope, 0], [0, 0, 0, 0]])


@backends.compiled
def test_a_row_of_minus_infinity_has_no_gradient(backend):
    check_gradient(backend, lambda x: tr.softmax(x, backend=backend.name)[0], EDGES[0], np.zeros(4))


@backends.compiled
def test_norms_at_their_edges(backend):
    check_layer(backend, "layer_norm", 30000 + samples.normal((2, 1000)))
    check_layer(backend, "layer_norm", np.float16([5, 5, 5, 5]), epsilon=1e-12)
    check_layer(backend, "rms_norm", np.float16([9000, -9000, 300, 0]))
    for name in ("layer_norm", "rms_norm"):
        check_layer(backend, name, np.float32([[3e38, -3e38, 1e38, 0], [1e20, 2e20, 0, 0], [1e-30, 0, 0, 0]]))


@backends.compiled
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_derivatives_of_the_softmaxes(backend, name):
    check_derivatives(
        backend, lambda x: getattr(tr, name)(x, backend=backend.name), LAYERS[name], samples.values((3, 9))
    )


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_derivatives_of_the_norms(backend, name):
    arrays = [samples.values(shape, seed=i) for i, shape in enumerate([(5, 9), (9,), (9,)])][
        : 2 + (name == "layer_norm")
    ]
    check_derivatives(backend, lambda *xs: getattr(tr, name)(*xs, backend=backend.name), LAYERS[name], *arrays)


@backends.compiled
@pytest.mark.parametrize(
    ("shape", "axis", "scale_shape"),
    [
        ((4301, 100), -1, (100,)),
        ((3, 401, 1100), -1, (1100,)),
        ((40, 7, 24), (0, 1), (24,)),
        ((600, 4, 40), -1, (4, 40)),
        ((6, 30, 8), 1, (6, 1, 8)),
        ((3, 30000), -1, (30000,)),
        ((1, 6, 48), -1, (48,)),
        ((1, 16, 12), (0, 2), (12,)),
    ],
    ids=label,
)
def test_the_gradients_of_scale_and_bias_are_sums_over_many_groups(backend, shape, axis, scale_shape):
    x, dy, scale = samples.normal(shape), samples.normal(shape, seed=1), samples.values(scale_shape)

    def gradients(x, scale, dy):
        return jax.vjp(lambda *xs: tr.layer_norm(*xs, axis=axis, backend=backend.name), x, scale, 0 * scale)[1](dy)

    def summed(terms):
        axes = tuple(i for i, n in enumerate((1,) * (x.ndim - scale.ndim) + scale_shape) if n == 1)
        return near(terms.sum(axes).reshape(scale_shape), magnitude=np.abs(terms).sum(axes).reshape(scale_shape))

    unit, g = layer_norm(x, axis=axis), dy.astype(np.float64) * scale
    dx = g - g.mean(axis, keepdims=True) - unit * (g * unit).mean(axis, keepdims=True)
    dx /= np.sqrt(x.var(axis, np.float64, keepdims=True) + 1e-5)
    expected = near(dx, magnitude=1 + np.abs(dx)), summed(dy * unit), summed(dy.astype(np.float64))
    check(backend.run(gradients, x, scale, dy), expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(backend, smoothing):
    logits, labels = samples.normal((2, 3, 50), jnp.bfloat16), np.int32([[0, 49, 7], [-1, 3, -100]])
    result = run(backend, "cross_entropy", logits, labels, label_smoothing=smoothing)
    check(result, near(cross_entropy(logits, labels, smoothing)))


@backends.compiled
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_at_its_edges(backend, smoothing):
    logits, labels = np.float32([[NAN, INF, -INF], [0, 0, 0], [0, 0, 0]]), np.int32([-1, 1, 3])

    def losses(logits):
        return tr.cross_entropy(logits.T, labels, axis=0, label_smoothing=smoothing, backend=backend.name)

    check(backend.run(losses, logits), near([0, np.log(3), NAN]))
    slopes = (1 - smoothing) * np.array([1, -2, 1]) / 3
    check_gradient(backend, lambda x: losses(x)[:2], logits, [[0, 0, 0], slopes, [0, 0, 0]])


@pytest.mark.xla
def test_small_labels_reach_any_class():
    logits, labels = samples.normal((2, 300)), np.uint8([255, 44])
    check(tr.cross_entropy(logits, labels), near(cross_entropy(logits, labels.astype(int))))


@pytest.mark.xla
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm", "cross entropy"])
def test_values_and_gradients_match_flax_and_optax(name):
    linen, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    x, dy, labels = samples.normal((8, 32)), samples.normal((8, 32), seed=1), np.arange(8, dtype=np.int32)
    scale, bias = samples.values((32,)), samples.values((32,), seed=1)

    def flax(layer, x, scale, bias):
        variables = layer.init(jax.random.key(0), x) | {"params": {"scale": scale, "bias": bias}}
        return layer.apply(variables, x, mutable=True)[0]

    ours, theirs = {
        "LayerNorm": (tr.layer_norm, lambda *xs: flax(linen.LayerNorm(epsilon=1e-5), *xs)),
        "RMSNorm": (lambda x, scale, _: tr.rms_norm(x, scale), lambda *xs: flax(linen.RMSNorm(epsilon=1e-5), *xs)),
        "BatchNorm": (lambda *xs: tr.layer_norm(*xs, axis=0), lambda *xs: flax(linen.BatchNorm(False), *xs)),
        "cross entropy": (
            lambda x, *_: tr.cross_entropy(x, labels, label_smoothing=0.1)[:, None],
            lambda x, *_: optax.softmax_cross_entropy(x, optax.smooth_labels(jax.nn.one_hot(labels, 32), 0.1))[:, None],
        ),
    }[name]

    def step(fn):
        return fn(x, scale, bias), jax.grad(lambda *xs: (fn(*xs) * dy).sum(), (0, 1, 2))(x, scale, bias)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        expected = jax.tree.map(lambda y: near(y, magnitude=np.abs(y).max()), step(theirs))
    check(step(ours), expected)


X = np.ones((2, 3), np.float32)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tr.softmax(X.astype(np.complex64)), TypeError, "real numbers"),
        (lambda: tr.softmax(X, 2), ValueError, "axis 2"),
        (lambda: tr.layer_norm(X, np.ones(2)), ValueError, "`scale` has shape"),
        (lambda: tr.rms_norm(X, epsilon=np.ones(3)), ValueError, "`epsilon` must be a scalar"),
        (lambda: tr.cross_entropy(X, X), TypeError, "`labels` must be integers"),
        (lambda: tr.cross_entropy(X, np.int32([0, 1, 2])), ValueError, r"shape \(2,\)"),
        (lambda: tr.cross_entropy(X, np.int32([0, 1]), label_smoothing=2), ValueError, "between 0 and 1"),
        (lambda: tr.cross_entropy(X, np.int32([0, 1]), label_smoothing=jnp.array(2)), ValueError, "between 0 and 1"),
        (lambda: tr.cross_entropy(X, np.int32([0, 1]), label_smoothing=X[:, 0]), ValueError, "must be a scalar"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
