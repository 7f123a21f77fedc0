"""One use of a primitive, and the rules that all the primitives share."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_tilereduce._primitives import lowering, partitioning
from jax_tilereduce._primitives.choice import Backend, Rival
from jax_tilereduce._primitives.tangents import Tangents
from jax_tilereduce._tracing.inline import any_tracer
from jax_tilereduce._tracing.varying import vary, varying_axes
from pallas_kernels.core.arrays import Arrays, Shape
from pallas_kernels.core.elements import Elements, Operands, broadcast_source
from pallas_kernels.core.grouping import Tiles
from pallas_kernels.core.promotion import standard_promotion


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(abc.ABC):
    """The static part of an operation. Calling it binds its primitive."""

    grouping: Tiles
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
    def asked(self) -> str:
        """The back end for this call itself, where `backend` is also that of its derivatives."""
        return self.backend

    def agreed_axes(self, output: int) -> tuple[Any, ...]:
        """The mesh axes along which every device gets the same such output."""
        return ()

    def shape(self, operands: Operands) -> Shape:
        """Of the elements. Under `vmap`, a kept axis may have its length from an operand that belongs to the groups."""

        def on_kept_axes(x: Any) -> Shape:
            return tuple(n if length == 1 else 1 for n, length in zip(x.shape, self.grouping.lengths, strict=False))

        return jnp.broadcast_shapes(operands.elements.shape, *map(on_kept_axes, jax.tree.leaves(operands[1:])))

    def extent(self, operands: Operands) -> Shape:
        """The part of `shape` that the elements have to be read over."""
        return self.shape(operands)

    @property
    def plain(self) -> Self:
        """The call whose derivatives this one has."""
        return self

    @property
    def last_batch_axis(self) -> int:
        """An element's own axes must stay last."""
        return self.grouping.rank

    def with_batch_axis(self, axis: int) -> Self:
        return dataclasses.replace(self, grouping=self.grouping.with_axis(axis, 1))

    @abc.abstractmethod
    def outputs(self, operands: Operands) -> Sequence[jax.ShapeDtypeStruct]:
        """All have the operands' rank, but for a last axis that interleaves several numbers."""

    @abc.abstractmethod
    def compute(self, operands: Operands, backend: Backend) -> Arrays: ...

    @abc.abstractmethod
    def obstacle(self, operands: Operands) -> str | None:
        """Why the kernels cannot run this operation, apart from its shapes and dtypes."""

    @abc.abstractmethod
    def rival(self, shape: Shape) -> Rival:
        """How XLA would run it."""

    @abc.abstractmethod
    def jvp(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        """The first of the elements' arrays has their whole shape."""

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        """The cotangents of the operands that `linear` marks. Those hold zeros in `operands`."""
        raise TypeError(f"{self.name} is not linear, so it cannot be transposed")


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnames=("call", "tree"))
    def compiled(*args: jax.Array, call: Call, tree: Any) -> Any:
        # Having found one, `jax.debug_nans` calls this again without `jit`, to learn which operation made it.
        if not any_tracer(args):
            raise FloatingPointError(f"invalid value (nan or inf) encountered in {call.name}")
        return primitive.bind(*args, call=call, tree=tree)

    primitive.def_impl(jax.disable_jit(False)(compiled))
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    lowering.register(primitive, lowering.lower_call)
    return primitive


@standard_promotion()
def _abstract_eval(*avals: Any, call: Call, tree: Any) -> list[Any]:
    outputs = call.outputs(tree.unflatten(avals))
    return [partitioning.output_type(avals, y, call.grouping.rank, call.agreed_axes(i)) for i, y in enumerate(outputs)]


@standard_promotion()
def _batch(axis_data: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, tree: Any) -> Any:
    """The batch becomes one more kept axis, placed where the largest operand has it already."""
    if all(dim is None for dim in dims):
        return (outputs := call(tree.unflatten(args))), [None] * len(outputs)
    batched = [i for i in range(len(tree.unflatten(args).elements.sources)) if dims[i] is not None]
    known = (i for i in batched if isinstance(args[i].size, int))
    axis: Any = dims[max(known, key=lambda i: args[i].size, default=batched[0])] if batched else 0
    axis = min(axis, call.last_batch_axis)
    operands = tree.unflatten(
        jnp.expand_dims(x, axis) if dim is None else jnp.moveaxis(x, dim, axis)
        for x, dim in zip(args, dims, strict=True)
    )
    outputs = call.with_batch_axis(axis)(operands)
    return outputs, [axis] * len(outputs)


@standard_promotion()
def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call, tree: Any) -> Any:
    def rule(operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        shape = call.shape(operands)
        outputs, derivatives = call.plain.jvp(*(_with_whole_shape(x, shape) for x in (operands, tangents)))
        return outputs if call.plain is call else call(operands), derivatives

    given = tree.unflatten(None if isinstance(t, ad.Zero) or t.dtype == jax.float0 else t for t in tangents)
    with jax.debug_nans(False):  # The rules hold NaN constants, which under `disable_jit` would count as results.
        outputs, derivatives = partitioning.over_sharded_batch(call.grouping.rank, rule, tree.unflatten(primals), given)
    return outputs, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None else t for y, t in zip(outputs, derivatives, strict=True)
    ]


def _with_whole_shape(operands: Operands, shape: Shape) -> Operands:
    first, *others = operands.elements.arrays
    return operands._replace(elements=Elements((broadcast_source(first, shape), *others), operands.elements.where))


@standard_promotion()
def _transpose(cotangents: Sequence[Any], *args: Any, call: Call, tree: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, args))
    operands = tree.unflatten(ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in args)
    results = call.transpose(operands, tuple(map(ad.instantiate_zeros, cotangents)), tree.unflatten(linear))
    results = results._replace(bounds=(None,) * len(operands.bounds))
    return [x if wanted else None for x, wanted in zip(tree.flatten_up_to(results), linear, strict=True)]
