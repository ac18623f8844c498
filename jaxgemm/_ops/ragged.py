"""Ragged products: one axis is cut into groups whose sizes live on the device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._backends.hopper.limits import MAX_EXTENT
from jaxgemm._core.config import Config
from jaxgemm._fused.stage import RESIDUAL_NAME
from jaxgemm._ops import arguments, fusing
from jaxgemm._ops.fusing import Epilogue
from jaxgemm._planning.planner import Backend
from jaxgemm._product.layout import spread
from jaxgemm._product.options import Options, standard_promotion
from jaxgemm._product.primitive import product
from jaxgemm._product.spec import GROUP, ROW, DotDimensions, Labels, Spec, without
from jaxgemm._schedules.groups import group_bounds, live_rows


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    trans_rhs: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[ArrayLike] = (),
    in_place: bool = False,
    residual_name: str = RESIDUAL_NAME,
    reduction_order: None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> Any:
    """Multiplies each group of rows by its own matrix. A drop-in for `jax.lax.ragged_dot`.

    Rows in no group come out as zeros, and their values reach no result and no gradient.

    Args:
      lhs: `[M, K]`, with the rows of each group together and the groups in order.
      rhs: `[G, K, N]`, or `[G, N, K]` with `trans_rhs`.
      group_sizes: `[G]` integers. A negative size counts as zero, and rows past M are cut off.
      precision: As in `jax.lax`.
      preferred_element_type: The result's dtype.
      group_offset: An integer of shape `()` or `(1,)`, which may be traced. `group_sizes` then
        lists all groups, and `rhs` holds the G of them from this one on.
      out_sharding: The result's sharding on an explicit mesh.
      trans_rhs: Multiply by the transposes of the matrices, without copying them.
      epilogue: As in `matmul`, like `in_place`, `residual_name`, `backend` and `config`. Rows in no
        group stay zero, and take no part in its reductions.
      operands: As in `matmul`. One of shape `[G, N]` or `[G, 1]` has a value per group, and the
        epilogue sees each row's own. Where M equals G, write `[G, 1, N]` or `[1, M, N]`.
      reduction_order: Must be `None`.

    Returns:
      `[M, N]`, or what `epilogue` returns.

    >>> weights = jnp.array([[[2.0]], [[3.0]]])
    >>> jaxgemm.ragged_dot(jnp.ones((4, 1)), weights, jnp.array([1, 2])).ravel().tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    lhs, rhs = arguments.as_array("lhs", lhs), arguments.as_array("rhs", rhs)
    if np.ndim(lhs) != 2 or np.ndim(rhs) != 3:
        expected = "[G, N, K]" if trans_rhs else "[G, K, N]"
        raise ValueError(f"lhs must be [M, K] and rhs {expected}, got shapes {np.shape(lhs)} and {np.shape(rhs)}")
    return ragged_dot_general(
        lhs,
        rhs,
        group_sizes,
        _TRANSPOSED_RHS if trans_rhs else _PLAIN,
        precision,
        preferred_element_type,
        group_offset,
        out_sharding,
        epilogue=epilogue,
        operands=operands,
        in_place=in_place,
        residual_name=residual_name,
        reduction_order=reduction_order,
        backend=backend,
        config=config,
    )


_PLAIN = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
_TRANSPOSED_RHS = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    num_groups: int | None = None,
    epilogue: Epilogue | None = None,
    operands: Sequence[ArrayLike] = (),
    in_place: bool = False,
    residual_name: str = RESIDUAL_NAME,
    reduction_order: None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> Any:
    """A drop-in for `jax.lax.ragged_dot_general`, with the rules and options of `ragged_dot`.

    `[M, K] x [G, K, N]`, `[M, K] x [G, N, K]` and `[M, K] x [M, N] -> [G, K, N]` run without a
    copy in 16 bits. Other layouts are transposed first.

    Args:
      num_groups: Where `rhs` has no group axis, how many groups to compute from `group_offset`
        on. By default, as many as `group_sizes` lists.

    >>> numbers = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    >>> x = jnp.ones((4, 1))
    >>> jaxgemm.ragged_dot_general(x, x, jnp.array([1, 0, 2]), numbers).ravel().tolist()
    [1.0, 0.0, 2.0]
    """
    arguments.refuse_reduction_order(reduction_order)
    numbers = ragged_dot_dimension_numbers
    if not isinstance(numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(f"ragged_dot_dimension_numbers must be a jax.lax.RaggedDotDimensionNumbers, got {numbers!r}")
    if num_groups is not None and not (isinstance(num_groups, int | np.integer) and num_groups >= 0):
        raise ValueError(f"num_groups must be a static integer that is not negative, got {num_groups!r}")
    asked = fusing.request(epilogue, operands, in_place, residual_name)
    return (_ragged_dot_general if asked else _cached_ragged_dot_general)(
        arguments.as_array("lhs", lhs),
        arguments.as_array("rhs", rhs),
        arguments.as_integers("group_sizes", group_sizes),
        None if group_offset is None else arguments.as_integers("group_offset", group_offset),
        numbers,
        num_groups,
        out_sharding,
        arguments.static_options(precision, preferred_element_type, backend, config),
        asked,
    )


def _ragged_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    numbers: lax.RaggedDotDimensionNumbers,
    num_groups: int | None,
    out_sharding: Any,
    static: arguments.StaticOptions,
    asked: fusing.Request | None,
) -> Any:
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    dimensions = arguments.dot_dimensions(numbers.dot_dimension_numbers)
    spec = arguments.dot_spec(lhs, rhs, dimensions)
    axis, group_axis = _ragged_axes(numbers, spec, lhs, rhs)
    if any(map(jax.export.is_symbolic_dim, (lhs.shape[axis], *sizes.shape))):
        raise TypeError(f"ragged products need static shapes, got lhs {lhs.shape} and group_sizes {sizes.shape}")
    if lhs.shape[axis] > MAX_EXTENT:
        raise ValueError(f"the ragged axis of lhs may have at most {MAX_EXTENT} rows, got {lhs.shape[axis]}")
    outer = _outer_axes(spec, dimensions, axis, lhs, sizes)
    groups = _count_groups(sizes, offset, None if group_axis is None else rhs.shape[group_axis], num_groups)
    bounds = _bounds(sizes, offset, lhs.shape[axis], groups)

    spec = dataclasses.replace(spec, bounds=outer)
    if group_axis is not None:
        group = spec.rhs[group_axis]
        spec = dataclasses.replace(spec, out=without(spec.out, (group,))).renamed({axis: ROW, group: GROUP})
    elif axis not in spec.out:
        spec = dataclasses.replace(spec, out=(GROUP, *spec.out)).renamed({axis: ROW})
    elif asked:
        raise ValueError("epilogue needs a ragged axis that is not a batch axis")
    else:
        return _ragged_batch(spec, arguments.resolve_options(static, lhs, rhs), lhs, rhs, bounds, axis, out_sharding)
    if not asked:
        return product(spec, arguments.resolve_options(static, lhs, rhs), lhs, rhs, bounds, out_sharding=out_sharding)
    results = fusing.apply(spec, static, asked, [lhs, rhs], [bounds])
    if out_sharding is None:
        return results
    shape = tuple(map(spec.sizes([lhs.shape, rhs.shape, bounds.shape]).get, spec.out))
    return jax.tree.map(lambda x: jax.reshard(x, out_sharding) if x.shape == shape else x, results)


_cached_ragged_dot_general = jax.jit(_ragged_dot_general, static_argnums=(4, 5, 6, 7), inline=True)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _bounds(sizes: jax.Array, offset: jax.Array | None, rows: int, groups: int) -> jax.Array:
    with standard_promotion():
        return group_bounds(sizes, rows, groups, 0 if offset is None else offset.reshape(()))


def _ragged_axes(numbers: Any, spec: Spec, lhs: jax.Array, rhs: jax.Array) -> tuple[int, int | None]:
    """The ragged axis of `lhs`, and the group axis of `rhs` if it must have one."""
    ragged, grouped = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    if len(ragged) != 1 or ragged[0] not in spec.lhs:
        raise ValueError(f"lhs_ragged_dimensions must name one axis of lhs with shape {lhs.shape}, got {ragged}")
    if ragged[0] in spec.rhs:
        if grouped:
            raise ValueError(
                f"rhs_group_dimensions must be empty for a ragged contracting or batch axis, got {grouped}"
            )
        return ragged[0], None
    if len(grouped) != 1 or grouped[0] not in range(rhs.ndim) or spec.rhs[grouped[0]] in spec.lhs:
        raise ValueError(
            f"rhs_group_dimensions must name one axis of rhs with shape {rhs.shape} that is neither "
            f"contracting nor batch, got {grouped}"
        )
    return ragged[0], grouped[0]


def _outer_axes(spec: Spec, dimensions: DotDimensions, axis: int, lhs: jax.Array, sizes: jax.Array) -> Labels:
    """The axes of `lhs` that the leading axes of `sizes` stand for, by lax's rule."""
    (summed, _), (batch, _) = dimensions
    order = batch + (summed if axis in summed else without(spec.lhs, spec.rhs))
    outer = order[: order.index(axis)]
    leading = tuple(lhs.shape[i] for i in outer)
    if sizes.ndim == 0 or sizes.shape[:-1] not in ((), leading):
        batched = f" or {[*leading, 'G']}".replace("'", "") if leading else ""
        raise ValueError(f"group_sizes must have shape [G]{batched}, got {sizes.shape}")
    return outer if sizes.ndim > 1 else ()


def _count_groups(sizes: jax.Array, offset: jax.Array | None, in_rhs: int | None, requested: int | None) -> int:
    listed = sizes.shape[-1]
    if in_rhs is not None and requested not in (None, in_rhs):
        raise ValueError(f"num_groups must match the {in_rhs} groups of rhs, got {requested}")
    groups = next(count for count in (in_rhs, requested, listed) if count is not None)
    if offset is None and groups != listed:
        raise ValueError(f"group_sizes must list exactly {groups} groups unless group_offset is given, got {listed}")
    if groups > listed:
        raise ValueError(f"group_sizes must list at least the {groups} local groups, got {listed}")
    if offset is not None and offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must have shape () or (1,), got {offset.shape}")
    return int(groups)


def _ragged_batch(
    spec: Spec, options: Options, lhs: jax.Array, rhs: jax.Array, bounds: jax.Array, axis: int, out_sharding: Any
) -> jax.Array:
    """Along a batch axis, groups only decide which elements are live."""
    live = live_rows(bounds, lhs.shape[axis])

    def keep_live(x: jax.Array, own: Labels) -> jax.Array:
        return jnp.where(spread(live, (*spec.bounds, axis), own, x.shape), x, jnp.zeros((), x.dtype))

    dense = dataclasses.replace(spec, bounds=())
    out = product(dense, options, keep_live(lhs, spec.lhs), keep_live(rhs, spec.rhs), out_sharding=out_sharding)
    return keep_live(out, spec.out)
