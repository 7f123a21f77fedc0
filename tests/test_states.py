"""States that are small arrays or complex numbers, against loops in NumPy."""

import dataclasses

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
import scipy.special
from conformance import check_derivatives
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from operators import RECURRENCE
from reference import check, exactly, near
from samples import label
from test_sharding import make_mesh, run_sharded

import jax_tilereduce as tr
from pallas_kernels.core import jaxprs


def product(n, dtype=np.int32):
    return tr.Operator(jnp.matmul, np.eye(n, dtype=dtype))


def affine(n):
    return tr.Operator(
        lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]), (jnp.eye(n), jnp.zeros(n)), finalize=lambda state: state[1]
    )


def unimodular(shape, n, seed=0):
    """Integer matrices whose products never vanish, so that any lost or misplaced factor shows."""
    x, eye = samples.values((*shape, n, n), np.int32, seed), np.eye(n, dtype=np.int32)
    return (np.tril(x, -1) + eye) @ (np.triu(x, 1) + eye)


def running_products(x, axis=0, starts=(), where=None, reverse=False, exclusive=False):
    """`starts` are where the scan begins again, counted in its own order."""
    x, eye = np.moveaxis(x, axis, 0), np.eye(x.shape[-1], dtype=x.dtype)
    if where is not None:
        x = np.where(np.moveaxis(where, axis, 0)[..., None, None], x, eye)
    results, state = np.empty_like(x), eye
    for turn, i in enumerate(range(len(x))[:: -1 if reverse else 1]):
        before = eye if turn in starts else state
        state = before @ x[i]
        results[i] = before if exclusive else state
    return np.moveaxis(results, 0, axis)


def affine_states(a, b, h=0.0):
    """Along the first axis."""
    states = np.empty(b.shape, np.result_type(a, b, np.float64))
    for t in range(len(b)):
        h = states[t] = (a[t] @ np.broadcast_to(h, b[t].shape)[..., None])[..., 0] + b[t]
    return states


def for_size(backend, n):
    """The kernels hold up to 32 numbers, and XLA runs the rest."""
    return backend if n * n <= 32 else dataclasses.replace(backend, name="auto")


def test_products_of_matrices(backend):
    x = unimodular((2, 70), 2)
    options = {"axis": 1, "backend": backend.name}
    result = backend.run(lambda x: (tr.scan(product(2), x, **options), tr.reduce(product(2), x, **options)), x)
    check(result, (exactly(running_products(x, 1), np.int32), exactly(running_products(x, 1)[:, -1], np.int32)))


@backends.compiled
@pytest.mark.parametrize(
    ("n", "shape", "axis", "options"),
    [
        (3, (5, 260), 1, {}),
        (3, (131, 3), 0, {"reverse": True}),
        (2, (9, 40), 0, {"exclusive": True}),
        (2, (30_001,), 0, {"reverse": True, "exclusive": True}),
        (3, (50, 3), 1, {}),
        (5, (2, 37), 1, {}),
        (7, (300, 2), 0, {"reverse": True}),
    ],
    ids=label,
)
def test_layouts_under_a_mask(backend, n, shape, axis, options):
    backend, x, where = for_size(backend, n), unimodular(shape, n), samples.mask(shape)

    def call(x, where):
        shared = {"axis": axis, "where": where, "backend": backend.name}
        return tr.scan(product(n), x, **shared, **options), tr.reduce(product(n), x, **shared)

    expected = running_products(x, axis, where=where, **options), running_products(x, axis, where=where).take(-1, axis)
    check(backend.run(call, x, where), tuple(exactly(y, np.int32) for y in expected))


@backends.compiled
@pytest.mark.parametrize("n", [3, 6])
@pytest.mark.parametrize("grouping", ["tile", "segments"])
def test_tiles_and_segments_with_initial(backend, n, grouping):
    backend, x, first = for_size(backend, n), unimodular((202,), n), unimodular((3,), n, seed=1)
    lengths = [80, 80, 42] if grouping == "tile" else [5, 190, 7]

    def call(x, first):
        groups = {"tile": 80} if grouping == "tile" else {"segments": tr.Segments.from_lengths(lengths)}
        options = {"axis": 0, "initial": first, "backend": backend.name, **groups}
        return tr.scan(product(n), x, **options), tr.reduce(product(n), x, **options)

    running = np.repeat(first, lengths, 0) @ running_products(x, starts=np.cumsum(lengths))
    check(backend.run(call, x, first), (exactly(running, np.int32), exactly(running[np.cumsum(lengths) - 1], np.int32)))


@backends.compiled
def test_arrays_broadcast_outside_their_own_axes(backend):
    a, b = samples.uniform((3, 3), -0.3, 0.3), samples.normal((100, 4, 3))
    result = backend.run(lambda a, b: tr.scan(affine(3), a, b, backend=backend.name), a, b)
    check(result, near(affine_states([a.astype(float)] * np.ones((100, 1, 1)), b), magnitude=4.0))


@backends.compiled
@pytest.mark.parametrize("n", [2, 6])
@pytest.mark.parametrize("batch_axis", [0, -1])
def test_vmap(backend, n, batch_axis):
    backend, x = for_size(backend, n), unimodular((3, 20), n)
    batched = jax.vmap(lambda x: tr.scan(product(n), x, backend=backend.name), batch_axis)
    check(backend.run(batched, np.moveaxis(x, 0, batch_axis)), exactly(running_products(x, 1), np.int32))


class TestElements:
    @backends.compiled
    def test_lift_takes_vectors_and_indexes_them(self, backend):
        scatter = tr.Operator(
            jnp.add, jnp.zeros((3, 3)), lift=lambda v: jnp.outer(v, v[::-1]).at[0, 1].set(v.max()), finalize=jnp.trace
        )
        x = samples.values((4, 90, 3))
        result = backend.run(lambda x: tr.reduce(scatter, x, axis=1, element_ndim=1, backend=backend.name), x)
        check(result, near((x.astype(float) * x[..., ::-1]).sum((1, 2)), magnitude=270.0))

    @pytest.mark.parametrize(
        "fn",
        [
            lambda m: m[np.array([2, 0]), 1:].T,
            lambda m: jnp.pad(m[1], (1, 2)),
            lambda m: m.at[1:, -1].add(m[0, :2]),
            lambda m: jnp.einsum("bi,bj,j->ib", m, m[::-1], m[1]),
            lambda m: m[m[0, 0] % 3] * jnp.roll(m[2], 1) + jnp.tile(m[0, :1], 3),
            lambda m: jnp.cross(m[0], m[1]).min(keepdims=True),
        ],
    )
    @backends.compiled
    def test_small_arrays_mean_what_they_do_outside(self, backend, fn):
        x = samples.tied((5, 3, 3), np.int32)
        op = tr.Operator(jnp.add, np.zeros((3, 3), np.int32), finalize=fn)
        result = backend.run(lambda x: tr.reduce(op, x, backend=backend.name), x)
        check(result, exactly(fn(jnp.asarray(x.sum(0))), np.int32))

    @backends.compiled
    def test_map_takes_and_gives_arrays(self, backend):
        def call(points, angles):
            rotation = lambda t: jnp.array([[jnp.cos(t), -jnp.sin(t)], [jnp.sin(t), jnp.cos(t)]])  # noqa: E731
            longest = tr.reduce("max", points, map=jnp.linalg.norm, element_ndim=1, backend=backend.name)
            return longest, tr.reduce(product(2, np.float32), angles, map=rotation, backend=backend.name)

        turn = np.float32(np.pi / 16)
        result = backend.run(call, np.float32([[1, 0], [3, 4], [0, 2]]), np.full(8, turn))
        check(result, (exactly(5), near([[0, -1], [1, 0]], magnitude=1.0)))

    @backends.compiled
    @pytest.mark.parametrize("n", [3, 6])
    def test_a_hidden_markov_model_closes_over_its_tables(self, backend, n):
        backend = for_size(backend, n)
        moves, emits, seen = (
            samples.normal((n, n)),
            samples.normal((n, 4), seed=1),
            samples.tied(40, np.int32, levels=4),
        )

        def forward(moves, emits, seen):
            op = tr.Operator(
                lambda a, b: jax.nn.logsumexp(a[:, :, None] + b[None], 1),
                jnp.where(jnp.eye(n, dtype=bool), 0, -jnp.inf),
                lift=lambda symbol: moves + emits[:, symbol][None],
                finalize=lambda state: state[0],
            )
            return tr.scan(op, seen, backend=backend.name)

        expected = [np.where(np.arange(n) == 0, 0, -np.inf)]
        for symbol in seen:
            expected.append(scipy.special.logsumexp(expected[-1][:, None] + moves, 0) + emits[:, symbol])
        check(backend.run(forward, moves, emits, seen), near(expected[1:], magnitude=50.0))

    @pytest.mark.xla
    def test_a_large_state_beside_another_operator(self):
        histogram = tr.Operator(jnp.add, np.zeros(100, np.int32), lift=lambda v: (v == jnp.arange(100)).astype(int))
        x = samples.tied((3, 500), np.int32, levels=100)
        expected = exactly([np.bincount(row, minlength=100) for row in x], np.int32), exactly(x.max(1), np.int32)
        check(tr.reduce((histogram, "max"), x, axis=1), expected)

    @backends.compiled
    def test_normalize_applies_an_array_result(self, backend):
        bounds = tr.Operator(jnp.maximum, np.full(2, -np.inf, np.float32), lift=lambda v: jnp.stack([v, -v]))
        x = samples.values((3, 50))
        result = backend.run(lambda x: tr.normalize(bounds, x, apply=lambda r, v: v / r.sum(), backend=backend.name), x)
        check(result, near(x / np.ptp(x.astype(float))))

    @backends.compiled
    def test_what_the_kernels_lack_runs_on_xla(self, backend):
        op = tr.Operator(jnp.add, jnp.zeros((2, 2)), finalize=lambda m: jnp.linalg.solve(m, jnp.ones(2)))
        x = np.broadcast_to(np.float32([[2, 0], [0, 4]]), (2000, 2, 2))
        [decision] = tr.explain(lambda x: tr.scan(op, x), x, gpu="H100")
        assert decision.backend == "xla"
        check(jax.jit(lambda x: tr.scan(op, x))(x), near([[0.5, 0.25]] / np.arange(1, 2001)[:, None]))

    @pytest.mark.parametrize(
        ("op", "shape", "options", "error", "words"),
        [
            (product(2), (5, 3, 3), {}, ValueError, r"shape \(3, 3\) where `identity` has shape \(2, 2\)"),
            (product(2), (2,), {}, ValueError, "no elements of 2 axes"),
            (product(2), (5, 2, 2), {"axis": 1}, ValueError, "out of bounds"),
            (product(2), (5, 2, 2), {"element_ndim": (2, 2)}, ValueError, "one entry for each"),
            (product(2), (5, 2, 2), {"initial": np.ones((3, 3))}, ValueError, "`initial` has shape"),
            (product(2), (5, 2, 2), {"initial": 1}, ValueError, "does not end in"),
            (product(2), (5, 2, 2), {"initial": np.eye(2) / 2}, TypeError, "but the state is int32"),
            (product(2, np.float32), (5, 2, 2), {"initial": 1j * np.eye(2)}, TypeError, "but the state is float32"),
            (product(2), (5, 2, 2), {"where": np.ones((5, 2, 2), bool)}, ValueError, "only the axes before those"),
            ("sum", (5, 2), {"element_ndim": 1}, TypeError, "single numbers"),
        ],
    )
    def test_errors(self, op, shape, options, error, words):
        with pytest.raises(error, match=words):
            tr.reduce(op, np.ones(shape, np.int32), **options)


def complex_values(shape, dtype=np.complex64, seed=0):
    return (samples.values(shape, seed=seed) * np.exp(1j * samples.normal(shape, seed=seed + 1))).astype(dtype)


def check_complex(result, expected, dtype, magnitude):
    assert result.dtype == dtype
    parts = np.real(result), np.imag(result)
    check(parts, tuple(near(y, parts[0].dtype, magnitude) for y in (expected.real, expected.imag)))


class TestComplex:
    @pytest.mark.parametrize("dtype", [np.complex64, np.complex128], ids=label)
    def test_a_recurrence(self, backend, dtype):
        a, b = complex_values((75, 6), dtype) / 2, complex_values((75, 6), dtype, seed=2)
        with jax.enable_x64(dtype == np.complex128):
            result = backend.run(lambda a, b: tr.scan(RECURRENCE, a, b, backend=backend.name), a, b)
        check_complex(result, affine_states(a[..., None, None], b[..., None])[..., 0], dtype, 4.0)

    @backends.compiled
    @pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "norm", "logsumexp", "max", "maxabs"])
    def test_built_in_operators(self, backend, name):
        z = complex_values((3, 301))
        plain = {"norm": np.linalg.norm, "logsumexp": scipy.special.logsumexp, "maxabs": lambda z, axis: abs(z).max(1)}
        expected = (plain.get(name) or getattr(np, name))(z.astype(complex), axis=1)
        result = backend.run(lambda z: getattr(tr, name)(z, 1, backend=backend.name), z)
        magnitude = 301.0 if name == "sum" else 4 * np.maximum(abs(expected), name != "prod")
        check_complex(result, expected, np.complex64 if np.iscomplexobj(expected) else np.float32, magnitude)

    @backends.compiled
    def test_functions_in_a_kernel(self, backend):
        def functions(library, z):
            return 1 / z, library.exp(z), library.log(z), library.sqrt(z), z.conj() ** 3, library.sign(z), -z + abs(z)

        z, op = complex_values(64), tr.Operator(jnp.add, 0j, finalize=lambda z: functions(jnp, z))
        results = backend.run(lambda z: tr.reduce(op, z, axis=(), backend=backend.name), z)
        for result, expected in zip(results, functions(np, z.astype(complex)), strict=True):
            check_complex(result, expected, np.complex64, 8.0)

    @backends.compiled
    def test_derivatives_of_a_combine_that_is_not_holomorphic(self, backend):
        op = tr.Operator(lambda a, b: jax.lax.complex(a.real * b.real, a.imag + b.imag), 1 + 0j, finalize=abs)

        def fn(x, y):
            return tr.scan(op, jax.lax.complex(x, y), backend=backend.name)

        check_derivatives(backend, fn, lambda x, y: np.hypot(x.cumprod(), y.cumsum()), *samples.values((2, 9)))


class TestDerivatives:
    @backends.compiled
    @pytest.mark.parametrize("n", [2, 6])
    def test_a_matrix_recurrence_from_a_state(self, backend, n):
        backend = for_size(backend, n)

        def fn(a, b, h):
            return tr.scan(affine(n), a, b, initial=(jnp.eye(n), h), backend=backend.name)

        arrays = samples.values((9, n, n)) / n, samples.values((9, n), seed=1), samples.values(n, seed=2)
        check_derivatives(backend, fn, affine_states, *arrays)

    @backends.compiled
    @pytest.mark.parametrize("n", [2, 6])
    def test_a_masked_product(self, backend, n):
        backend, where = for_size(backend, n), samples.mask((7, 2))

        def fn(x):
            op, options = product(n, np.float32), {"axis": 0, "where": where, "backend": backend.name}
            return tr.scan(op, x, reverse=True, exclusive=True, **options) + tr.reduce(op, x, **options)[None]

        def in_numpy(x):
            return running_products(x, where=where, reverse=True, exclusive=True) + running_products(x, where=where)[-1]

        check_derivatives(backend, fn, in_numpy, samples.values((7, 2, n, n)) / np.float32(np.sqrt(n)))

    @backends.native
    def test_a_closed_over_matrix(self, backend):
        def fn(a, b):
            op = dataclasses.replace(affine(2), lift=lambda v: (a, v), finalize=lambda state: a @ state[1])
            return tr.scan(op, b, element_ndim=1, backend=backend.name)

        def in_numpy(a, b):
            return affine_states(np.broadcast_to(a, (8, 2, 2)), b) @ a.T

        check_derivatives(backend, fn, in_numpy, samples.values((2, 2)) / 2, samples.values((8, 2), seed=1))

    @backends.native
    def test_second_order(self, backend):
        def trace(x):
            return jnp.trace(tr.scan(product(2, np.float32), x, backend=backend.name)[-1])

        # The trace of A B has the slope B transposed in A, whose own slope in B is a transposition.
        swap = np.einsum("il,jk->ijkl", np.eye(2), np.eye(2))
        check(backend.run(jax.hessian(trace), samples.values((2, 2, 2)))[0, :, :, 1], exactly(swap))

    @pytest.mark.xla
    def test_the_program_grows_linearly_with_the_state(self):
        def size(leaves):
            def combine(a, b):  # Each leaf feeds all the others.
                total = sum(a[1:])
                return a[0] * b[0], *(
                    x + y + (b[0] - 1) * total / (leaves - 1) for x, y in zip(a[1:], b[1:], strict=True)
                )

            op = tr.Operator(combine, (1.0, *[0.0] * (leaves - 1)))
            gradient = jax.grad(lambda xs: sum(jax.tree.leaves(tr.scan(op, *xs))).sum())
            return jax.jit(gradient).lower([np.ones(100, np.float32)] * leaves).as_text().count("\n")

        assert size(12) < 2.3 * size(6)

    @pytest.mark.xla
    def test_a_recurrence_keeps_one_array_for_its_backward_pass(self):
        gradient = jax.grad(lambda a, b: tr.scan(RECURRENCE, a, b).sum(), (0, 1))
        program = jax.make_jaxpr(gradient)(*np.ones((2, 100), np.float32))
        forward, backward = (eqn for eqn in jaxprs.equations(program) if eqn.primitive.name == "tile_scan")
        floats = [var for var in backward.invars if var.aval.dtype == np.float32]
        assert (len(forward.outvars), len(floats)) == (2, 3)

    @pytest.mark.xla
    def test_an_operator_that_only_adds_differentiates_without_a_loop(self):
        op = tr.Operator(jnp.add, jnp.zeros(2), lift=lambda v: jnp.stack([v, v * v]), finalize=lambda s: s[0] / s[1])
        x = samples.values((4, 5000))
        gradient = jax.jit(jax.grad(lambda x: tr.reduce(op, x, axis=1).sum()))
        assert "while" not in gradient.lower(x).as_text()
        total, squares = (np.sum(x.astype(float) ** power, 1, keepdims=True) for power in (1, 2))
        check(gradient(x), near((1 - 2 * x * total / squares) / squares))


@pytest.mark.xla
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("n", [2, 6])
class TestMeshesAndExport:
    @pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
    def test_along_a_sharded_axis(self, n, axis_type):
        x = unimodular((64,), n)
        result, _ = run_sharded(
            make_mesh(axis_type, d=8), P("d"), lambda x: (tr.scan(product(n), x), tr.reduce(product(n), x)), x
        )
        check(result, (exactly(running_products(x), np.int32), exactly(running_products(x)[-1], np.int32)))

    def test_a_gradient_along_a_sharded_axis(self, n):
        a, b = samples.values((16, n, n)) / n, samples.values((16, n), seed=1)
        gradient = jax.grad(lambda a, b: tr.scan(affine(n), a, b).sum(), 1)
        later = affine_states(np.roll(a, -1, 0).swapaxes(1, 2)[::-1], np.ones((16, n)))[::-1]
        check(run_sharded(make_mesh(AxisType.Explicit, d=8), P("d"), gradient, a, b)[0], near(later, magnitude=8.0))

    def test_export_with_a_symbolic_length(self, n):
        x, shape = unimodular((11,), n), jax.export.symbolic_shape(f"t, {n}, {n}")
        export = jax.export.export(jax.jit(lambda x: tr.scan(product(n), x)), platforms=["cpu"])
        exported = export(jax.ShapeDtypeStruct(shape, np.int32))
        check(exported.call(x), exactly(running_products(x), np.int32))


class TestDerivativesOverSegments:
    OFFSETS = (1, 4, 4, 15)

    def call(self, backend_name, a, b):
        return tr.reduce(
            affine(b.shape[1]), a, b, segments=tr.Segments.from_offsets(self.OFFSETS), backend=backend_name
        )

    def in_numpy(self, a, b):
        pieces = map(slice, self.OFFSETS, self.OFFSETS[1:])
        return np.stack([affine_states(a[s], b[s])[-1] if len(b[s]) else 0 * b[0] for s in pieces])

    @backends.compiled
    @pytest.mark.parametrize("n", [2, 6])
    def test_both_modes(self, backend, n):
        backend, a, b = for_size(backend, n), samples.values((16, n, n)) / n, samples.values((16, n), seed=1)
        check_derivatives(backend, lambda a, b: self.call(backend.name, a, b), self.in_numpy, a, b)

    @pytest.mark.xla
    @pytest.mark.usefixtures("on_cpu")
    def test_along_a_sharded_axis(self):
        a, b = samples.values((16, 2, 2)) / 2, samples.values((16, 2), seed=1)
        gradient = jax.grad(lambda a, b: self.call("auto", a, b).sum(), 1)
        expected = reference.jacobians(self.in_numpy, a, b)[1].sum(0).reshape(b.shape)
        check(run_sharded(make_mesh(AxisType.Explicit, d=8), P("d"), gradient, a, b)[0], near(expected, magnitude=8.0))

    @pytest.mark.xla
    @pytest.mark.usefixtures("on_cpu")
    def test_the_program_does_not_grow_with_the_length(self):
        def lines(length):
            gradient = jax.jit(jax.grad(lambda a, b: self.call("auto", a, b).sum(), (0, 1)))
            types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((length, 2, 2), (length, 2)))
            return gradient.lower(*types).as_text().count("\n")

        assert lines(30_000) < 1.5 * lines(300)
