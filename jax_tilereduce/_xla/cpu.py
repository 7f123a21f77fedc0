"""Rewrites that win on a CPU, each beside the condition under which it does."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._xla.group import XlaGroup
from pallas_kernels.algebra import OR, Monoid

_DROPS_NAN = jax.__version_info__ < (0, 12, 1)


class CpuGroup(XlaGroup):
    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        result = super().reduce(monoid, x, dtype)
        if _DROPS_NAN and self.axes and monoid.combine in (lax.max, lax.min) and jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.where(super().reduce(OR, x != x), np.nan, result)
        return result
