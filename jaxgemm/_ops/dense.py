"""Dense products."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._fused.stage import RESIDUAL_NAME
from jaxgemm._ops import arguments, fusing
from jaxgemm._ops.fusing import Epilogue
from jaxgemm._planning.planner import Backend
from jaxgemm._product.primitive import product
from jaxgemm._product.spec import DotDimensions, Labels, Spec, within


def matmul(
    a: ArrayLike,
    b: ArrayLike,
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
      b: `[..., K, N]`, or `[..., N, K]` with `trans_b`, or a vector `[K]`.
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
    a, b = arguments.as_array("a", a), arguments.as_array("b", b)
    static = arguments.static_options(precision, out_dtype, backend, config)
    transposes = bool(trans_a), bool(trans_b), bool(trans_out)
    if asked := fusing.request(epilogue, operands, in_place, residual_name):
        spec, *factors = matmul_spec(jnp.asarray(a), jnp.asarray(b), *transposes)
        return fusing.apply(spec, static, asked, factors)
    return _matmul(a, b, transposes, static)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _matmul(a: jax.Array, b: jax.Array, transposes: Sequence[bool], static: arguments.StaticOptions) -> jax.Array:
    spec, a, b = matmul_spec(a, b, *transposes)
    static = static._replace(out_dtype=fusing.result_dtype(static, a, b))
    return product(spec, arguments.resolve_options(static, a, b), a, b)


def matmul_spec(
    a: jax.Array, b: jax.Array, trans_a: bool, trans_b: bool, trans_out: bool = False
) -> tuple[Spec, jax.Array, jax.Array]:
    """Labels the axes of `a @ b`, and drops the batch axes that broadcast."""
    if not (a.ndim and b.ndim):
        raise ValueError(f"a and b must have at least one axis, got shapes {a.shape} and {b.shape}")
    batch_rank = max(a.ndim, b.ndim, 2) - 2
    m, n, k = range(batch_rank, batch_rank + 3)

    def label(x: jax.Array, matrix: Labels) -> Labels:
        return (*range(batch_rank), *matrix)[-x.ndim :] if x.ndim > 1 else (k,)

    a_labels, b_labels = label(a, (k, m) if trans_a else (m, k)), label(b, (n, k) if trans_b else (k, n))
    a_sizes, b_sizes = dict(zip(a_labels, a.shape, strict=True)), dict(zip(b_labels, b.shape, strict=True))
    came = f"a of shape {a.shape} (trans_a={trans_a}) and b of shape {b.shape} (trans_b={trans_b})"
    if a_sizes[k] != b_sizes[k]:
        raise ValueError(f"a and b must have the same K, got {a_sizes[k]} and {b_sizes[k]} from {came}")
    for axis in range(batch_rank):
        if axis in a_sizes and axis in b_sizes and a_sizes[axis] != b_sizes[axis]:
            if 1 not in (a_sizes[axis], b_sizes[axis]):
                raise ValueError(f"the batch axes of a and b must broadcast, got {came}")
            del (a_sizes if a_sizes[axis] == 1 else b_sizes)[axis]  # The batch shares this operand.

    def squeeze(x: jax.Array, labels: Labels, kept: dict[int, int]) -> jax.Array:
        return lax.squeeze(x, [axis for axis, name in enumerate(labels) if name not in kept])

    out = within((*range(batch_rank), *((n, m) if trans_out else (m, n))), (*a_sizes, *b_sizes))
    return Spec(tuple(a_sizes), tuple(b_sizes), out), squeeze(a, a_labels, a_sizes), squeeze(b, b_labels, b_sizes)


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
