"""What `map` and an `Operator` mean: the expression as written, on any back end and under any of JAX's settings."""

import dataclasses

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
import scipy.special
from conformance import check_gradient
from jax.experimental import checkify
from reference import check, exactly, near

import jax_tilereduce as tr

NARROW = {
    "comparison": ("sum", lambda v: v != -1e4, [np.array([1, -1e4, -1e4], jnp.bfloat16)], exactly(1, np.int32)),
    "nan_to_num": ("max", jnp.nan_to_num, [np.float16([1, np.inf])], exactly(65504, np.float16)),
    "population_count": ("sum", jax.lax.population_count, [np.int8([-1])], exactly(8, np.int32)),
    "wrap-around": ("mean", jnp.subtract, [np.uint8([1, 5, 2]), np.uint8([2, 3, 2])], near(257 / 3)),
    "upgrade step": ("sum", lambda v: v.astype(np.int32) ** 2, [np.int8([100] * 4)], exactly(40_000, np.int32)),
}


@pytest.mark.parametrize(("name", "fn", "arrays", "expected"), NARROW.values(), ids=NARROW)
def test_map_sees_each_array_in_its_own_dtype(backend, name, fn, arrays, expected):
    check(backend.run(lambda *arrays: tr.reduce(name, *arrays, map=fn, backend=backend.name), *arrays), expected)


@backends.compiled
def test_lift_sees_its_own_dtype_and_states_stay_wide(backend):
    op = tr.Operator(jnp.add, np.int32(0), lift=lambda v: (~v).astype(np.int32))
    check(backend.run(lambda x: tr.reduce(op, x, backend=backend.name), np.uint8([0, 1, 5])), exactly(759, np.int32))


def test_a_python_number_as_an_operand_of_map_stays_weak():
    check(tr.reduce("sum", np.ones(3, jnp.bfloat16), 2.0, map=jnp.multiply), exactly(6, jnp.bfloat16))


def merge_softmax(a, b):
    peak = jnp.maximum(a[0], b[0])
    return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)


TEXTBOOK = {
    "logsumexp": tr.Operator(
        merge_softmax, (-np.inf, 0.0), lift=lambda v: (v, 1.0), finalize=lambda s: s[0] + jnp.log(s[1])
    ),
    "mean": tr.Operator(
        lambda a, b: (a[0] + b[0], (a[0] * a[1] + b[0] * b[1]) / (a[0] + b[0])),
        (0.0, 0.0),
        lift=lambda v: (1.0, v),
        finalize=lambda s: s[1],
        commutative=True,
    ),
}


@pytest.mark.parametrize("name", TEXTBOOK)
class TestMergesThatMakeNanOfTwoIdentities:
    @backends.compiled
    @pytest.mark.parametrize(("length", "masked"), [(1000, False), (50_257, False), (1024, True)])
    def test_reduce(self, backend, name, length, masked):
        x, where = samples.normal((3, length)), np.arange(length) % 100 > 90 if masked else None
        result = backend.run(lambda x: tr.reduce(TEXTBOOK[name], x, axis=1, where=where, backend=backend.name), x)
        check(result, reference.reduce(name, x, 1, where=where))

    @backends.compiled
    def test_a_traced_identity(self, backend, name):
        x, where = samples.normal((3, 100)), np.arange(100) % 20 > 16

        def call(x, identity):
            op = dataclasses.replace(TEXTBOOK[name], identity=identity)
            return tr.reduce(op, x, axis=1, where=where, backend=backend.name)

        result = backend.run(call, x, tuple(np.float32(TEXTBOOK[name].identity)))
        check(result, reference.reduce(name, x, 1, where=where))

    @backends.compiled
    def test_scan(self, backend, name):
        x, where = samples.normal((2, 100)), np.arange(100) % 20 < 3
        result = backend.run(lambda x: tr.scan(TEXTBOOK[name], x, axis=1, where=where, backend=backend.name), x)
        check(result, reference.scan(name, x, 1, where=where))

    @backends.native
    @pytest.mark.parametrize("scans", [False, True], ids=["reduce", "scan"])
    def test_gradient(self, backend, name, scans):
        def total(x):
            options = {"where": np.array([0, 0, 0, 1, 0, 0, 1], bool), "backend": backend.name}
            return tr.scan(TEXTBOOK[name], x, **options)[-1] if scans else tr.reduce(TEXTBOOK[name], x, **options)

        check_gradient(backend, total, [np.nan, 1, 1, 2, 1, 1, 2], [0, 0, 0, 0.5, 0, 0, 0.5])


def through_a_ref(v):
    ref = jax.new_ref(v)
    ref[...] += 10
    return ref[...]


def checked(v):
    checkify.check(v > 0, "negative")
    return v


def printing(v):
    jax.jit(lambda v: jax.debug.print("{}", v))(v)
    return v


@pytest.mark.parametrize("fn", [through_a_ref, checked, printing])
@pytest.mark.parametrize("place", ["map", "lift", "finalize"])
def test_side_effects_are_refused(fn, place):
    op, options = ("sum", {"map": fn}) if place == "map" else (tr.Operator(jnp.add, 0.0, **{place: fn}), {})
    with pytest.raises(ValueError, match=f"`{place}` must be pure"):
        tr.reduce(op, np.ones(8, np.float32), **options)


def test_a_function_may_read_a_ref():
    scale = jax.new_ref(jnp.float32(3))
    check(tr.reduce("sum", np.ones(8, np.float32), map=lambda v: scale[...] * v), exactly(24))


@pytest.mark.parametrize(("fn", "expected"), [(jnp.gcd, np.gcd), (jnp.lcm, np.lcm)], ids=["gcd", "lcm"])
def test_elementwise_functions_that_loop(fn, expected):
    x = np.arange(20, dtype=np.int32)
    check(tr.reduce("sum", x, map=lambda v: fn(v, 6)), exactly(expected(x, 6).sum(), np.int32))


@pytest.mark.parametrize(
    "use", [lambda table, i: table[i], lambda table, i: (table * (jnp.arange(3) == i)).sum()], ids=["lookup", "whole"]
)
def test_a_mask_guards_the_gradient_of_a_table(use):
    def total(table):
        x, where = np.float32([2, np.nan, 5]), np.array([True, False, True])
        return tr.reduce("sum", x, np.int32([0, 1, 0]), map=lambda v, i: v * use(table, i), where=where)

    check(jax.grad(total)(jnp.ones(3)), exactly([7, 0, 0]))


@backends.only("ptx", "gpu")
def test_a_state_too_large_for_shared_memory(backend):
    histogram = tr.Operator(
        lambda a, b: tuple(map(jax.lax.add, a, b)),
        (0,) * 256,
        lift=lambda v: tuple((v == i).astype(int) for i in range(256)),
    )
    x = samples.tied(2048, np.int32, levels=256)
    with jax.enable_x64(True):
        counts = backend.run(lambda x: tr.reduce(histogram, x), x)
    np.testing.assert_array_equal(counts, np.bincount(x, minlength=256))


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_jvp3"), reason="this JAX has no jax_custom_jvp3")
@backends.compiled
def test_the_coming_custom_jvp(backend):
    def results(x):
        options = {"axis": 1, "backend": backend.name}
        softplus = tr.Operator(jnp.add, 0.0, lift=lambda v: jax.nn.softplus(v))
        return (
            tr.max(x, **options) + tr.reduce("mean", x, map=jax.nn.relu, **options) + tr.reduce(softplus, x, **options)
        )

    x = samples.normal((3, 50))
    jax.config.update("jax_custom_jvp3", True)
    try:
        value, gradient = backend.run(jax.value_and_grad(lambda x: results(x).sum()), x)
    finally:
        jax.config.update("jax_custom_jvp3", False)
    x = x.astype(np.float64)
    check(value, near((x.max(1) + x.clip(0).mean(1) + np.logaddexp(x, 0).sum(1)).sum()))
    check(gradient, near((x == x.max(1, keepdims=True)) + (x > 0) / 50 + scipy.special.expit(x)))
