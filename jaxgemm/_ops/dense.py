"""`matmul` and `dot_general`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._fused.stage import RESIDUAL_NAME
from jaxgemm._ops import arguments, factors, fusing
from jaxgemm._ops.block_sparse import BlockSparse
from jaxgemm._ops.factors import Factors
from jaxgemm._ops.fusing import Epilogue
from jaxgemm._planning.planner import Backend
from jaxgemm._product.primitive import product
from jaxgemm._product.spec import DotDimensions


def matmul(
    a: ArrayLike | BlockSparse,
    b: ArrayLike | BlockSparse,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_out: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[ArrayLike] = (),
    in_place: bool = False,
    residual_name: str = RESIDUAL_NAME,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> Any:
    """Computes `a @ b`, broadcasting and promoting like `jnp.matmul`, or `epilogue(a @ b, *operands)`.

    Args:
      a: `[..., M, K]`, or `[..., K, M]` with `trans_a`, or a vector `[K]`.
      b: `[..., K, N]`, or `[..., N, K]` with `trans_b`, or a vector `[K]`. One of the two may be a `BlockSparse`.
      trans_a: Multiply by the transpose of `a`, without copying it.
      trans_b: The same for `b`.
      trans_out: Return the transpose of the product, without copying it.
      epilogue: An elementwise JAX function of the unrounded sums, which are float32 for 16-bit
        operands. It may capture arrays, return several, and return their sums, maxima and minima.
        Arrays that it leaves in the sums' dtype are rounded to `out_dtype`, and others keep theirs.
      operands: More arguments of `epilogue`. They broadcast against the output.
      in_place: Let a result overwrite the operand of its shape and dtype even where a donation
        cannot be seen, as in a loop's carry.
      residual_name: For remat policies, the name of what the epilogue's gradient saves.
      precision: As in `jax.lax`.
      out_dtype: The result's dtype. 16-bit operands are summed in float32 whatever it is.
      backend: `"hopper"` or `"xla"`, which then runs or raises. By default the faster one.
      config: The Hopper kernel's tiling for this product. Its gradients are planned apart.

    Returns:
      `[..., M, N]`, or what `epilogue` returns.

    >>> jaxgemm.matmul(jnp.ones((5, 2, 3)), jnp.ones((4, 3)), trans_b=True).shape
    (5, 2, 4)
    >>> jaxgemm.matmul(jnp.ones((1, 3)), jnp.ones((3, 2)), epilogue=jnp.add, operands=(jnp.arange(2.0),)).tolist()
    [[3.0, 4.0]]
    """
    a, b = factors.checked(a, b)
    static = arguments.static_options(precision, out_dtype, backend, config)
    transposes = bool(trans_a), bool(trans_b), bool(trans_out)
    asked = fusing.request(epilogue, operands, in_place, residual_name)
    return multiply(a, b, transposes, static, asked) if asked else _matmul(a, b, transposes, static)


def multiply(
    a: Any, b: Any, transposes: Sequence[bool], static: arguments.StaticOptions, asked: fusing.Request | None = None
) -> Any:
    """`matmul`, on arguments that have been checked."""
    spec, (a, b), pattern = Factors.of(a, b, *transposes)
    if asked:
        return fusing.apply(spec, static, asked, [a, b], pattern)
    static = static._replace(out_dtype=fusing.result_dtype(static, a, b))
    return product(spec, arguments.resolve_options(static, a, b), a, b, *pattern)


_matmul = jax.jit(multiply, static_argnums=(2, 3), inline=True)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`jax.lax.dot_general` with `matmul`'s `backend` and `config`. It fits Flax's `dot_general=`.

    >>> jaxgemm.dot_general(jnp.ones((5, 2, 3)), jnp.ones((3, 4)), (((2,), (0,)), ((), ()))).shape
    (5, 2, 4)
    """
    arguments.refuse_reduction_order(reduction_order)
    static = arguments.static_options(precision, preferred_element_type, backend, config)
    dimensions = arguments.dot_dimensions(dimension_numbers)
    return _dot_general(
        arguments.as_array("lhs", lhs), arguments.as_array("rhs", rhs), dimensions, out_sharding, static
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _dot_general(
    lhs: jax.Array, rhs: jax.Array, dimensions: DotDimensions, out_sharding: Any, static: arguments.StaticOptions
) -> jax.Array:
    spec = arguments.dot_spec(lhs, rhs, dimensions)
    return product(spec, arguments.resolve_options(static, lhs, rhs), lhs, rhs, out_sharding=out_sharding)
