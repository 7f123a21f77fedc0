"""`tr.explain`: what runs each reduction, and why."""

import re

import backends
import jax
import numpy as np
import pytest

import jax_tilereduce as tr

X = np.zeros((4, 50), np.float32)
LARGE = np.zeros((512, 1 << 15), np.float32)


def three_kinds(x):
    return tr.sum(x, axis=1), tr.cumsum(x[:2], axis=1), tr.top_k(x[:3], 2)


def test_one_record_for_each_call_in_order():
    records = tr.explain(three_kinds, X)
    assert isinstance(records, tuple)
    assert [(r.operation, r.shape) for r in records] == [("sum", (4, 50)), ("scan of sum", (2, 50)), ("top_k", (3, 50))]


def test_prints_as_text():
    records = tr.explain(three_kinds, X)
    for record in records:
        assert record.reason
        assert all(text in str(records) for text in (record.operation, record.backend, record.reason))


def test_leaves_its_arguments_on_their_devices():
    device = jax.devices("cpu")[0]
    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh([device], "d"), jax.P()))
    assert tr.explain(tr.sum, x) == tr.explain(tr.sum, x)
    assert x.devices() == {device}


def test_nothing_to_explain():
    assert tr.explain(lambda x: x.sum(), X) == ()


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        jax.value_and_grad,
        lambda fn: lambda x: jax.lax.map(fn, x),
        lambda fn: lambda x: jax.lax.cond(x[0, 0] > 0, fn, lambda x: x[0, 0], x),
        lambda fn: lambda x: jax.lax.while_loop(lambda x: fn(x) < 0, lambda x: x + 1, x),
    ],
    ids=["jit", "checkpoint", "grad", "scan", "cond", "while_loop"],
)
def test_looks_inside_transformations(wrap):
    assert [record.operation for record in tr.explain(wrap(tr.sum), X)] == ["sum"]


def test_a_named_backend_is_reported(backend):
    with jax.default_device(backend.device()):
        (record,) = tr.explain(lambda x: tr.var(x, backend=backend.name), X)
    assert record.backend == backend.name


@pytest.mark.usefixtures("on_cpu")
def test_auto_is_xla_on_a_cpu():
    (record,) = tr.explain(tr.var, LARGE)
    assert record.backend == "xla"
    assert re.search("CPU|GPU|CUDA", record.reason, re.IGNORECASE)


@backends.only("ptx", "gpu")
@pytest.mark.parametrize(
    ("fn", "runs_on", "why"),
    [
        (lambda x: tr.var(x, axis=1), "pallas", "."),
        (lambda x: tr.cumsum(x, axis=0), "pallas", "."),
        (lambda x: tr.top_k(x, 64), "pallas", "."),
        (lambda x: tr.var(x[0, :1023]), "xla", "too few"),
        (lambda x: tr.var(x[0, :1024]), "pallas", "."),
        (lambda x: tr.sum(x[:31]), "xla", "too few"),
        (lambda x: tr.sum(x[:32]), "pallas", "."),
        (lambda x: tr.sum(x.astype(np.complex64)), "xla", "complex"),
        (lambda x: tr.reduce("sum", x, map=jax.scipy.special.gammaln), "xla", "lgamma"),
    ],
    ids=["var", "cumsum", "top_k", "tiny var", "small var", "small sum", "large sum", "complex", "gammaln"],
)
def test_auto_on_a_gpu_gives_a_reason_to_leave_the_kernels(backend, fn, runs_on, why):
    with jax.default_device(backend.device()):
        (record,) = tr.explain(fn, LARGE)
    assert record.backend == runs_on
    assert re.search(why, record.reason)
