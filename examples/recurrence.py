"""The recurrence h[t] = a * h[t - 1] + x[t] as a custom scan, with its decay `a` learnt by gradient descent."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_tilereduce as tr

Step = tuple[jax.Array, jax.Array]
Model = Callable[[jax.Array, jax.Array], jax.Array]


def compose(first: Step, second: Step) -> Step:
    """A step (a, b) is the function h -> a * h + b, and two in a row make another."""
    return first[0] * second[0], second[0] * first[1] + second[1]


RECURRENCE = tr.Operator(compose, identity=(1.0, 0.0), finalize=lambda step: step[1])


def scanned(decay: jax.Array, inputs: jax.Array) -> jax.Array:
    return tr.scan(RECURRENCE, decay, inputs, axis=0)  # `decay` broadcasts along time.


def looped(decay: jax.Array, inputs: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda h, x: (decay * h + x,) * 2, jnp.zeros_like(decay), inputs)[1]


@functools.partial(jax.jit, static_argnums=0)
def fit(model: Model, inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The learnt decays, and the loss at each step."""

    def loss(decay: jax.Array) -> jax.Array:
        return jnp.log(jnp.mean((model(decay, inputs) - targets) ** 2, axis=0)).sum()

    def step(decay: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(decay)
        return decay - 0.004 * gradient, value

    return jax.lax.scan(step, jnp.full(inputs.shape[1], 0.5), length=150)


def main() -> None:
    inputs, noise = jax.random.normal(jax.random.key(0), (2, 8192, 8))
    true_decay = jnp.linspace(0.1, 0.8, 8)
    targets = looped(true_decay, inputs) + 0.5 * noise

    decay, losses = fit(scanned, inputs, targets)
    plain_decay, plain_losses = fit(looped, inputs, targets)
    with np.printoptions(precision=3, floatmode="fixed"):
        print(f"true     {true_decay}\ntr.scan  {decay}\nlax.scan {plain_decay}")
    np.testing.assert_allclose(losses, plain_losses, atol=1e-3)
    np.testing.assert_allclose(decay, plain_decay, atol=1e-4)
    np.testing.assert_allclose(decay, true_decay, atol=0.02)


if __name__ == "__main__":
    main()
