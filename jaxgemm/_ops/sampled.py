"""Only some blocks of a dense product."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._ops import arguments, fusing
from jaxgemm._ops.block_sparse import BlockSparse
from jaxgemm._ops.factors import Factors
from jaxgemm._planning.planner import Backend
from jaxgemm._product.primitive import product


def sampled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    pattern: BlockSparse,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> BlockSparse:
    """Computes the blocks of `a @ b` that `pattern` stores, and no others.

    Args:
      a: As in `matmul`, like `b` and the keywords, but not a vector.
      pattern: Has the product's shape. The values of its blocks are not read.

    Returns:
      `pattern` with those blocks, stacked along the product's batch axes. Its spare capacity is zero.

    >>> pattern = jaxgemm.BlockSparse.from_dense(jnp.eye(2), (1, 1))
    >>> jaxgemm.sampled_matmul(jnp.ones((2, 3)), jnp.ones((3, 2)), pattern).todense().tolist()
    [[3.0, 0.0], [0.0, 3.0]]
    """
    if not isinstance(pattern, BlockSparse):
        raise TypeError(f"pattern must be a BlockSparse, got {type(pattern).__name__}")
    a, b = arguments.as_array("a", a), arguments.as_array("b", b)
    static = arguments.static_options(precision, out_dtype, backend, config)
    return _sampled_matmul(a, b, pattern, bool(trans_a), bool(trans_b), static)


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _sampled_matmul(
    a: jax.Array, b: jax.Array, pattern: BlockSparse, trans_a: bool, trans_b: bool, static: arguments.StaticOptions
) -> BlockSparse:
    if min(a.ndim, b.ndim) < 2 or (a.shape[-2 + trans_a], b.shape[-1 - trans_b]) != pattern.shape:
        raise ValueError(
            f"a and b must be matrices whose product has the pattern's shape {pattern.shape}, got a of shape "
            f"{a.shape} (trans_a={trans_a}) and b of shape {b.shape} (trans_b={trans_b})"
        )
    indices, indptr = pattern.indices, pattern.indptr
    if indices.ndim > 1:  # Each matrix of the result then has a pattern of its own.
        stack = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2], indices.shape[:-1])
        a = jnp.broadcast_to(a, stack + a.shape[-2:])
        indices, indptr = (jnp.broadcast_to(x, stack + x.shape[-1:]) for x in (indices, indptr))
    factors = Factors.of(a, b, trans_a, trans_b).sampled(pattern, indices.shape[:-1])
    static = static._replace(out_dtype=fusing.result_dtype(static, a, b))
    blocks = product(factors.spec, arguments.resolve_options(static, a, b), *factors.arrays, *factors.pattern)
    return BlockSparse.tree_unflatten(pattern.shape, (blocks, indices, indptr))
