"""What a caller asks of a product besides its operands."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.config import Config
from jaxgemm._core.problem import Blocking, Precision
from jaxgemm._planning.planner import Backend

# Part of jit's cache key, so a jitted function notices a change.
INTERPRETING = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: np.dtype
    precision: Precision
    backend: Backend | None
    config: Config | None
    interpret: bool
    may_round: bool = False  # See `Problem`, as for the rest.
    skips_dead_rows: bool = False
    blocking: Blocking | None = None  # With one, the second factor is gathered.


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Shields index arithmetic from the caller's strict modes, which are about the caller's arrays."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def sum_dtype(lhs: np.dtype, rhs: np.dtype) -> np.dtype:
    """What an epilogue receives: the operands' common dtype, widened to at least 32 bits."""
    wide = [x if x.itemsize >= 4 else jnp.float32 if jnp.issubdtype(x, jnp.floating) else jnp.int32 for x in (lhs, rhs)]
    with standard_promotion():
        return jnp.result_type(*wide)


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Makes the CPU stand in for an H100, running the Pallas kernels in their interpreter.

    Products are planned as for an H100, and a data race in a kernel raises. It is meant for
    tests at small sizes, and needs JAX 0.11 or later. Code compiled for a GPU is not affected.

    >>> x = jnp.ones((8, 64), jnp.bfloat16)
    >>> with jaxgemm.interpret():
    ...     float(jaxgemm.matmul(x, x, trans_b=True, backend="hopper")[0, 0])
    64.0
    """
    with INTERPRETING(True):
        yield
