"""Rewrites that win on a CPU, each beside the condition under which it does."""

import jax

from jax_tilereduce._xla.group import XlaGroup


class CpuGroup(XlaGroup):
    drops_nan = jax.__version_info__ < (0, 12, 1)
