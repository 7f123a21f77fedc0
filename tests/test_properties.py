"""Seeded random combinations of shapes, axes, dtypes and options."""

import jax.numpy as jnp
import numpy as np
import samples
from conformance import ARITHMETIC, BITWISE, EXTREMES, LOGICAL, check_reduce, check_scan, check_top_k
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from test_normalize import check_normalize

EXAMPLES = {"xla": 80, "interpret": 5, "ptx": 20, "gpu": 30}
LENGTHS = (1, 2, 3, 5, 6, 7, 8, 17, 32, 33, 100, 128, 129, 515)
MOST_ELEMENTS = 4000
DTYPES = (np.float32, np.int32, jnp.bfloat16, np.float16, np.int8, np.uint16, np.bool_)


def for_examples(backend, cases, check):
    @settings(
        max_examples=EXAMPLES[backend.marker],
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking would compile hundreds of programs.
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def run(case):
        check(backend, **case)

    run()


def optional(strategy):
    return st.none() | strategy


@st.composite
def arrays(draw):
    shape = []
    for _ in range(draw(st.integers(1, 4))):
        shape.append(draw(st.sampled_from([n for n in LENGTHS if n * np.prod(shape) <= MOST_ELEMENTS])))
    make = draw(st.sampled_from([samples.values, samples.tied]))
    return make(tuple(draw(st.permutations(shape))), draw(st.sampled_from(DTYPES)), seed=draw(st.integers(0, 99)))


@st.composite
def masks(draw, x):
    shape = [draw(st.sampled_from([n, 1])) for n in x.shape[draw(st.integers(0, x.ndim - 1)) :]]
    return samples.mask(shape, draw(st.sampled_from([0.7, 0.1])))


def operators_for(x, names):
    if jnp.issubdtype(x.dtype, jnp.floating):
        # Whether a product with a zero in it overflows first depends on the order.
        return st.sampled_from(
            [name for name in names if name not in BITWISE and (name != "prod" or np.abs(x).max() < 5)]
        )
    ordered = ["digest"] if x.dtype == np.int32 else []
    return st.sampled_from(ordered + [name for name in names if name != "logsumexp"])


@st.composite
def reductions(draw):
    x = draw(arrays())
    axes = draw(st.lists(st.integers(-x.ndim, x.ndim - 1), min_size=1, unique_by=lambda a: a % x.ndim))
    tile = draw(optional(st.tuples(*[st.integers(1, min(x.shape[a] + 1, 40)) for a in axes])))
    return {
        "names": draw(operators_for(x, ARITHMETIC + EXTREMES + LOGICAL + BITWISE)),
        "x": x,
        "axis": tuple(axes),
        "tile": tile,
        "where": draw(optional(masks(x))),
        "keepdims": tile is None and draw(st.booleans()),
    }


@st.composite
def normalizations(draw):
    case = draw(reductions())
    return {"name": case.pop("names")} | {key: value for key, value in case.items() if key != "keepdims"}


@st.composite
def scans(draw):
    x = draw(arrays())
    return {
        "names": draw(operators_for(x, ("sum", "prod", "max", "min", "reduce_xor"))),
        "x": x,
        "axis": draw(st.integers(-x.ndim, x.ndim - 1)),
        "tile": draw(optional(st.integers(1, 40))),
        "where": draw(optional(masks(x))),
        "reverse": draw(st.booleans()),
        "exclusive": draw(st.booleans()),
    }


@st.composite
def selections(draw):
    x = draw(arrays())
    axis = draw(st.integers(-x.ndim, x.ndim - 1))
    return {
        "x": x,
        "k": draw(st.integers(1, min(x.shape[axis], 20))),
        "axis": axis,
        "where": draw(optional(masks(x))),
        "mode": draw(st.sampled_from(["largest", "smallest"])),
    }


def test_reductions(backend):
    for_examples(backend, reductions(), check_reduce)


def test_scans(backend):
    for_examples(backend, scans(), check_scan)


def test_top_k(backend):
    for_examples(backend, selections(), check_top_k)


def test_normalize(backend):
    for_examples(backend, normalizations(), check_normalize)
