"""Seeded NumPy inputs."""

import jax.numpy as jnp
import numpy as np


def values(shape, dtype=np.float32, seed=0):
    """Values that suit every operator: leaving out any one shows in the sum, and the product does not vanish."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype) == bool:
        return mask(shape, 0.5, seed)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        # A few dozen even factors would wrap any product to zero.
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True) | 1, dtype)
    spread = min(0.25, 8 / np.sqrt(np.prod(shape) + 1))
    return np.asarray(rng.choice([-1, 1], shape) * np.exp(spread * rng.standard_normal(shape))).astype(dtype)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def uniform(shape, low, high, seed=0):
    return low + (high - low) * np.random.default_rng(seed).random(shape, np.float32)


def tied(shape, dtype=np.float32, seed=0, levels=7):
    """Few distinct values, so that every extreme occurs many times."""
    return np.random.default_rng(seed).integers(0, levels, shape, np.int16).astype(dtype)


def mask(shape, density=0.7, seed=1):
    return np.asarray(np.random.default_rng(seed).random(shape, np.float32) < density)


def sprinkled(x, value, density, seed=2):
    return np.where(mask(x.shape, density, seed), np.array(value, x.dtype), x)


def label(parameter):
    """A readable test id for a shape, an axis, a dtype or a dict of options."""
    if isinstance(parameter, type):
        return np.dtype(parameter).name
    if isinstance(parameter, dict):
        return ",".join(f"{key}={label(value)}" for key, value in parameter.items()) or "defaults"
    return str(parameter).replace(" ", "").replace("'", "")
