"""A product with a block-sparse matrix, as a ragged one with gathered rows.

Each block row is a group, and each stored block stands for a run of rows, which it picks from
one dense array. A sparse operand then makes a ragged K, and a sparse result a ragged M. For the
transposed product, the groups are the block columns.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._backends.hopper.limits import MAX_EXTENT
from jaxgemm._core.gathered import Gathered
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Blocking
from jaxgemm._product.layout import Folding, folded, unfolded
from jaxgemm._product.options import Options
from jaxgemm._product.spec import BLOCK, BLOCKS, GROUP, MATRIX, ROW, Labels, Spec, within, without
from jaxgemm._schedules.groups import count_up_to, group_of_rows, largest_first, take

_MAX_ROWS = MAX_EXTENT // 4  # A kernel may pad them to four times as many.
_HEIGHT, _FREE = 0, 1  # The ragged product's labels for a group's rows, and for all that the dense arrays share.


class Walk(NamedTuple):
    """The stored blocks of all matrices, by group."""

    order: jax.Array | None  # None if that is how they are stored.
    bounds: jax.Array
    tokens: jax.Array  # `[blocks, run]`, and -1 for a row outside the matrix.
    lines: jax.Array  # Each block's place along the grouped axis.


@dataclasses.dataclass(frozen=True)
class Blocked:
    """Of the two dense arrays, one is cut into groups: the result, or else the operand with the matrix's rows."""

    spec: Spec
    sizes: dict[int, int]

    @classmethod
    def of(cls, spec: Spec, avals: Sequence[Any]) -> "Blocked":
        self = cls(spec, spec.sizes([aval.shape for aval in avals]))
        source = self._size(self._source_rows)
        if max(self._rows, source, self._groups * self._height) > _MAX_ROWS:
            raise ValueError(
                f"a block-sparse product takes at most {_MAX_ROWS} rows or columns in all its matrices, and as "
                f"many in all their stored blocks, got operands of shapes {avals[0].shape} and {avals[1].shape}"
            )
        return self

    @property
    def ragged(self) -> Spec:
        """Its rhs is the dense array that is gathered."""
        arrays = (ROW, _HEIGHT), (GROUP, _HEIGHT, _FREE)
        lhs, out = arrays[::-1] if self._is_sampled else arrays
        return Spec(lhs, (ROW, _FREE), out)

    def options(self, options: Options) -> Options:
        blocking = Blocking(
            run=math.gcd(self._run, self._length),  # Even an overhanging block's.
            source_rows=self._size(self._source_rows),
            turned_blocks=self._stored[-1:] == self._block_axes[1],
            turned_source=_is_turned(self._gathered),
            turned_groups=_is_turned(self._grouped),
        )
        return dataclasses.replace(options, blocking=blocking)

    def types(self, avals: Sequence[Any]) -> list[Any]:
        """Of what `fold` returns."""
        shapes = map(self._ragged_shape, (self.ragged.lhs, self.ragged.rhs))
        factors = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in self._gathered_last(avals)))
        return [*factors, jax.ShapeDtypeStruct((self._groups + 1,), jnp.int32)]

    def walk(self, pattern: jax.Array) -> Walk:
        both = places_of(pattern, cdiv(self.sizes[MATRIX[0]], self.sizes[BLOCKS[1]]))
        lines, places = (self._by_block(both[i], (*self.spec.bounds, BLOCK)) for i in self._axes)
        count, length = self._lines, self._length
        rows = self._rows_of(places)
        is_inside = (places[:, None] < cdiv(length, self._run)) & (rows < length)
        tokens = jnp.where(is_inside, self._matrices(self._gathered)[:, None] * length + rows, -1)
        if not (self._axes[0] or self._stacked):
            return Walk(None, self._run * pattern[: count + 1], tokens, lines)
        groups = jnp.where(lines < count, self._matrices(self._grouped) * count + lines, self._groups)
        order = largest_first(-groups)
        groups, tokens, lines = (_in_order(x, order) for x in (groups, tokens, lines))
        bounds = self._run * count_up_to(groups, jnp.arange(-1, self._groups, dtype=jnp.int32))
        return Walk(order, bounds, tokens, lines)

    def fold(self, operands: Sequence[jax.Array], walk: Walk) -> list[Any]:
        """The ragged product's operands."""
        lhs: Any
        lhs, rhs = self._gathered_last(operands)
        if self._is_sampled:
            lhs = self.to_groups(lhs, self._grouped)
        else:
            blocks = folded(lhs, self._stored, self._block_axes, self.sizes)
            order = jnp.arange(len(blocks), dtype=jnp.int32) if walk.order is None else walk.order
            tokens = jnp.where(walk.tokens < 0, -1, self._rows_of(order))
            lhs = Gathered(blocks.reshape(self._rows, self._height), tokens.ravel(), None)
        if _is_turned(self._gathered):
            source = folded(rhs, self._gathered, (self._free, self._source_rows), self.sizes).T
        else:
            source = folded(rhs, self._gathered, (self._source_rows, self._free), self.sizes)
        source = source if len(source) else jnp.pad(source, ((0, 1), (0, 0)))  # Nothing can index an empty array.
        return [lhs, Gathered(source, walk.tokens.ravel(), None), walk.bounds]

    def unfold(self, out: jax.Array, walk: Walk) -> jax.Array:
        if not self._is_sampled:
            return self.from_groups(out, self.spec.out)
        is_inside = walk.tokens[..., None] >= 0
        if self.sizes[MATRIX[0]] % self._height:
            rows = walk.lines[:, None, None] * self._height + jnp.arange(self._height, dtype=jnp.int32)
            is_inside &= rows < self.sizes[MATRIX[0]]
        out = jnp.where(is_inside, out.reshape(*walk.tokens.shape, self._height), jnp.zeros((), out.dtype))
        out = out if walk.order is None else _in_order(out, jnp.argsort(walk.order))
        return unfolded(out, self._block_axes, self.spec.out, self.sizes)

    def can_relabel(self, labels: Labels) -> bool:
        """Whether an epilogue's array with these labels is just a view of one for the ragged product."""
        is_whole = self._lines * self._height == self.sizes[MATRIX[self._axes[0]]]
        return is_whole and not self._stacked and within(self._free, labels) in ((), self._free)

    def relabelled(self, labels: Labels) -> Labels:
        return (GROUP, _HEIGHT) * bool(within(labels, MATRIX)) + (_FREE,) * (within(self._free, labels) == self._free)

    def to_groups(self, x: jax.Array, labels: Labels) -> jax.Array:
        """For the grouped array, or one that `can_relabel` allows."""
        axes, own = self._dense_axes(labels)
        x = folded(x, labels, axes, self.sizes)
        x = jnp.pad(x, [(0, -self._size(axis) % self._height if within(axis, MATRIX) else 0) for axis in axes])
        return x.reshape(self._ragged_shape(own)).transpose(list(map(own.index, self.relabelled(labels))))

    def from_groups(self, x: jax.Array, labels: Labels) -> jax.Array:
        axes, own = self._dense_axes(labels)
        x = x.transpose(list(map(self.relabelled(labels).index, own)))
        x = x.reshape([self._lines * self._height if within(axis, MATRIX) else self._size(axis) for axis in axes])
        return unfolded(x[tuple(slice(self._size(axis)) for axis in axes)], axes, labels, self.sizes)

    @property
    def _is_sampled(self) -> bool:
        return BLOCK in self.spec.out

    @property
    def _stored(self) -> Labels:
        return next(labels for labels in (self.spec.lhs, self.spec.rhs, self.spec.out) if BLOCK in labels)

    @property
    def _grouped(self) -> Labels:
        return self._gathered_last(self.spec.operands)[0] if self._is_sampled else self.spec.out

    @property
    def _gathered(self) -> Labels:
        return self._gathered_last(self.spec.operands)[1]

    def _gathered_last(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[:2] if (MATRIX[0] if self._is_sampled else BLOCK) in self.spec.lhs else operands[1::-1]

    @property
    def _axes(self) -> tuple[int, int]:
        """The matrix's axis that is cut into groups, and the other."""
        return (0, 1) if MATRIX[0] in self._grouped else (1, 0)

    @property
    def _stacked(self) -> Labels:
        """The axes along which there are several sparse matrices. They become more groups, or longer ones."""
        return without(self._stored, BLOCKS)

    @property
    def _free(self) -> Labels:
        return without(self._grouped, self._stacked + MATRIX)

    @property
    def _height(self) -> int:
        return self.sizes[BLOCKS[1 + self._axes[0]]]

    @property
    def _run(self) -> int:
        return self.sizes[BLOCKS[1 + self._axes[1]]]

    @property
    def _length(self) -> int:
        return self.sizes[MATRIX[self._axes[1]]]

    @property
    def _lines(self) -> int:
        return cdiv(self.sizes[MATRIX[self._axes[0]]], self._height)

    @property
    def _groups(self) -> int:
        return self._size(within(self._stacked, self._grouped)) * self._lines

    @property
    def _rows(self) -> int:
        return self._size(self._block_axes[0]) * self._run

    @property
    def _block_axes(self) -> Folding:
        return (*self._stacked, BLOCK), *((BLOCKS[1 + axis],) for axis in self._axes[::-1])

    def _dense_axes(self, labels: Labels) -> tuple[Folding, Labels]:
        """How an array folds before its rows are cut into groups, and its labels after that."""
        stacked, rows, free = (within(own, labels) for own in (self._stacked, MATRIX, self._free))
        if _is_turned(labels):
            return (free, stacked, rows), within((_FREE, GROUP, _HEIGHT), self.relabelled(labels))
        return (stacked, rows, free), self.relabelled(labels)

    def _rows_of(self, places: jax.Array) -> jax.Array:
        return places[:, None] * self._run + jnp.arange(self._run, dtype=jnp.int32)

    @property
    def _source_rows(self) -> Labels:
        return within(self._stacked + MATRIX, self._gathered)

    def _ragged_shape(self, labels: Labels) -> tuple[int, ...]:
        sizes = {GROUP: self._groups, ROW: self._rows, _HEIGHT: self._height, _FREE: self._size(self._free)}
        return tuple(sizes[label] for label in labels)

    def _matrices(self, labels: Labels) -> jax.Array:
        """For each stored block, which of a dense array's matrices it meets."""
        own = within(self._stacked, labels)
        return self._by_block(unfolded(jnp.arange(self._size(own), dtype=jnp.int32), (own,), own, self.sizes), own)

    def _by_block(self, x: jax.Array, labels: Labels) -> jax.Array:
        return folded(x, labels, self._block_axes[:1], self.sizes)

    def _size(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)


def places_of(pattern: jax.Array, down: int) -> tuple[jax.Array, jax.Array]:
    """Each block's row and column, in a grid of `down` rows. A spare block's row is just past it."""
    cols = pattern[..., down + 1 :]
    return group_of_rows(pattern[..., : down + 1], cols.shape[-1]), cols


def _in_order(x: jax.Array, order: jax.Array | None) -> jax.Array:
    return x if order is None or not x.size else take(x, order)


def _is_turned(labels: Labels) -> bool:
    """Whether a dense array has the matrix's axis last. It is then transposed last, which a kernel can undo."""
    return bool(within(labels[-1:], MATRIX))
