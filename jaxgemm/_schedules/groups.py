"""Small computations on group sizes that run on the device ahead of a product.

On a GPU they cost what their launches cost. An all-pairs comparison is a single launch where
a scan or a sort is several, so it is used until the pairs become too many.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MAX_PAIRS = 1 << 22
_WINDOW = 32


def group_bounds(sizes: jax.Array, rows: int, groups: int, offset: jax.Array | int = 0) -> jax.Array:
    """Turns `sizes [..., all]` into `bounds [..., groups + 1]` for the groups from `offset` on.

    Group `g` owns rows `bounds[g]` up to `bounds[g + 1]`. Whatever the input, the bounds rise
    and stay within [0, rows]: a negative size counts as zero, rows past the end are cut off,
    and a group that `sizes` does not list is empty.
    """
    listed = sizes.shape[-1]
    sizes = clip_to_int32(sizes, 0, rows)
    before = clip_to_int32(jnp.asarray(offset), -groups, listed) + jnp.arange(groups + 1, dtype=jnp.int32)

    if sizes.size * groups <= _MAX_PAIRS and listed * rows < 2**31:
        sums = _sum_where(jnp.arange(listed) < before[:, None], sizes[..., None, :])
        return jnp.minimum(sums, rows)
    # The sum saturates, so that it cannot wrap.
    ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes, axis=-1)
    return jnp.where(before > 0, ends[..., jnp.clip(before - 1, 0, listed - 1)], 0)


def _sum_where(mask: jax.Array, values: jax.Array) -> jax.Array:
    """Sums the last axis as uint32. XLA would hand a signed sum to Triton, which compiles slowly."""
    return jnp.sum(jnp.where(mask, values.astype(jnp.uint32), 0), axis=-1, dtype=jnp.uint32).astype(jnp.int32)


def clip_to_int32(x: jax.Array, low: int, high: int) -> jax.Array:
    """Clips integers of any width and sign to an int32 range."""
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(x, max(low, limits.min), np.asarray(min(high, limits.max), x.dtype)).astype(jnp.int32)


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for indices that are not negative, which spares XLA their wrapping."""
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def count_up_to(rising: jax.Array, values: jax.Array) -> jax.Array:
    """For each of `values`, how many of `rising` are no greater."""
    if rising.size * values.size <= _MAX_PAIRS or rising.size <= _WINDOW:
        return _sum_where(rising <= values[:, None], jnp.ones_like(rising))
    # A binary search would be a loop of many launches. This finds each value's window, and then counts in that.
    windows = jnp.pad(rising, (0, -rising.size % _WINDOW), mode="edge").reshape(-1, _WINDOW)
    found = count_up_to(windows[1:, 0], values)
    inside = _sum_where(take(windows, found) <= values[:, None], jnp.ones(_WINDOW, jnp.int32))
    return jnp.minimum(found * _WINDOW + inside, rising.size)


def group_of_rows(bounds: jax.Array, rows: int) -> jax.Array:
    """For `bounds [..., groups + 1]`, each row's group as `[..., rows]`; `groups` if it has none."""
    search = jnp.vectorize(lambda b: count_up_to(b, jnp.arange(rows, dtype=b.dtype)), signature="(g)->(r)")
    group = search(bounds) - 1
    return jnp.where(group < 0, bounds.shape[-1] - 1, group)


def live_rows(bounds: jax.Array, rows: int) -> jax.Array:
    """For `bounds [..., groups + 1]`, whether each row is in some group, as `[..., rows]`."""
    row = lax.broadcasted_iota(jnp.int32, (*bounds.shape[:-1], rows), bounds.ndim - 1)
    return (bounds[..., :1] <= row) & (row < bounds[..., -1:])


def largest_first(sizes: jax.Array) -> jax.Array:
    """The groups by falling size, and ties in order."""
    if sizes.size**2 > _MAX_PAIRS:
        return jnp.argsort(-sizes).astype(jnp.int32)
    ids = jnp.arange(sizes.size, dtype=jnp.int32)
    earlier = (sizes > sizes[:, None]) | ((sizes == sizes[:, None]) & (ids < ids[:, None]))
    return _sum_where(_sum_where(earlier, jnp.ones_like(ids)) == ids[:, None], ids)
