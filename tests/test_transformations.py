"""Reductions, scans and top-k under JAX's transformations."""

import re

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from operators import DIGEST
from reference import check, exactly, near
from samples import label

import jax_tilereduce as tr

# For each primitive: a call that works along the last axis, and its reference.
FAMILIES = {
    "tile_reduce": (
        lambda x, **options: tr.logsumexp(x, axis=-1, **options),
        lambda x, **options: reference.reduce("logsumexp", x, -1, **options),
    ),
    "tile_scan": (
        lambda x, **options: tr.cumsum(x, axis=-1, **options),
        lambda x, **options: reference.scan("sum", x, -1, **options),
    ),
    "tile_top_k": (
        lambda x, **options: tr.top_k(x, 3, **options)[0],
        lambda x, **options: reference.top_k(x, 3, **options)[0],
    ),
}
each_family = pytest.mark.parametrize(("fn", "expected"), FAMILIES.values(), ids=FAMILIES)
X = samples.normal((4, 10))


def gradient_of_total(expected, x):
    (jacobian,) = reference.jacobians(lambda x: expected(x).value.sum(), x)
    return near(jacobian.reshape(x.shape), magnitude=np.abs(jacobian).max())


@backends.only("xla", "interpret", "gpu")
@each_family
def test_eager(backend, fn, expected):
    check(fn(X, backend=backend.name), expected(X))


@backends.native
@each_family
def test_disable_jit(backend, fn, expected):
    with jax.disable_jit():
        check(fn(X, backend=backend.name), expected(X))
        check(jax.grad(lambda x: fn(x, backend=backend.name).sum())(X), gradient_of_total(expected, X))


def test_jit_of_vmap_of_grad(backend):
    x = samples.normal((3, 4, 50))
    result = backend.run(jax.vmap(jax.grad(lambda x: tr.max(x, axis=1, backend=backend.name).sum())), x)
    check(result, exactly(x == x.max(2, keepdims=True)))


class TestVmap:
    @each_family
    def test_nested_over_inner_axes(self, backend, fn, expected):
        x = samples.normal((2, 20, 3))
        nested = jax.vmap(jax.vmap(lambda x: fn(x, backend=backend.name)), in_axes=2)
        check(backend.run(nested, x), expected(x.transpose(2, 0, 1)))

    @pytest.mark.parametrize("primitive", FAMILIES)
    def test_any_nesting_is_one_call(self, primitive):
        nested, x = jax.vmap(jax.vmap(jax.vmap(FAMILIES[primitive][0]))), np.zeros((2, 3, 4, 50), np.float32)
        assert len(re.findall(rf"= {primitive}\b", str(jax.make_jaxpr(nested)(x)))) == 1
        (record,) = tr.explain(nested, x)
        assert np.prod(record.shape) == x.size

    @backends.compiled
    @each_family
    def test_over_the_mask_alone(self, backend, fn, expected):
        where = samples.mask(X.shape)
        result = backend.run(
            jax.vmap(lambda x, where: fn(x, where=where, backend=backend.name), (None, 0)), X[0], where
        )
        check(result, expected(np.broadcast_to(X[0], X.shape), where=where))

    @backends.compiled
    def test_over_initial_alone(self, backend):
        def from_initial(x, initial):
            options = {"initial": initial, "backend": backend.name}
            return tr.sum(x, **options), tr.cumsum(x, **options)

        x, initial = np.broadcast_to(X[0], X.shape), samples.values(4)
        result = backend.run(jax.vmap(from_initial, (None, 0)), X[0], initial)
        check(result, (reference.reduce("sum", x, 1, initial=initial), reference.scan("sum", x, 1, initial=initial)))

    @backends.compiled
    def test_operands_of_different_ranks_along_different_axes(self, backend):
        def dot(a, b):
            return tr.reduce("sum", a, b, map=jnp.multiply, axis=1, backend=backend.name)

        a, b = samples.tied((5, 3, 20), np.int32), samples.tied((20, 3), np.int32, seed=1)
        check(backend.run(jax.vmap(dot, (1, 1)), a, b), exactly(np.einsum("ibj,jb->bi", a, b), np.int32))

    @backends.native
    @pytest.mark.parametrize("options", [{}, {"tile": (2, 3)}, {"axis": 0, "keepdims": True}], ids=label)
    @pytest.mark.parametrize("batch_axis", [0, 1, 2])
    def test_indices_and_order_ignore_the_batch_axis(self, backend, batch_axis, options):
        x = samples.values((4, 5, 7), np.int32)
        call = jax.vmap(lambda x: tr.reduce(("argmax", DIGEST), x, backend=backend.name, **options), batch_axis)
        expected = [
            [reference.reduce(name, one, **options).value for one in np.moveaxis(x, batch_axis, 0)]
            for name in ("argmax", "digest")
        ]
        check(backend.run(call, x), tuple(exactly(values, np.int32) for values in expected))

    @backends.native
    @each_family
    def test_inside_and_outside_grad(self, backend, fn, expected):
        def total(x):
            return fn(x, backend=backend.name).sum()

        result = backend.run(
            lambda x: [jax.vmap(jax.grad(total))(x), jax.grad(lambda x: jax.vmap(total)(x).sum())(x)], X
        )
        check(result, [gradient_of_total(expected, X)] * 2)


@backends.compiled
@pytest.mark.parametrize(
    ("name", "options", "transposed"),
    [
        ("sum", {}, lambda c: np.full(7, c)),
        ("mean", {"tile": 4}, lambda c: np.repeat(c / [4, 3], [4, 3])),
        ("sum", {"where": np.arange(7) > 2}, lambda c: c * (np.arange(7) > 2)),
        ("cumsum", {}, lambda c: np.cumsum(c[::-1])[::-1]),
    ],
    ids=["sum", "tiled-mean", "masked-sum", "cumsum"],
)
def test_linear_transpose(backend, name, options, transposed):
    def linear(x):
        return getattr(tr, name)(x, backend=backend.name, **options)

    x = jax.ShapeDtypeStruct((7,), np.float32)
    cotangent = np.abs(samples.values(jax.eval_shape(linear, x).shape))
    check(backend.run(jax.linear_transpose(linear, x), cotangent), (near(transposed(cotangent.astype(np.float64))),))


@backends.native
@each_family
def test_linearize(backend, fn, expected):
    def directional(x, tangent):
        return jax.linearize(lambda x: fn(x, backend=backend.name).sum(), x)[1](tangent)

    tangent = samples.values(X.shape)
    terms = gradient_of_total(expected, X).value * tangent
    check(backend.run(directional, X, tangent), near(terms.sum(), magnitude=np.abs(terms).sum()))


@backends.compiled
@each_family
def test_checkpoint(backend, fn, expected):
    gradient = jax.grad(jax.checkpoint(lambda x: fn(x, backend=backend.name).sum()))
    check(backend.run(gradient, X), gradient_of_total(expected, X))


@backends.native
@each_family
def test_lax_scan(backend, fn, expected):
    def by_rows(x):
        return jax.lax.scan(lambda _, row: (None, fn(row, backend=backend.name)), None, x)[1]

    result = backend.run(lambda x: (by_rows(x), jax.grad(lambda x: by_rows(x).sum())(x)), X)
    check(result, (expected(X), gradient_of_total(expected, X)))


@backends.native
@each_family
@pytest.mark.parametrize("taken", [True, False])
def test_cond(backend, fn, expected, taken):
    def branch(x, taken):
        return jax.lax.cond(taken, lambda x: fn(x, backend=backend.name).sum(), lambda x: 0 * x[0, 0], x)

    wanted = gradient_of_total(expected, X) if taken else exactly(np.zeros(X.shape))
    check(backend.run(jax.grad(branch), X, taken), wanted)


def test_while_loop(backend):
    def step(x):
        return tr.cumsum(x, backend=backend.name).at[:2].set(tr.top_k(x, 2, mode="smallest", backend=backend.name)[0])

    def grow(x):
        return jax.lax.while_loop(lambda x: tr.max(x, backend=backend.name) < 10, step, x)

    # By way of [1, 1, 3, 4] and [1, 1, 5, 9].
    check(backend.run(grow, np.ones(4, np.float32)), exactly([1, 1, 7, 16]))


@pytest.fixture
def compilations():
    """A list that grows whenever JAX lowers or compiles a program."""
    events = []

    def listener(event, duration, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


EAGER_CALLS = {
    "sum": lambda x, c: tr.sum(x, axis=1, initial=c),
    "tiled var": lambda x, c: tr.var(x, tile=(2, 8), where=x > c),
    "fused": lambda x, c: tr.reduce({"low": "min", "spread": tr.named("std", ddof=1)}, x),
    "fresh map": lambda x, c: tr.reduce("max", x, map=lambda x: jax.nn.relu(x) * 2),
    "fresh closure": lambda x, c: tr.reduce("sum", x, map=lambda x: x * c),
    "fresh operator": lambda x, c: tr.reduce(tr.Operator(lambda a, b: a + b, 0.0), x, axis=0),
    "fresh scan": lambda x, c: tr.scan(tr.Operator(lambda a, b: jnp.maximum(a, b), -np.inf), x),
    "new Python number": lambda x, c: tr.reduce("sum", x, map=lambda x, scale=float(c) + 0.5: scale * x),
    "gradient of an operator": lambda x, c: jax.grad(lambda x: tr.reduce(tr.Operator(jnp.logaddexp, -np.inf), x))(
        jnp.tile(x, (100, 1))
    ),
    "cumsum": lambda x, c: tr.cumsum(x, axis=1),
    "top_k": lambda x, c: tr.top_k(x, 2),
}


@pytest.mark.parametrize("call", EAGER_CALLS.values(), ids=EAGER_CALLS)
def test_an_eager_call_with_a_shape_seen_before_does_not_compile(compilations, call):
    # No other test uses this shape, so the first call shows that the listener hears.
    first, second = ((jnp.asarray(samples.normal((3, 59), seed=seed)), jnp.float32(seed)) for seed in (1, 2))
    compilations.clear()
    call(*first)
    assert compilations
    compilations.clear()
    call(*second)
    assert not compilations


@pytest.mark.parametrize("case", ["fused", "fresh map", "fresh closure", "fresh operator", "fresh scan", "top_k"])
def test_an_eager_call_makes_no_implicit_transfer(case):
    x, c = jnp.asarray(samples.normal((3, 61))), jnp.float32(2)
    with jax.transfer_guard("disallow"):
        guarded = EAGER_CALLS[case](x, c)
    jax.tree.map(np.testing.assert_array_equal, guarded, EAGER_CALLS[case](x, c))


@pytest.mark.usefixtures("on_cpu")
def test_a_batch_of_initial_values_shares_one_reduction():
    x, initial = jax.ShapeDtypeStruct((2**20,), np.float32), jax.ShapeDtypeStruct((100,), np.float32)
    batched = jax.jit(jax.vmap(lambda x, initial: tr.logsumexp(x, initial=initial), (None, 0)))
    assert "100x1048576" not in batched.lower(x, initial).as_text()


@pytest.mark.parametrize(("name", "gradient"), [("mean", [0.5, 0.5]), ("var", [-1, 1]), ("prod", [3, 1])])
def test_debug_nans_finds_none_in_clean_data(name, gradient):
    with jax.disable_jit(), jax.debug_nans(True):
        check(jax.grad(getattr(tr, name))(np.float32([1, 3])), exactly(gradient))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_debug_nans_and_infs_name_the_operation(wrap):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in sum"):
        jax.block_until_ready(wrap(tr.sum)(np.float32([np.inf, -np.inf])))
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="in prod"):
        jax.block_until_ready(wrap(tr.prod)(np.float32([1e30, 1e30])))
