"""Groups of varying length: every finish, against the reference taken one segment at a time."""

import dataclasses

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from conformance import ARITHMETIC, EXTREMES, check_derivatives, check_gradient
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from operators import COMPOUND, DIGEST
from reference import Expected, check, exactly, near
from samples import label
from test_sharding import make_mesh, run_sharded

import jax_tilereduce as tr


def sorted_ids(n, count, skewed=False, seed=0):
    """A few elements at each end lie in no segment. If `skewed`, one segment has most of the others."""
    ids = np.random.default_rng(seed).integers(0, count, n)
    if skewed:
        ids[: 3 * n // 4] = count // 2
    ids[:2], ids[-3:] = -1, count
    return np.sort(ids).astype(np.int32)


def shuffled(ids):
    return np.random.default_rng(1).permutation(ids)


def members(ids, count, x, axis, where=None):
    """For each segment, the mask of its elements."""
    ids = np.expand_dims(ids, [i for i in range(x.ndim) if i != axis])
    return [np.broadcast_to((ids == i) & (True if where is None else where), x.shape) for i in range(count)]


def merged(join, parts):
    fields = (
        join([np.broadcast_to(getattr(y, name), y.value.shape) for y in parts]) for name in ("value", "magnitude")
    )
    return Expected(next(fields), parts[0].dtype, next(fields))


def expected_reduce(name, x, ids, count, axis=0, where=None, initial=None):
    parts = [
        reference.reduce(name, x, axis, where=mask, keepdims=True, initial=None if initial is None else initial[i])
        for i, mask in enumerate(members(ids, count, x, axis, where))
    ]
    return merged(lambda arrays: np.concatenate(arrays, axis), parts)


def by_element(expect, x, ids, count, axis, where=None):
    """`expect(mask)` of each element's segment, or of no elements."""
    parts = [*map(expect, members(ids, count, x, axis, where)), expect(np.zeros(x.shape, bool))]
    return merged(lambda arrays: np.select(members(ids, count, x, axis), arrays[:-1], arrays[-1]), parts)


def expected_scan(name, x, ids, count, axis=0, where=None, **options):
    expected = by_element(lambda mask: reference.scan(name, x, axis, where=mask, **options), x, ids, count, axis, where)
    if name.startswith("arg") and options.get("reverse"):  # The reference counts in the order of the scan.
        last = len(ids) - 1 + options.get("exclusive", False)
        return exactly(np.where(expected.value < 0, -1, last - expected.value), expected.dtype)
    return expected


def expected_beside(name, x, ids, count, axis=0):
    return by_element(lambda mask: reference.reduce(name, x, axis, where=mask, keepdims=True), x, ids, count, axis)


def segments_of(ids, count):
    return tr.Segments.from_ids(ids, count, sorted=bool((np.diff(ids) >= 0).all()))


def operator(name):
    return DIGEST if name == "digest" else name


def data(name, shape):
    return (
        samples.values(shape, np.int32)
        if name == "digest"
        else samples.tied(shape, levels=50)
        if "arg" in name
        else samples.values(shape)
    )


def check_reduce(backend, name, x, ids, count, axis=0, where=None, initial=None):
    def call(x, segments, where, initial):
        options = {"axis": axis, "where": where, "initial": initial, "backend": backend.name}
        return tr.reduce(operator(name), x, segments=segments, **options)

    result = backend.run(call, x, segments_of(ids, count), where, initial)
    check(result, expected_reduce(name, x, ids, count, axis, where, initial))


def check_scan(backend, name, x, ids, count, axis=0, where=None, **options):
    def call(x, segments, where):
        return tr.scan(operator(name), x, axis=axis, segments=segments, where=where, backend=backend.name, **options)

    check(
        backend.run(call, x, segments_of(ids, count), where), expected_scan(name, x, ids, count, axis, where, **options)
    )


def check_normalize(backend, name, x, ids, count, axis=0):
    def call(x, segments):
        return tr.normalize(
            operator(name), x, apply=lambda r, v: (r, v), axis=axis, segments=segments, backend=backend.name
        )

    check(
        backend.run(call, x, segments_of(ids, count)), (expected_beside(name, x, ids, count, axis), exactly(x, x.dtype))
    )


FINISHES = {"reduce": check_reduce, "scan": check_scan, "normalize": check_normalize}


@pytest.mark.parametrize("finish", FINISHES)
def test_each_finish(backend, finish):
    FINISHES[finish](backend, "sum", samples.values((120,)), sorted_ids(120, 30, skewed=True), 30)


@backends.compiled
@pytest.mark.parametrize("name", [*ARITHMETIC, *EXTREMES, "any", "count"])
def test_operators_under_a_mask(backend, name):
    x = samples.values((900, 2), jnp.bfloat16 if name in EXTREMES else np.float32)
    check_reduce(backend, name, x, sorted_ids(900, 150, skewed=True), 150, where=samples.mask(x.shape))


@backends.compiled
@pytest.mark.parametrize("finish", FINISHES)
@pytest.mark.parametrize(
    ("shape", "axis", "count", "skewed"),
    [
        ((40001,), 0, 3, False),
        ((202,), 0, 3, False),
        ((5000,), 0, 300, True),
        ((2000, 24), 0, 40, True),
        ((3, 1500), 1, 20, True),
        ((2, 700, 3), 1, 1, False),
        ((50, 130), 0, 200, True),
    ],
    ids=label,
)
def test_shapes_in_order(backend, finish, shape, axis, count, skewed):
    FINISHES[finish](backend, "digest", data("digest", shape), sorted_ids(shape[axis], count, skewed), count, axis)


@backends.compiled
@pytest.mark.parametrize("finish", FINISHES)
@pytest.mark.parametrize("name", ["argmax", "digest"])
def test_unsorted_ids_keep_the_order_and_the_positions_of_the_axis(backend, finish, name):
    if (finish, name) == ("normalize", "argmax"):  # Its `apply` looks the position up, which only XLA can.
        backend = dataclasses.replace(backend, name="auto")
    FINISHES[finish](backend, name, data(name, (300, 2)), shuffled(sorted_ids(300, 20, skewed=True)), 20)


@backends.compiled
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("digest", {"reverse": True}),
        ("digest", {"exclusive": True}),
        ("argmin", {"reverse": True, "exclusive": True}),
        ("sum", {"initial": 10.0}),
        ("var", {}),
    ],
    ids=label,
)
def test_scans(backend, name, options):
    check_scan(backend, name, data(name, (400,)), sorted_ids(400, 30, True), 30, where=samples.mask((400,)), **options)


@backends.compiled
def test_each_segment_has_its_own_initial(backend):
    check_reduce(backend, "sum", samples.values((500,)), sorted_ids(500, 90, True), 90, initial=samples.values((90,)))

    def running(x, initial):
        segments = tr.Segments.from_lengths([2, 0, 3])
        return tr.cumsum(x, segments=segments, initial=initial, reverse=True, backend=backend.name)

    check(backend.run(running, np.float32([1, 2, 3, 4, 5]), np.float32([10, 20, 30])), exactly([13, 12, 42, 39, 35]))


@backends.compiled
def test_a_long_segment_sums_accurately(backend):
    def total(x, offsets):
        return tr.sum(x, segments=tr.Segments.from_offsets(offsets), backend=backend.name)

    for offsets in (np.int32([0, 10**6]), np.int32([0] * 50000 + [10**6])):
        x, sums = np.full(10**6, 0.1, np.float32), near(np.diff(offsets) * float(np.float32(0.1)))
        check(backend.run(total, x, offsets), sums)
    check(backend.run(lambda x, offsets: jax.jvp(lambda x: total(x, offsets), (x,), (x,))[1], x, offsets), sums)
    check(backend.run(total, np.ones(3000, jnp.bfloat16), np.int32([0, 3000])), exactly([3000], jnp.bfloat16))


@pytest.mark.xla
@pytest.mark.parametrize(("n", "count"), [(0, 3), (4, 0), (0, 0), (1, 1)])
def test_nothing_to_reduce(n, count):
    x, segments = np.ones((n, 2), np.float32), tr.Segments.from_ids(np.full(n, count, np.int32), count)
    check(tr.max(x, segments=segments), exactly(np.full((count, 2), -np.inf)))
    check(tr.cumsum(x, segments=segments), exactly(0 * x))
    check(tr.softmax(x, 0, segments=segments), exactly(0 * x))
    check(jax.grad(lambda x: tr.sum(x, segments=segments).sum())(x), exactly(0 * x))


@pytest.mark.xla
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["traced", "known"])
def test_sorted_ids_may_end_in_padding(wrap):
    def total(ids):
        return tr.sum(np.ones(7, np.float32), segments=tr.Segments.from_ids(ids, 2, sorted=True))

    check(wrap(total)(np.int32([-1, 0, 0, 1, 5, -1, -1])), exactly([2, 1]))


@backends.compiled
def test_bad_traced_offsets_stay_in_bounds(backend):
    """The simulator stops at any access outside a buffer."""

    def call(x, offsets):
        options = {"segments": tr.Segments.from_offsets(offsets), "backend": backend.name}
        return tr.sum(x, **options), tr.cumsum(x, reverse=True, **options), tr.softmax(x, **options)

    sums, *_ = backend.run(call, np.ones(3000, np.float32), np.int32([-(2**31), 2900, 5, 7, 2**31 - 1, -4] * 20))
    assert np.all((sums >= 0) & (sums <= 6000))


@backends.compiled
@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_over_the_segments(backend, axis):
    ids = np.stack([shuffled(sorted_ids(200, 12, True, seed)) for seed in range(4)])
    x = samples.values((4, 200))

    def call(x, ids):
        options = {"segments": tr.Segments.from_ids(ids, 12), "backend": backend.name}
        return tr.var(x, **options), tr.cummax(x, **options)

    expected = [
        (expected_reduce("var", *pair, 12), expected_scan("max", *pair, 12)) for pair in zip(x, ids, strict=True)
    ]
    result = backend.run(jax.vmap(call, (axis, 0)), np.moveaxis(x, 0, axis), ids)
    check(result, tuple(merged(np.stack, parts) for parts in zip(*expected, strict=True)))


IDS = np.int32([2, 0, -1, 2, 2, 0, 2, 3, 2, 2, 3, 2, 7, 2, 2])
SEGMENTS = {"count": 4, "ids": IDS}


@backends.compiled
@pytest.mark.parametrize(
    ("finish", "name"),
    [("reduce", name) for name in ("sum", "prod", "norm", "maxabs", "custom")]
    + [("scan", name) for name in ("sum", "prod", "custom")]
    + [("normalize", name) for name in ("norm", "custom")],
)
def test_derivatives(backend, finish, name):
    def fn(x, w):
        options = {"segments": tr.Segments.from_ids(IDS, 4), "backend": backend.name}
        op = COMPOUND if name == "custom" else name
        if finish == "normalize":
            return tr.normalize(op, x, w, map=lambda x, w: x, apply=lambda r, x, w: r * x + w * x, **options)
        return getattr(tr, finish)(op, x, initial=w, **options)

    def in_numpy(x, w):
        plain, shift = ("prod", 1) if name == "custom" else (name, 0)
        if finish == "normalize":
            return (expected_beside(plain, x + shift, IDS, 4).value - shift) * x + w * x
        if finish == "scan":
            return expected_scan(plain, x + shift, IDS, 4, initial=w[0] + shift).value - shift
        return expected_reduce(plain, x + shift, IDS, 4, initial=[w + shift] * 4).value - shift

    check_derivatives(backend, fn, in_numpy, samples.values((15, 2)) / 2, samples.values((1, 2), seed=1) / 3)


@backends.compiled
def test_softmax_and_its_derivatives(backend):
    def fn(x):
        return tr.softmax(x, 0, segments=tr.Segments.from_ids(IDS, 4), backend=backend.name)

    def in_numpy(x):
        return np.where((IDS >= 0) & (IDS < 4), np.exp(x - expected_beside("logsumexp", x, IDS, 4).value), 0)

    x = samples.values((15,))
    check(backend.run(fn, x), near(in_numpy(x)))
    check_derivatives(backend, fn, in_numpy, x)


@backends.compiled
def test_gradients_share_ties_and_ignore_what_lies_outside(backend):
    x, options = np.float32([np.nan, 3, 3, 1, 4, np.inf]), {"backend": backend.name}
    options["segments"] = tr.Segments.from_offsets([1, 3, 3, 5])
    check_gradient(backend, lambda x: tr.max(x, **options)[::2], x, [0, 0.5, 0.5, 0, 1, 0])
    check_gradient(backend, lambda x: tr.reduce("sum", x, map=jnp.square, **options), x, [0, 6, 6, 2, 8, 0])


@backends.compiled
def test_an_absorbed_input(backend):
    a, b, ids = samples.values((600, 8)), samples.values((1, 8), seed=1), sorted_ids(600, 50, True)

    def call(a, b, segments):
        return tr.mean(a * b, segments=segments, where=a > 0, backend=backend.name)

    check(backend.run(call, a, b, segments_of(ids, 50)), expected_reduce("mean", a * b, ids, 50, where=a > 0))


@backends.compiled
@pytest.mark.parametrize("name", ["sum", "digest"])
@pytest.mark.parametrize("features", [(), (3,), (2, 8)], ids=label)
def test_rows_that_are_looked_up_in_a_table(backend, name, features):
    table, ids = data(name, (40, *features)), sorted_ids(900, 30, True)
    indices = np.random.default_rng(2).integers(-40, 45, 900).astype(np.int32)

    def call(table, indices, segments):
        rows, options = 2 * table[indices], {"axis": 0, "segments": segments, "backend": backend.name}
        return tr.reduce(operator(name), rows, **options), tr.scan(operator(name), rows, reverse=True, **options)

    x = 2 * table[np.minimum(indices, 39)]
    expected = expected_reduce(name, x, ids, 30), expected_scan(name, x, ids, 30, reverse=True)
    check(backend.run(call, table, indices, segments_of(ids, 30)), expected)


@backends.only("ptx", "gpu")
def test_carries_that_take_several_blocks(backend):
    x, offsets = samples.values((40_000, 2, 16), np.int32), np.int32([0, 5, 21_000, 21_001, 40_000])
    result = backend.run(lambda x, s: tr.sum(x, segments=s, backend=backend.name), x, tr.Segments.from_offsets(offsets))
    check(result, exactly(np.add.reduceat(x, offsets[:-1], dtype=np.int32), np.int32))


@pytest.mark.xla
@pytest.mark.usefixtures("on_cpu")
class TestMeshesAndExport:
    @pytest.mark.parametrize("order", [np.asarray, shuffled], ids=["sorted", "unsorted"])
    @pytest.mark.parametrize("name", ["argmax", "digest"])
    def test_along_a_sharded_axis(self, name, order):
        x, ids = data(name, (1024, 4)), order(sorted_ids(1024, 8, True))

        def call(x):
            op, options = operator(name), {"segments": segments_of(ids, 8)}
            beside = tr.normalize(op, x, apply=lambda r, _: r, **options)
            return tr.reduce(op, x, **options), tr.scan(op, x, reverse=True, exclusive=True, **options), beside

        result, largest = run_sharded(make_mesh(AxisType.Explicit, d=8), P("d"), call, x)
        scanned = expected_scan(name, x, ids, 8, reverse=True, exclusive=True)
        check(result, (expected_reduce(name, x, ids, 8), scanned, expected_beside(name, x, ids, 8)))
        assert largest <= 8 * 10 * 4

    @pytest.mark.parametrize(
        ("axis_type", "spec"), [(AxisType.Explicit, P("d")), (AxisType.Explicit, P(None, "d")), (AxisType.Auto, P("d"))]
    )
    def test_gradients(self, axis_type, spec):
        x, ids = samples.values((64, 8)), sorted_ids(64, 8, True)

        def loss(x):
            options = {"segments": segments_of(ids, 8)}
            return (
                tr.norm(x, initial=jnp.zeros((8, 1)), **options).sum()
                + tr.normalize("sum", x, apply=lambda r, _: r, **options).sum()
            )

        with np.errstate(all="ignore"):
            slopes = x / expected_beside("norm", x, ids, 8).value + expected_beside("count", x, ids, 8).value
        expected = np.where(((ids >= 0) & (ids < 8))[:, None], slopes, 0)
        check(run_sharded(make_mesh(axis_type, d=8), spec, jax.grad(loss), x)[0], near(expected, magnitude=64.0))

    def test_axis_name_joins_the_segments_of_the_devices(self):
        x, ids = data("argmax", (256,)), shuffled(sorted_ids(256, 5))

        @jax.shard_map(in_specs=P("d"), out_specs=P())
        def call(x, ids):
            return tr.reduce(("argmax", "var"), x, segments=tr.Segments.from_ids(ids, 5), axis_name="d")

        result, _ = run_sharded(make_mesh(AxisType.Explicit, d=8), P("d"), call, x, ids)
        check(result, (expected_reduce("argmax", x, ids, 5), expected_reduce("var", x, ids, 5)))

    @pytest.mark.parametrize("n", [20, 200])
    def test_export_with_a_symbolic_length(self, n):
        def call(x, lengths):
            segments = tr.Segments.from_lengths(lengths)
            return tr.var(x, segments=segments), tr.cumsum(x, segments=segments)

        types = (
            jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32),
            jax.ShapeDtypeStruct((3,), np.int32),
        )
        x, lengths = samples.values((n, 2)), np.int32([4, 0, n - 4])
        ids = np.repeat(np.arange(3), lengths)
        result = jax.export.export(jax.jit(call), platforms=["cpu", "cuda"])(*types).call(x, lengths)
        check(result, (expected_reduce("var", x, ids, 3), expected_scan("sum", x, ids, 3)))

    @pytest.mark.parametrize("order", [np.asarray, shuffled], ids=["sorted", "unsorted"])
    def test_export_with_a_symbolic_number_of_ids(self, order):
        def call(x, ids):
            return tr.max(x, segments=tr.Segments.from_ids(ids, 6, sorted=order is np.asarray))

        shape = jax.export.symbolic_shape("n")
        types = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.float32, np.int32))
        x, ids = samples.values((50,)), order(sorted_ids(50, 6))
        check(jax.export.export(jax.jit(call))(*types).call(x, ids), expected_reduce("max", x, ids, 6))


@pytest.mark.xla
def test_lengths_may_be_a_list_of_traced_numbers():
    total = jax.jit(lambda a, b: tr.sum(np.float32([1, 2, 4, 8]), segments=tr.Segments.from_lengths([a, 0, b])))
    check(total(1, 3), exactly([1, 0, 14]))


@pytest.mark.xla
@pytest.mark.parametrize(
    ("build", "options", "error", "words"),
    [
        (lambda: tr.Segments.from_offsets([0, 3, 2]), {}, ValueError, "decrease"),
        (lambda: tr.Segments.from_offsets([0, 5]), {}, ValueError, "past the end of axis 0"),
        (lambda: tr.Segments.from_lengths([3, 2]), {}, ValueError, "past the end of axis 0"),
        (lambda: tr.Segments.from_lengths([-1]), {}, ValueError, "negative"),
        (lambda: tr.Segments.from_lengths([2**32 + 1, 2]), {}, ValueError, "more than int32 can hold"),
        (lambda: tr.Segments.from_ids(np.ones(4), 2), {}, TypeError, "`ids` must be integers"),
        (lambda: tr.Segments.from_ids([0, 1], 2), {}, ValueError, "2 ids, but axis 0 has length 4"),
        (lambda: tr.Segments.from_ids([1, 0, 0, 0], 2, sorted=True), {}, ValueError, "ids decrease"),
        (lambda: tr.Segments.from_lengths([4]), {"tile": 2}, ValueError, "cannot both"),
        (lambda: tr.Segments.from_lengths([4]), {"axis": (0, 1)}, ValueError, "one axis"),
        (lambda: np.zeros(4, int), {}, TypeError, "must be a Segments"),
    ],
)
def test_errors(build, options, error, words):
    with pytest.raises(error, match=words):
        tr.sum(np.ones((4, 2)), segments=build(), **options)
