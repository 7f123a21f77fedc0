"""The reference is the judge of every other test, so it is held to plain NumPy, to loops and to jnp here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from reference import check, exactly, near


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32, np.bool_], ids=samples.label)
def test_reductions_agree_with_jnp(name, dtype):
    x = samples.values((3, 9, 4), dtype)
    check(jax.jit(lambda x: getattr(jnp, name)(x, axis=1))(x), reference.reduce(name, x, 1))


def test_masked_logsumexp_agrees_with_jax():
    x, where = samples.normal((3, 9, 4)), samples.mask((9, 4))
    options = {"axis": (2, 1), "keepdims": True, "where": where}
    check(jax.nn.logsumexp(x, **options), reference.reduce("logsumexp", x, **options))


def test_tiles_by_hand():
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    assert reference.reduce("mean", x, tile=(2, 3)).value.tolist() == [[3.5, 6], [11, 13.5]]
    assert reference.reduce("argmax", x, (1, 0), tile=(3, 2)).value.tolist() == [[5, 4], [2, 1]]
    assert reference.reduce("sum", x, 1, tile=4, where=x < 9, initial=1).value.tolist() == [[7, 5], [27, 1], [1, 1]]


def test_scans_by_hand():
    x = np.arange(1, 6, dtype=np.float32)
    assert reference.scan("sum", x, tile=3, reverse=True).value.tolist() == [6, 5, 3, 9, 5]
    assert reference.scan("sum", x, tile=3, exclusive=True, initial=10).value.tolist() == [10, 11, 13, 10, 14]
    assert reference.scan("mean", x, where=x != 2).value.tolist() == [1, 1, 2, 8 / 3, 13 / 4]


def test_digest_agrees_with_a_loop():
    x, where = samples.values(50, np.int32), samples.mask(50)
    running = [0]
    for value, live in zip(x.tolist(), where, strict=True):
        running.append((running[-1] * reference.DIGEST_BASE + value) % 2**32 if live else running[-1])
    assert reference.scan("digest", x, where=where).value.view(np.uint32).tolist() == running[1:]
    assert reference.reduce("digest", x, where=where).value.view(np.uint32) == running[-1]


def test_top_k_agrees_with_lax():
    x = samples.tied((4, 30))
    check(tuple(jax.lax.top_k(x, 9)), reference.top_k(x, 9))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.float32(1.00001), near(1)),
        (np.float32(np.nan), near(1)),
        (np.float32(1), near(np.nan)),
        (np.float32(3e38), near(np.inf)),
        (np.float16(1), near(1)),
        (np.ones(1, np.float32), near(1)),
        (np.float16(2050), exactly(2048.5, np.float16)),
        (np.int32(2**24), exactly(2**24 + 1, np.int32)),
    ],
)
def test_check_refuses_a_wrong_answer(actual, expected):
    with pytest.raises(AssertionError):
        check(actual, expected)
