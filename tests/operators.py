"""Custom operators that several test files use."""

import numpy as np
from reference import DIGEST_BASE

import jax_tilereduce as tr


def compose(first, then):
    """Composes two maps h -> a * h + b, each given as (a, b)."""
    return first[0] * then[0], first[1] * then[0] + then[1]


ADD = tr.Operator(lambda a, b: a + b, 0, commutative=True)
COMPOUND = tr.Operator(lambda a, b: a + b + a * b, 0, commutative=True)
RECURRENCE = tr.Operator(compose, (1, 0), finalize=lambda state: state[1])
# A polynomial hash of int32 values: exact, and changed by any element that is lost, repeated or out of order.
DIGEST = tr.Operator(compose, (1, 0), lift=lambda x: (np.int32(DIGEST_BASE), x), finalize=lambda state: state[1])
