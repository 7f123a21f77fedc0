"""Runs a per-thread body inside a Pallas kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.algebra import Arrays
from pallas_kernels.gpu import THREADS
from pallas_kernels.simt import lowering
from pallas_kernels.simt.interpreter import map_threads
from pallas_kernels.simt.memory import Memory
from pallas_kernels.simt.thread import Buffer, Thread, TracedThread

_READ_ONLY = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()


def launch(
    body: Callable[[Thread, jax.Array, Any, tuple[Buffer, ...]], None],
    inputs: Any,
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    blocks: int,
    name: str,
    interpret: bool,
) -> Arrays:
    """Calls `body(thread, block, inputs, outputs)` on every thread, with buffers in place of arrays."""
    arrays, tree = jax.tree.flatten(inputs)
    buffers = [Buffer(slot, x.shape, x.dtype) for slot, x in enumerate((*arrays, *outputs))]
    sources, targets = jax.tree.unflatten(tree, buffers[: len(arrays)]), tuple(buffers[len(arrays) :])

    def kernel(*refs: Any) -> None:
        block = lax.axis_index("block")
        run_threads(lambda thread: body(thread, block, sources, targets), refs, alone=True, interpret=interpret)

    def flat(x: Any) -> jax.ShapeDtypeStruct:
        # The interpreter's callbacks run on threads that do not see `enable_x64`.
        halved = interpret and x.dtype.itemsize == 8
        return jax.ShapeDtypeStruct((2 * x.size,), np.uint32) if halved else jax.ShapeDtypeStruct((x.size,), x.dtype)

    # Offsets beyond 2^32 need 64-bit integers even where the caller has them switched off.
    with jax.enable_x64(True):
        results = plgpu.kernel(
            kernel,
            out_type=list(map(flat, outputs)),
            grid=(blocks,),
            grid_names=("block",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        )(*(x.reshape(-1).view(flat(x).dtype) for x in arrays))
    return tuple(x.view(like.dtype).reshape(like.shape) for x, like in zip(results, outputs, strict=True))


def run_threads(body: Callable[[Thread], None], refs: Sequence[Any], *, alone: bool = False, interpret: bool) -> None:
    """Runs `body` on each thread of the calling warpgroup. Buffer slots count through `refs`.

    `body` may close over scalars. It is `alone` if the kernel does nothing else.
    """
    if interpret:
        return map_threads(body, refs)

    traced = jax.make_jaxpr(lambda index: body(TracedThread(index)))(jax.ShapeDtypeStruct((), jnp.uint32))
    scalars = [x for x in traced.consts if isinstance(x, jax.core.Tracer)]

    written = lowering.written_slots(traced.jaxpr)

    def emit(_: Any, refs: Sequence[Any], scratch: Sequence[Any], scalars: Sequence[mgpu.FragmentedArray]) -> None:
        memory = Memory(refs, set(range(len(refs))) - written if alone else set(), *scratch)
        registers = iter(scalars)
        consts = [
            next(registers).registers if isinstance(x, jax.core.Tracer) else lowering.constant(np.asarray(x))
            for x in traced.consts
        ]
        # Pallas cannot see these accesses, so it orders none of its own around them.
        if not alone:
            mgpu.warpgroup_barrier()
        lowering.lower(traced.jaxpr, consts, [lowering.registers(memory.thread)], memory)
        if not alone:
            mgpu.warpgroup_barrier()

    def call(*scratch: Any) -> None:
        types = (
            [plgpu.RefType() if slot in written else _READ_ONLY for slot in range(len(refs))],
            [plgpu.RefType()] * len(scratch),
            [plgpu.Layout.WG_SPLAT(())] * len(scalars),
        )
        plgpu.inline_mgpu(arg_types=types)(emit)(list(refs), list(scratch), scalars)

    if words := lowering.scratch_words(traced.jaxpr):
        pl.run_scoped(call, plgpu.SMEM((words * THREADS,), jnp.uint32))
    else:
        call()
