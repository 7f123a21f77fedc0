"""Trains one small network twice, with tr's pooling, normalisation and loss and with jnp's, and compares the losses.

Needs flax, optax and scikit-learn. The data is scikit-learn's copy of "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jax_tilereduce as tr

STEPS, BATCH, TRAINING_IMAGES = 150, 128, 1500


class Reductions(NamedTuple):
    pool: Callable[[jax.Array], jax.Array]
    mean_and_variance: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    logsumexp: Callable[..., jax.Array]


OURS = Reductions(
    pool=lambda x: tr.max(x, axis=(1, 2), tile=2),
    mean_and_variance=lambda x: tr.reduce(("mean", "var"), x, axis=-1, keepdims=True),
    logsumexp=tr.logsumexp,
)
PLAIN = Reductions(
    pool=lambda x: x.reshape(len(x), 4, 2, 4, 2, -1).max((2, 4)),
    mean_and_variance=lambda x: (x.mean(-1, keepdims=True), x.var(-1, keepdims=True)),
    logsumexp=jax.nn.logsumexp,
)


class Classifier(nn.Module):
    reductions: Reductions

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        features = self.reductions.pool(nn.gelu(nn.Conv(16, (3, 3))(images))).reshape(len(images), -1)
        mean, variance = self.reductions.mean_and_variance(features)
        return nn.Dense(10)((features - mean) * jax.lax.rsqrt(variance + 1e-5))


def train(reductions: Reductions, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, float]:
    """The loss at each step, and the accuracy on the images that were held out."""
    model, optimizer = Classifier(reductions), optax.sgd(0.02, momentum=0.9)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply(params, images[batch])
        return jnp.mean(reductions.logsumexp(logits, axis=-1) - logits[jnp.arange(BATCH), labels[batch]])

    def step(carry: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(params, updates), state), value

    params = jax.jit(model.init)(jax.random.key(0), images[:1])
    batches = jax.random.randint(jax.random.key(1), (STEPS, BATCH), 0, TRAINING_IMAGES)
    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    guesses = jax.jit(model.apply)(params, images[TRAINING_IMAGES:]).argmax(-1)
    return losses, float(jnp.mean(guesses == labels[TRAINING_IMAGES:]))


def main() -> None:
    digits = load_digits()
    images, labels = jnp.asarray(digits.images[..., None] / 16), jnp.asarray(digits.target)
    # A GPU's default matrix precision would let the two runs drift apart.
    with jax.default_matmul_precision("highest"):
        losses, accuracy = train(OURS, images, labels)
        plain_losses, plain_accuracy = train(PLAIN, images, labels)

    print("step        tr       jnp")
    for i in range(0, STEPS, 25):
        print(f"{i:4} {losses[i]:9.5f} {plain_losses[i]:9.5f}")
    print(f"held-out accuracy: {accuracy:.1%} with tr, {plain_accuracy:.1%} with jnp")
    np.testing.assert_allclose(losses, plain_losses, atol=2e-3)
    assert accuracy > 0.85


if __name__ == "__main__":
    main()
