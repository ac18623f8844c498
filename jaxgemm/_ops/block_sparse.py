"""A matrix that stores only some of its blocks."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jaxgemm._backends.hopper.limits import MAX_EXTENT
from jaxgemm._core.integers import cdiv
from jaxgemm._ops import arguments
from jaxgemm._product.blocked import places_of
from jaxgemm._product.options import standard_promotion, sum_dtype
from jaxgemm._product.sharding import replicated
from jaxgemm._schedules.groups import clip_to_int32, group_bounds

Direction = Literal["row", "column"]
_LEAVES = "blocks", "indices", "indptr"


@jax.tree_util.register_pytree_with_keys_class
class BlockSparse:
    """A matrix in SciPy's BSR layout, as a pytree whose pattern may be traced.

    Block row `i` owns the blocks from `indptr[i]` up to `indptr[i + 1]`, in any order, and two at one
    place add up. Blocks from `indptr[-1]` on are spare capacity. Those, and the parts of blocks that
    reach past the matrix, are ignored whatever they hold.

    Attributes:
      blocks: `[..., capacity, block_rows, block_cols]`. Leading axes stack matrices.
      indices: `[capacity]`, each block's column, counted in blocks.
      indptr: One more integer than there are block rows. Like `indices`, it may have the leading axes too.
      shape: The rows and columns of one matrix, which the blocks need not divide.

    >>> a = jaxgemm.BlockSparse(jnp.ones((1, 1, 2)), jnp.array([1]), jnp.array([0, 0, 1]), shape=(2, 3))
    >>> a.todense().tolist()
    [[0.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """

    blocks: jax.Array
    indices: jax.Array
    indptr: jax.Array
    shape: tuple[int, int]

    __array_ufunc__ = None  # NumPy then leaves `@` to this class.

    def __init__(self, blocks: ArrayLike, indices: ArrayLike, indptr: ArrayLike, *, shape: Sequence[int]) -> None:
        pattern = arguments.as_integers("indices", indices), arguments.as_integers("indptr", indptr)
        self.blocks, self.shape = jnp.asarray(arguments.as_array("blocks", blocks)), _pair("shape", shape, least=0)
        self.indices, self.indptr = map(jnp.asarray, pattern)
        self._check_arrays()
        if not any(isinstance(x, jax.core.Tracer) for x in pattern):
            _check_pattern(np.asarray(pattern[0]), np.asarray(pattern[1]), self.grid[1])

    @classmethod
    def from_dense(cls, x: ArrayLike, block_shape: Sequence[int], *, max_blocks: int | None = None) -> "BlockSparse":
        """Stores the blocks of the matrix `x` that are not all zero. `max_blocks` is as in `from_mask`."""
        x, block_shape = _matrix("x", x), _pair("block_shape", block_shape)
        with jax.ensure_compile_time_eval():
            mask = (_cut(x, block_shape) != jnp.zeros((), x.dtype)).any((2, 3))
        return cls.from_mask(x, mask, block_shape=block_shape, max_blocks=max_blocks)

    @classmethod
    @standard_promotion()
    def from_mask(
        cls,
        x: ArrayLike,
        block_mask: ArrayLike,
        *,
        block_shape: Sequence[int] | None = None,
        max_blocks: int | None = None,
    ) -> "BlockSparse":
        """Stores the blocks of the matrix `x` for which `block_mask` is true.

        Args:
          x: `[M, K]`.
          block_mask: A value for each block.
          block_shape: Needed only if the blocks do not divide `x`.
          max_blocks: The capacity, which a traced mask needs. More blocks than that raise. If the mask is
            traced, they leave `indptr[-1]` above it, and make floating-point blocks and their gradient NaN.
        """
        x, mask = _matrix("x", x), _matrix("block_mask", block_mask)
        if block_shape is None:
            block_shape = [max(size // max(count, 1), 1) for size, count in zip(x.shape, mask.shape, strict=True)]
            if tuple(map(operator.mul, block_shape, mask.shape)) != x.shape:
                raise ValueError(f"block_mask of shape {mask.shape} does not divide x of {x.shape}: pass block_shape")
        blocks = _cut(x, _pair("block_shape", block_shape))
        if blocks.shape[:2] != mask.shape:
            raise ValueError(f"block_mask must have a value for each of {blocks.shape[:2]} blocks, got {mask.shape}")
        capacity = _capacity(mask, max_blocks)
        if not mask.size:
            spare = jnp.zeros((capacity, *blocks.shape[2:]), x.dtype)
            return cls(spare, np.zeros(capacity, int), np.zeros(len(mask) + 1, int), shape=x.shape)
        with jax.ensure_compile_time_eval():
            rows, cols = jnp.nonzero(mask, size=capacity)
            ends = jnp.pad(jnp.cumsum(jnp.count_nonzero(mask, axis=1)), (1, 0))
            pattern = [own.astype(jnp.int32) for own in (cols, ends)]
        stored = jnp.where(jnp.arange(capacity)[:, None, None] < ends[-1], blocks[rows, cols], jnp.zeros((), x.dtype))
        if isinstance(mask, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact):
            fits = ends[-1] <= capacity
            stored = jnp.where(fits, stored, stored * jnp.where(fits, 1, np.nan).astype(x.dtype))
        return cls(stored, *pattern, shape=x.shape)

    @classmethod
    def from_scipy(cls, matrix: Any, block_shape: Sequence[int] | None = None) -> "BlockSparse":
        """Takes a sparse matrix in any format. The blocks are by default its own, or else of SciPy's choosing."""
        if not scipy.sparse.issparse(matrix) or matrix.ndim != 2:
            raise TypeError(f"matrix must be a SciPy sparse matrix with two axes, got {matrix!r}")
        shape = matrix.shape
        if block_shape is not None:
            block_shape, matrix = _pair("block_shape", block_shape), matrix.tocsr(copy=True)
            matrix.resize(_rounded_up(shape, block_shape))
        matrix = matrix.tobsr(block_shape)
        return cls(matrix.data, matrix.indices, matrix.indptr, shape=shape)

    @classmethod
    def from_gebsr(
        cls,
        values: ArrayLike,
        col_ind: ArrayLike,
        row_ptr: ArrayLike,
        *,
        shape: Sequence[int],
        block_shape: Sequence[int],
        direction: Direction = "row",
        index_base: int = 0,
    ) -> "BlockSparse":
        """Takes rocSPARSE's or cuSPARSE's arrays. `direction` is the order of each block's `values`."""
        (rows, cols), by_columns = _pair("block_shape", block_shape), _is_by_columns(direction, index_base)
        values, col_ind = arguments.as_array("values", values), arguments.as_integers("col_ind", col_ind)
        if np.size(values) != col_ind.size * rows * cols:
            raise ValueError(f"values must hold {col_ind.size} blocks of {rows} x {cols}, got {np.size(values)} values")
        blocks = values.reshape(-1, cols, rows).mT if by_columns else values.reshape(-1, rows, cols)
        with jax.ensure_compile_time_eval():
            pattern = [x.astype(np.int32) - index_base for x in (col_ind, arguments.as_integers("row_ptr", row_ptr))]
        try:
            return cls(blocks, *pattern, shape=shape)
        except ValueError as error:
            raise ValueError(
                f"with indices = col_ind - {index_base} and indptr = row_ptr - {index_base}: {error}"
            ) from None

    @property
    def dtype(self) -> np.dtype:
        return self.blocks.dtype

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.blocks.shape[-2:]

    @property
    def grid(self) -> tuple[int, ...]:
        """How many block rows and block columns there are."""
        return tuple(map(cdiv, self.shape, self.block_shape))

    def with_blocks(self, blocks: ArrayLike) -> "BlockSparse":
        """The same pattern with other values."""
        other = self.tree_unflatten(self.shape, (jnp.asarray(arguments.as_array("blocks", blocks)), *self._pattern))
        if other.blocks.shape[-3:] != self.blocks.shape[-3:]:
            raise ValueError(f"blocks must end in the axes {self.blocks.shape[-3:]}, got shape {other.blocks.shape}")
        other._check_arrays()
        return other

    @standard_promotion()
    def todense(self) -> jax.Array:
        """`[..., M, K]`."""
        grid, wide = self.grid, sum_dtype(self.dtype, self.dtype)

        def scatter(blocks: jax.Array, places: jax.Array) -> jax.Array:
            whole = jnp.zeros((*grid, *self.block_shape), wide).at[*places.T].add(blocks.astype(wide), mode="drop")
            return whole.swapaxes(1, 2).reshape(_rounded_up(self.shape, self.block_shape))

        whole = jnp.vectorize(scatter, signature="(n,r,c),(n,two)->(m,k)")(replicated(self.blocks), self._places())
        return whole[..., : self.shape[0], : self.shape[1]].astype(self.dtype)

    def to_scipy(self) -> Any:
        """A `bsr_array`, or a `csr_array` if the blocks overhang. Dtypes that SciPy lacks get 32 bits."""
        matrix = self._padded_scipy()
        return matrix if matrix.shape == self.shape else matrix.tocsr()[: self.shape[0], : self.shape[1]]

    def to_gebsr(self, *, direction: Direction = "row", index_base: int = 0) -> tuple[np.ndarray, ...]:
        """`values`, `col_ind` and `row_ptr` for `from_gebsr`, with each row's blocks sorted and distinct."""
        by_columns, matrix = _is_by_columns(direction, index_base), self._padded_scipy()
        matrix.sum_duplicates()
        values = (matrix.data.swapaxes(1, 2) if by_columns else matrix.data).astype(self.dtype).ravel()
        return values, matrix.indices + index_base, matrix.indptr + index_base

    @standard_promotion()
    def safe_pattern(self) -> jax.Array:
        """`indptr` and then `indices` in one array, within range. An ignored block's column is just past the grid."""
        self._check_arrays()
        capacity, (down, across) = self.indices.shape[-1], self.grid
        bounds = group_bounds(jnp.diff(clip_to_int32(replicated(self.indptr), 0, capacity)), capacity, down)
        cols = clip_to_int32(replicated(self.indices), -1, across)
        return jnp.concatenate([bounds, jnp.where(cols < 0, across, cols)], -1)

    def _places(self) -> jax.Array:
        """Each block's row and column in the grid, as `[..., capacity, 2]`."""
        return jnp.stack(places_of(self.safe_pattern(), self.grid[0]), -1)

    def _check_arrays(self) -> None:
        """Raises if the arrays do not fit together, as they may not after a `jax.tree.map`."""
        shape = self.blocks.shape
        if len(shape) < 3 or 0 in shape[-2:]:
            raise ValueError(f"blocks must be [..., capacity, rows, cols] with no empty block, got shape {shape}")
        if not all(jnp.issubdtype(x.dtype, jnp.integer) for x in self._pattern):
            raise TypeError(
                f"indices and indptr must hold integers, got {self.indices.dtype} and {self.indptr.dtype}: to change "
                "only the values, or to use a gradient as a matrix, call the original's with_blocks"
            )
        lengths, came = (shape[-3], self.grid[0] + 1), tuple(x.shape for x in self._pattern)
        if came not in [tuple((*stack, length) for length in lengths) for stack in ((), shape[:-3])]:
            raise ValueError(
                f"for a {self.shape} matrix with blocks of shape {shape}, indices and indptr must have lengths "
                f"{lengths}, and no other axes or both those of the stack, got shapes {came[0]} and {came[1]}"
            )

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[int, int]]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES], self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, int], leaves: Sequence[Any]) -> "BlockSparse":
        """Checks nothing, since JAX puts all kinds of objects in place of the arrays."""
        self = object.__new__(cls)
        (self.blocks, self.indices, self.indptr), self.shape = leaves, shape
        return self

    def __matmul__(self, other: Any) -> jax.Array:
        from jaxgemm._ops.dense import matmul  # Which imports this module.

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        from jaxgemm._ops.dense import matmul

        return matmul(other, self)

    def __repr__(self) -> str:
        blocks = jax.typeof(self.blocks).str_short() if isinstance(self.blocks, jax.Array) else self.blocks
        return f"BlockSparse(shape={self.shape}, blocks={blocks})"

    @property
    def _pattern(self) -> tuple[jax.Array, jax.Array]:
        return self.indices, self.indptr

    def _padded_scipy(self) -> Any:
        if self.blocks.ndim > 3:
            raise ValueError(f"only one matrix can be converted, got a stack of shape {self.blocks.shape[:-3]}")
        (blocks, indices, indptr), places = map(np.array, jax.tree.leaves(self)), np.asarray(self._places())
        _check_pattern(indices, indptr, self.grid[1])
        rows, cols = (places[:, i, None] * n + np.arange(n) < self.shape[i] for i, n in enumerate(self.block_shape))
        blocks[~(rows[:, :, None] & cols[:, None])] = 0
        is_foreign = self.dtype.kind == "V" or self.dtype == np.float16
        dtype = sum_dtype(self.dtype, self.dtype) if is_foreign else self.dtype
        arrays = blocks[: indptr[-1]].astype(dtype), indices[: indptr[-1]], indptr
        return scipy.sparse.bsr_array(arrays, _rounded_up(self.shape, self.block_shape), blocksize=self.block_shape)


def _pair(name: str, given: Any, least: int = 1) -> tuple[int, int]:
    try:
        first, second = map(operator.index, given)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be two static integers, got {given!r}") from error
    if not all(least <= size <= MAX_EXTENT for size in (first, second)):
        raise ValueError(f"{name} must be two integers from {least} to {MAX_EXTENT}, got {given!r}")
    return first, second


def _matrix(name: str, x: Any) -> Any:
    if np.ndim(x := arguments.as_array(name, x)) != 2:
        raise ValueError(f"{name} must have two axes, got shape {np.shape(x)}")
    with jax.ensure_compile_time_eval():
        return replicated(jnp.asarray(x))


def _rounded_up(shape: Sequence[int], block_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size + -size % block for size, block in zip(shape, block_shape, strict=True))


def _cut(x: jax.Array, block_shape: tuple[int, int]) -> jax.Array:
    """As `[block rows, block columns, rows, cols]`."""
    (m, k), (rows, cols) = _rounded_up(x.shape, block_shape), block_shape
    return (
        jnp.pad(x, ((0, m - x.shape[0]), (0, k - x.shape[1]))).reshape(m // rows, rows, k // cols, cols).swapaxes(1, 2)
    )


def _capacity(mask: jax.Array, max_blocks: Any) -> int:
    count = None if isinstance(mask, jax.core.Tracer) else int(np.count_nonzero(np.asarray(mask)))
    if max_blocks is None:
        if count is None:
            raise ValueError("max_blocks must be given where the pattern is traced, since shapes must be static")
        return count
    if not isinstance(max_blocks, int | np.integer) or max_blocks < (count or 0):
        raise ValueError(f"max_blocks must be a static integer of at least {count or 0}, got {max_blocks!r}")
    return int(max_blocks)


def _is_by_columns(direction: Any, index_base: Any) -> bool:
    if direction not in ("row", "column") or index_base not in (0, 1):
        raise ValueError(
            f"direction must be 'row' or 'column' and index_base 0 or 1, got {direction!r}, {index_base!r}"
        )
    return direction == "column"


def _check_pattern(indices: np.ndarray, indptr: np.ndarray, across: int) -> None:
    def refuse(name: str, x: np.ndarray, is_wrong: np.ndarray, expected: str) -> None:
        if is_wrong.any():
            place = np.argwhere(is_wrong)[0].tolist()
            raise ValueError(f"{name} must {expected}, but {name}{place} is {x[*place]}")

    capacity = indices.shape[-1]
    refuse("indptr", indptr, indptr[..., :1] != 0, "start at 0")
    refuse("indptr", indptr, indptr < np.maximum.accumulate(indptr, -1), "never fall")
    refuse("indptr", indptr, indptr > capacity, f"stay within the {capacity} blocks")
    is_outside = (np.arange(capacity) < indptr[..., -1:]) & ((indices < 0) | (indices >= across))
    refuse("indices", indices, is_outside, f"be block columns from 0 to {across - 1}")
