"""Cross-entropy and top-k sampling over the bfloat16 logits of a language model's vocabulary."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_tilereduce as tr

TOKENS, VOCABULARY, K = 32, 128_256, 50


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # `dtype` gives a float32 result without a float32 copy of the logits.
    normalizer = tr.logsumexp(logits, axis=-1, dtype=jnp.float32)
    return jnp.mean(normalizer - logits[jnp.arange(TOKENS), targets])


def plain_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return -jnp.mean(jax.nn.log_softmax(logits.astype(jnp.float32))[jnp.arange(TOKENS), targets])


def draw(key: jax.Array, values: jax.Array, indices: jax.Array) -> jax.Array:
    return indices[jnp.arange(TOKENS), jax.random.categorical(key, values.astype(jnp.float32))]


def sample(key: jax.Array, logits: jax.Array, allowed: jax.Array) -> jax.Array:
    return draw(key, *tr.top_k(logits, K, where=allowed))


def plain_sample(key: jax.Array, logits: jax.Array, allowed: jax.Array) -> jax.Array:
    return draw(key, *jax.lax.top_k(jnp.where(allowed, logits.astype(jnp.float32), -jnp.inf), K))


def main() -> None:
    rng = np.random.default_rng(0)
    logits = jnp.asarray(3 * rng.standard_normal((TOKENS, VOCABULARY), np.float32), jnp.bfloat16)
    targets = jnp.asarray(rng.integers(VOCABULARY, size=TOKENS))
    allowed = jnp.asarray(rng.random(VOCABULARY) < 0.9)

    loss, gradient = jax.jit(jax.value_and_grad(cross_entropy))(logits, targets)
    plain_loss, plain_gradient = jax.jit(jax.value_and_grad(plain_cross_entropy))(logits, targets)
    np.testing.assert_allclose(loss, plain_loss, rtol=1e-5)
    np.testing.assert_allclose(gradient.astype(jnp.float32), plain_gradient.astype(jnp.float32), rtol=2**-6)
    print(f"cross-entropy over {VOCABULARY:,} words: {loss:.5f} with tr, {plain_loss:.5f} with jnp")

    key = jax.random.key(0)
    tokens = jax.jit(sample)(key, logits, allowed)
    np.testing.assert_array_equal(tokens, jax.jit(plain_sample)(key, logits, allowed))
    print(f"drawn from the {K} best allowed words, the same both ways: {tokens[:6].tolist()} ...")


if __name__ == "__main__":
    main()
