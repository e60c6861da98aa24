"""Importing this gives JAX 0.11 two functions that it has dropped, and PennyLane 0.45 calls."""

import jax
from jax.extend.core import concrete_or_error


def is_concrete(x):
    return not isinstance(x, jax.core.Tracer) or x.to_concrete_value() is not None


jax.core.concrete_or_error, jax.core.is_concrete = concrete_or_error, is_concrete
