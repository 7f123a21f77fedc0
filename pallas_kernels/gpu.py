"""The GPU that kernels are planned for, and what rules them out before anything is traced."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

THREADS = 128
"""In a block: one warpgroup, which Pallas calls a thread."""
WARP = 32

_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = frozenset(jnp.dtype(name) for name in ("bool", *_FLOATS, *_INTEGERS))


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Where kernels run. The interpreter follows an H100's plans."""

    cores: int = 132
    interpret: bool = False

    @classmethod
    def of(cls, device: Any) -> "Gpu":
        return cls(device.core_count)


def version_obstacle() -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    return None


def device_obstacle(device: Any) -> str | None:
    major, _, _ = getattr(device, "compute_capability", "").partition(".")
    if not major.isdigit():
        return f"the default device, {device.device_kind}, is not an NVIDIA GPU"
    if int(major) < 8:
        return f"the kernels need an Ampere GPU or later, and this is a {device.device_kind}"
    return None


def dtype_obstacle(dtype: np.dtype) -> str | None:
    return None if dtype in DTYPES else f"the kernels do not handle {dtype}"
