"""Chooses what runs an operation, and says why."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.extend.backend

from jax_tilereduce._primitives.host import on_host
from jax_tilereduce._xla.tiling import Target
from pallas_kernels.algebra import Arrays, Operands
from pallas_kernels.gpu import Gpu, device_obstacle, dtype_obstacle, version_obstacle

if TYPE_CHECKING:
    from jax_tilereduce._primitives.call import Call

BACKENDS = ("auto", "pallas", "xla", "interpret")

Launch = Callable[[Callable[[Operands], Arrays], Operands], Arrays]


class Choice(NamedTuple):
    backend: str
    reason: str
    gpu: Gpu | None = None


def choose(call: "Call", operands: Operands, cuda: bool, devices: int) -> Choice:
    """`operands` need only have shapes and dtypes. XLA partitions the program over `devices`."""
    if call.backend == "xla":
        return Choice("xla", 'backend="xla" was asked for')
    if 0 in operands.shape:
        return Choice("xla", "the input is empty")
    interpret = call.backend == "interpret"
    obstacle = (None if interpret else _placement_obstacle(cuda, devices)) or _kernel_obstacle(call, operands)
    if call.backend == "auto" and (reason := obstacle or call.xla_advantage(operands)):
        return Choice("xla", reason)
    if obstacle:
        raise ValueError(f'{call.name} cannot run with backend="{call.backend}": {obstacle}')
    gpu = Gpu(interpret=True) if interpret else Gpu.of(jax.extend.backend.get_default_device())
    return Choice("interpret" if interpret else "pallas", call.plan(operands, gpu), gpu)


def implementation(call: "Call", operands: Operands, cuda: bool, target: Target) -> Callable[[Operands], Arrays]:
    gpu = choose(call, operands, cuda, target.devices).gpu
    if gpu is None:
        return functools.partial(call.on_xla, target=target)
    return functools.partial(call.on_gpu, gpu=gpu, launch=on_host if gpu.interpret else _in_place)


def _placement_obstacle(cuda: bool, devices: int) -> str | None:
    if not cuda:
        return 'this is compiled for a CPU or TPU, and the kernels need CUDA (backend="interpret" runs them anywhere)'
    if devices > 1:
        return (
            f"XLA shards the program over {devices} devices automatically and would gather a kernel's input; "
            "use explicit mesh axes or shard_map to get the kernels"
        )
    return device_obstacle(jax.extend.backend.get_default_device())


def _kernel_obstacle(call: "Call", operands: Operands) -> str | None:
    if not all(isinstance(n, int) for n in operands.shape):
        return f"the shape {operands.shape} is symbolic"
    dtypes = [*(x.dtype for x in jax.tree.leaves(operands)), *call.output_dtypes]
    return version_obstacle() or next(filter(None, map(dtype_obstacle, dtypes)), None) or call.obstacle(operands)


def _in_place(kernels: Callable[[Operands], Arrays], operands: Operands) -> Arrays:
    return kernels(operands)
