"""One use of a primitive, and the rules that all three primitives share."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_tilereduce._operators.varying import vary, varying_axes
from jax_tilereduce._primitives import backends, partitioning
from jax_tilereduce._primitives.tangents import Tangents
from jax_tilereduce._xla.tiling import Target
from pallas_kernels.algebra import Arrays, Operands, Shape
from pallas_kernels.gpu import Gpu


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(abc.ABC):
    """The static part of an operation. Calling it binds its primitive."""

    backend: str

    primitive: ClassVar[Primitive]

    def __init_subclass__(cls, primitive: str | None = None) -> None:
        if primitive is not None:
            cls.primitive = _define(primitive)

    def __call__(self, operands: Operands) -> Arrays:
        leaves, tree = jax.tree.flatten(vary(operands, varying_axes(operands)))
        return tuple(self.primitive.bind(*leaves, call=self, tree=tree))

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """For `explain`."""

    @property
    @abc.abstractmethod
    def output_dtypes(self) -> tuple[np.dtype, ...]: ...

    @property
    def agreed_axes(self) -> tuple[Any, ...]:
        """The mesh axes along which every device gets the same outputs."""
        return ()

    @abc.abstractmethod
    def output_shape(self, shape: Shape) -> Shape: ...

    @abc.abstractmethod
    def with_batch_axis(self, axis: int) -> Self: ...

    @abc.abstractmethod
    def on_xla(self, operands: Operands, target: Target) -> Arrays: ...

    @abc.abstractmethod
    def on_gpu(self, operands: Operands, gpu: Gpu, launch: "backends.Launch") -> Arrays:
        """Runs the kernels. `launch` takes each stretch of the work that involves no other device."""

    @abc.abstractmethod
    def obstacle(self, operands: Operands) -> str | None:
        """Why the kernels cannot run this operation, apart from its shapes and dtypes."""

    @abc.abstractmethod
    def xla_advantage(self, operands: Operands) -> str | None:
        """Why XLA would be at least as fast."""

    @abc.abstractmethod
    def plan(self, operands: Operands, gpu: Gpu) -> str: ...

    @abc.abstractmethod
    def jvp(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]: ...

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        """The cotangents of the operands that `linear` marks. Those hold zeros in `operands`."""
        raise TypeError(f"{self.name} is not linear, so it cannot be transposed")


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnames=("call", "tree"))
    def compiled(*args: jax.Array, call: Call, tree: Any) -> Any:
        return primitive.bind(*args, call=call, tree=tree)

    primitive.def_impl(jax.disable_jit(False)(compiled))
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform)
    return primitive


def _abstract_eval(*avals: Any, call: Call, tree: Any) -> list[Any]:
    like = partitioning.output_type(avals, tree.unflatten(avals).shape, call.agreed_axes)
    return [like.update(shape=call.output_shape(like.shape), dtype=dtype) for dtype in call.output_dtypes]


def _lower(platform: str | None, context: Any, *args: Any, call: Call, tree: Any) -> Any:
    avals, devices = tree.unflatten(context.avals_in), getattr(context.module_context.axis_context, "num_devices", 1)
    output = context.avals_out[0]
    target = Target(platform == "cpu", partitioning.automatic_devices(output.sharding.mesh, devices))
    run = partitioning.on_each_shard(backends.implementation(call, avals, platform == "cuda", target), output)
    return mlir.lower_fun(lambda *leaves: run(tree.unflatten(leaves)), multiple_results=True)(context, *args)


def _batch(axis_data: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, tree: Any) -> Any:
    """The batch becomes one more kept axis, placed where the largest operand has it already."""
    if all(dim is None for dim in dims):
        return (outputs := call(tree.unflatten(args))), [None] * len(outputs)
    elementwise = range(len(tree.unflatten(args).elementwise))
    batched = [i for i in elementwise if dims[i] is not None]
    known = (i for i in batched if isinstance(args[i].size, int))
    axis: Any = dims[max(known, key=lambda i: args[i].size, default=batched[0])] if batched else 0
    operands = tree.unflatten(
        jnp.expand_dims(x, axis) if dim is None else jnp.moveaxis(x, dim, axis)
        for x, dim in zip(args, dims, strict=True)
    )
    if not batched:
        # A mask that hides nothing gives the elements the new axis without copying them.
        everything = jnp.ones((axis_data.size,) + (1,) * (len(operands.shape) - 1), bool)
        operands = operands._replace(where=everything if operands.where is None else operands.where & everything)
    outputs = call.with_batch_axis(axis)(operands)
    return outputs, [axis] * len(outputs)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call, tree: Any) -> Any:
    given = tree.unflatten(None if isinstance(t, ad.Zero) or t.dtype == jax.float0 else t for t in tangents)
    with jax.debug_nans(False):  # The rules hold NaN constants, which under `disable_jit` would count as results.
        outputs, derivatives = partitioning.over_sharded_batch(call.jvp, tree.unflatten(primals), given)
    return outputs, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None else t for y, t in zip(outputs, derivatives, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call, tree: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, args))
    operands = tree.unflatten(ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in args)
    results = call.transpose(operands, tuple(map(ad.instantiate_zeros, cotangents)), tree.unflatten(linear))
    return [x if wanted else None for x, wanted in zip(tree.flatten_up_to(results), linear, strict=True)]
