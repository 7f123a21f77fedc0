"""Values and derivatives where rounding, cancellation or a special number could silently spoil them."""

import itertools

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import samples
from reference import check, exactly, near

import jax_tilereduce as tr

pytestmark = backends.compiled


class TestComputedNarrowFloats:
    """Inside `jit`, XLA may keep a computed bfloat16 value in float32 for some of its readers."""

    X = (30 * samples.normal((64, 1000))).astype(jnp.bfloat16)
    SCALE = jnp.bfloat16(1.3)

    def gradient(self, backend, fn):
        def of_scaled(x):
            return jax.grad(lambda y: fn(y, axis=1, backend=backend.name).sum())(x * self.SCALE)

        return np.asarray(backend.run(of_scaled, self.X), np.float64)

    @pytest.mark.parametrize("name", ["max", "min", "maxabs", "logsumexp"])
    def test_each_row_shares_out_a_whole_gradient(self, backend, name):
        check(
            np.abs(self.gradient(backend, getattr(tr, name))).sum(1).astype(jnp.bfloat16),
            near(np.ones(64), jnp.bfloat16),
        )

    def test_logsumexp_of_huge_values(self, backend):
        x = np.full(4, -1e9, jnp.bfloat16)
        result = backend.run(lambda x: tr.logsumexp(x * self.SCALE, backend=backend.name), x)
        check(result, reference.reduce("logsumexp", x * np.asarray(self.SCALE)))

    def test_indices(self, backend):
        def indices(x):
            x = x * self.SCALE
            return tr.argmax(x, 1, backend=backend.name), tr.top_k(x, 8, backend=backend.name)[1]

        rounded = self.X * np.asarray(self.SCALE)
        check(backend.run(indices, self.X), (reference.reduce("argmax", rounded, 1), reference.top_k(rounded, 8)[1]))


@pytest.mark.parametrize(
    "x", [[1e-10, 1.3, 1.7], [-1.3, 1e-20, 1.7, 0], [1e-6, -1e-6, 3], [1e-10, 1e-5, 2, 1e8], [0, 0, 1e-9]], ids=str
)
def test_the_hessian_of_prod_beside_small_elements(backend, x):
    x = np.float32(x)
    hessian = np.zeros((x.size, x.size))
    for i, j in itertools.permutations(range(x.size), 2):
        hessian[i, j] = np.delete(x, [i, j]).prod(dtype=np.float64)

    def both_modes(x):
        gradient = jax.grad(lambda x: tr.prod(x[1:], initial=x[0], backend=backend.name))
        return jax.jacfwd(gradient)(x), jax.jacrev(gradient)(x)

    check(backend.run(both_modes, x), (near(hessian, magnitude=np.abs(hessian).max(1, keepdims=True)),) * 2)


@pytest.mark.parametrize("value", [1.1e30, np.finfo(np.float32).min])
def test_a_huge_constant_has_no_spread(backend, value):
    def spread(x):
        return jax.value_and_grad(lambda x: tr.std(x, backend=backend.name))(x)

    check(backend.run(spread, np.full(40_000, value, np.float32)), (exactly(0), exactly(np.zeros(40_000))))


@pytest.mark.parametrize("position", [0, 700, -1])
def test_an_infinity_reaches_a_streamed_mean(backend, position):
    def mean(x):
        first = tr.reduce("moments", x[0], backend=backend.name)
        return tr.reduce("moments", x[1], initial=first, backend=backend.name).mean

    x = samples.normal((2, 1000))
    x.flat[position] = np.inf
    check(backend.run(mean, x), exactly(np.inf))


def test_a_negative_initial_counts_by_its_size_in_maxabs(backend):
    check(
        backend.run(lambda x: tr.maxabs(x, initial=-x[0] * 5, backend=backend.name), np.int32([1, 2])),
        exactly(5, np.uint32),
    )


def test_the_gradient_of_maxabs_of_complex_numbers(backend):
    gradient = backend.run(jax.grad(tr.maxabs), np.complex64([1 + 1j, 3 - 4j, 0, 5j]))
    np.testing.assert_allclose(gradient, [0, 0.3 + 0.4j, 0, -0.5j], rtol=1e-6)
