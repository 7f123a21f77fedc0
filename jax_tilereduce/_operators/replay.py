"""Runs a user's jaxpr again, on values of any mesh and any varying axes.

`eval_jaxpr` would hold it to the types that it was traced with, so every inner jaxpr is traced anew.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

from jax_tilereduce._operators.varying import typed, vary, varying_axes
from pallas_kernels.algebra import Arrays, select


def replay(program: Any, *args: Any) -> list[Any]:
    """Every result varies over all the axes that any argument does."""
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    axes = varying_axes(args)

    def read(atoms: Iterable[Any]) -> list[Any]:
        return vary([atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms], axes)

    for eqn in jaxpr.eqns:
        rule = _RULES.get(eqn.primitive.name, _primitive)
        values.update(zip(eqn.outvars, rule(eqn, *read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _primitive(eqn: Any, *args: Any) -> list[Any]:
    def retyped(key: str, param: Any) -> Any:
        if not isinstance(param, ClosedJaxpr):
            return None if key.endswith("sharding") else param
        inputs = (typed(x.shape, x.dtype, x.weak_type, varying_axes(args)) for x in param.in_avals)
        return jax.make_jaxpr(functools.partial(replay, param))(*inputs)

    return jax.tree.leaves(eqn.primitive.bind(*args, **{key: retyped(key, x) for key, x in eqn.params.items()}))


def _call(eqn: Any, *args: Any) -> list[Any]:
    return replay(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], *args)


def _cond(eqn: Any, index: jax.Array, *args: Any) -> list[Any]:
    """As a selection, which the kernels can run. A branch that is not taken passes no derivative."""
    results: Arrays = ()
    for number, branch in enumerate(eqn.params["branches"]):
        taken = index == number
        outputs = tuple(replay(branch, *select(taken, args, lax.stop_gradient(args))))
        results = select(taken, outputs, results) if number else outputs
    return list(results)


def _custom_jvp(eqn: Any, *args: Any) -> list[Any]:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        types = [var.aval for var in eqn.invars], [var.aval.to_tangent_aval() for var in eqn.invars]
        with eqn.ctx.manager:
            pushforward = jax.make_jaxpr(functools.partial(jax.jvp, _as_traced(eqn)))(*types)
        results = replay(pushforward, *primals, *tangents)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    call = jax.custom_jvp(lambda *args: _call(eqn, *args))
    call.defjvp(rule)
    return call(*args)


def _custom_vjp(eqn: Any, *args: Any) -> list[Any]:
    def backward(primals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        types = [var.aval for var in eqn.invars], [var.aval.to_tangent_aval() for var in eqn.outvars]
        with eqn.ctx.manager:
            pullback = jax.make_jaxpr(lambda xs, cts: jax.vjp(_as_traced(eqn), *xs)[1](cts))(*types)
        return tuple(replay(pullback, *primals, *cotangents))

    call = jax.custom_vjp(lambda *args: _call(eqn, *args))
    call.defvjp(lambda *args: (call(*args), args), backward)
    return call(*args)


def _as_traced(eqn: Any) -> Callable[..., list[Any]]:
    return lambda *args: list(eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params)))


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(("jit", "closed_call", "checkpoint", "remat2"), _call),
    **dict.fromkeys(("pvary", "reshard"), lambda _, *args: args),
    "cond": _cond,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
