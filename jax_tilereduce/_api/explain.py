"""Says what would run each operation of a function, and why."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.backend
from jax.extend.core import Jaxpr, jaxprs_in_params

from jax_tilereduce._primitives.backends import choose
from jax_tilereduce._primitives.call import Call
from jax_tilereduce._primitives.partitioning import automatic_devices


class Decision(NamedTuple):
    """What runs one reduction, scan or top-k."""

    operation: str
    """Such as `"sum"`, `"scan of max"` or `"top_k"`."""
    shape: tuple[int, ...]
    """Of the elements on one device, with any `vmap` axes."""
    backend: str
    """`"pallas"`, `"xla"` or `"interpret"`."""
    reason: str
    """Why XLA runs it, or the kernels' plan."""

    def __str__(self) -> str:
        return f"{self.operation} over {self.shape} runs on {self.backend}: {self.reason}"


class Explanation(tuple[Decision, ...]):
    """The decisions in the order of the program. It prints one on each line."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no jax_tilereduce operation"


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What would run each operation in `jax.jit(fn)(*args, **kwargs)`, and why. Nothing is run.

    The arguments may be `jax.ShapeDtypeStruct`s. A `backend` that cannot run raises as it would then.
    """
    closed = jax.make_jaxpr(fn)(*args, **kwargs)
    arrays = [x for x in jax.tree.leaves((args, kwargs, closed.consts)) if not isinstance(x, jax.core.Tracer)]
    shardings = [s for x in arrays if (s := getattr(x, "sharding", None)) is not None]
    devices = max([jax.sharding.get_abstract_mesh().size, 1, *(s.num_devices for s in shardings)])
    placed = [next(iter(x.devices())) for x in arrays if isinstance(x, jax.Array) and x.committed]
    cuda = (placed[0] if placed else jax.extend.backend.get_default_device()).platform == "gpu"
    return Explanation(_decisions(closed.jaxpr, cuda, devices))


def _decisions(jaxpr: Jaxpr, cuda: bool, devices: int) -> Iterator[Decision]:
    for eqn in jaxpr.eqns:
        if isinstance(call := eqn.params.get("call"), Call):
            avals: list[Any] = [var.aval for var in eqn.invars]
            operands, output = eqn.params["tree"].unflatten(avals), eqn.outvars[0].aval
            choice = choose(call, operands, cuda, automatic_devices(output.sharding.mesh, devices))  # type: ignore[attr-defined]
            yield Decision(call.name, operands.shape, choice.backend, choice.reason)
        for inner in jaxprs_in_params(eqn.params):
            yield from _decisions(inner, cuda, devices)
