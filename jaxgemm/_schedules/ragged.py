"""The schedules of the two ragged products.

A group's tiles stay together, so that its operands are fetched from memory once.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._core.integers import Int, cdiv, div, rem, select
from jaxgemm._schedules.groups import count_up_to, largest_first, take
from jaxgemm._schedules.tile import Schedule, Table, Tile

# Places in a table, past the fields of its first tile.
_COUNT = (0, len(Tile._fields))
COUNTER = (0, len(Tile._fields) + 1)  # A zero, which a kernel may count up.
COLUMNS = len(Tile._fields) + 2
_ONE_WAVE = 128  # Blocks that all start at once, in whatever order.


class _Tabulated(Schedule):
    """A schedule whose tiles are all worked out ahead, as the rows of a table.

    Finding a tile takes dependent loads and divisions, during which the tensor cores would idle.
    """

    @abc.abstractmethod
    def _tiles(self, bounds: jax.Array, index: jax.Array) -> tuple[Tile, Int]:
        """The tiles numbered `index`, and how many there are, both before K is split."""

    def table(self, bounds: jax.Array) -> jax.Array:
        index = jnp.arange(self.max_count, dtype=jnp.int32)
        columns = self.columns(index, functools.partial(self._tiles, bounds))
        return jnp.stack([jnp.broadcast_to(jnp.int32(x), index.shape) for x in columns], axis=1)

    def columns(self, index: Int, find: Callable[[Int], tuple[Tile, Int]]) -> tuple[Int, ...]:
        """The table's rows at `index`, given a function like `_tiles`."""
        parts = self.config.split_k
        number, part = div(index, parts), rem(index, parts)
        if parts > 1 and self.problem.is_sampled:  # All tiles then gather from one band of K at a time.
            each = jnp.maximum(find(index)[1], 1)
            number, part = rem(index, each), div(index, each)
        tiles, count = find(number)
        return *self._split(tiles, part), count * parts, 0

    def count(self, table: Table) -> Int:
        return table[_COUNT]


class RaggedM(_Tabulated):
    """Each row tile lies in one segment: a group, or the dead rows before or after all groups.

    With `row_step`, a segment's tiles are about equally high, and no higher than needed. Dead rows
    get tiles with no K, which come last.
    """

    masks_rows = True

    class Segment(NamedTuple):
        batch: Int
        group: Int  # -1 or `groups` for dead rows.
        start: Int
        end: Int
        tiles: Int  # Rows of them.

    @property
    def segments(self) -> int:
        return self.problem.batch * (self.problem.groups + 2)

    @property
    def row_tiles(self) -> int:
        p, block_m = self.problem, self.config.block_m
        return p.batch * min(p.m, (p.m + (p.groups + 2) * (block_m - 1)) // block_m)

    def segment(self, lookup: Callable[[Int], Int], number: Int) -> Segment:
        """`lookup` reads the flattened bounds. The groups of all batches come first."""
        p, config = self.problem, self.config
        dead = jnp.maximum(number - p.batch * p.groups, 0)
        is_live, is_after = number < p.batch * p.groups, dead & 1 != 0
        batch = select(is_live, div(number, p.groups), div(dead, 2))
        group = select(is_live, rem(number, p.groups), select(is_after, p.groups, -1))
        start, end = (lookup(batch * (p.groups + 1) + jnp.maximum(group + i, 0)) for i in (0, 1))
        start, end = select(group < 0, 0, start), select(group < p.groups, end, p.m)
        tiles = cdiv(end - start, config.block_m)
        return self.Segment(batch, group, start, end, select(is_live, tiles, 0) if p.skips_dead_rows else tiles)

    def tiles(self, index: Int, locate: Callable[[Int], tuple[Segment, Int]], row_tiles: Int) -> tuple[Tile, Int]:
        """`_tiles`, given the number of rows of tiles, and for any of them its segment and that one's first."""
        p, config = self.problem, self.config
        (batch, group, start, end, count), first = locate(div(index, self.col_tiles))
        tile_row, col = self._raster(index - first * self.col_tiles, count)
        # The segment's steps of rows are shared out evenly. Its first tiles take the odd ones.
        step = config.heights[0]
        each, odd = (f(cdiv(end - start, step), jnp.maximum(count, 1)) for f in (div, rem))
        row = start + step * (tile_row * each + jnp.minimum(tile_row, odd))
        nearest = jnp.minimum(jnp.maximum(group, 0), p.groups - 1)
        tiles = Tile(
            lhs=0 if p.shared_lhs else batch,
            rhs=nearest + (0 if p.shared_rhs else batch * p.groups),
            out=batch,
            row=row,
            rows=jnp.minimum(end - row, step * select(tile_row < odd, each + 1, each)),
            col=col,
            k_start=0,
            k_size=select(group == nearest, p.k, 0),
        )
        return tiles, row_tiles * self.col_tiles

    def _tiles(self, bounds: jax.Array, index: jax.Array) -> tuple[Tile, Int]:
        segment = functools.partial(self.segment, functools.partial(take, bounds.ravel()))
        counts = segment(jnp.arange(self.segments, dtype=jnp.int32)).tiles
        firsts = jnp.cumsum(counts, dtype=jnp.int32) - counts

        def locate(row_tile: jax.Array) -> tuple[RaggedM.Segment, jax.Array]:
            found = count_up_to(firsts, row_tile) - 1
            return segment(found), take(firsts, found)

        return self.tiles(index, locate, firsts[-1] + counts[-1])


class RaggedK(_Tabulated):
    """One output matrix per group, summed over that group's rows.

    The largest groups come first, so that the workers finish together.
    """

    def _tiles(self, bounds: jax.Array, index: jax.Array) -> tuple[Tile, Int]:
        starts, sizes = bounds[:, :-1].ravel(), jnp.diff(bounds).ravel()
        rank, row, col = self._by_bands(index, sizes) if self.problem.run else self._by_groups(index)
        out = take(largest_first(sizes), rank) if self._has_waves else rank
        tiles = self._matrix_tile(row, col, div(out, self.problem.groups), out, take(starts, out), take(sizes, out))
        return tiles, self.row_tiles * self.col_tiles

    @property
    def _has_waves(self) -> bool:
        return self.max_count * self.config.cluster_size > _ONE_WAVE

    def _by_groups(self, index: Int) -> tuple[Int, Int, Int]:
        """A tile's group by rank, its tile row and its first column."""
        per_matrix = self._rows_per_matrix * self.col_tiles
        return div(index, per_matrix), *self._raster(rem(index, per_matrix), self._rows_per_matrix)

    def _by_bands(self, index: Int, sizes: jax.Array) -> tuple[Int, Int, Int]:
        """Where all groups gather from the same rows of rhs, a band of its columns stays in the cache for them.

        A group whose tile far outlasts a band would end late. Those cross all the bands first.
        """
        most, config = self.config.raster_width, self.config
        band = 3 * self.problem.k * self._rows_per_matrix * most * config.cluster_size // (2 * _ONE_WAVE)
        has_long = self.col_tiles > most and self._has_waves and band < self.problem.k
        long = jnp.sum(sizes > band, dtype=jnp.uint32).astype(jnp.int32) * self._rows_per_matrix if has_long else 0
        is_long = index < long * self.col_tiles
        top, rows = jnp.where(is_long, 0, long), jnp.maximum(jnp.where(is_long, long, self.row_tiles - long), 1)
        index -= top * self.col_tiles
        first, inside = div(index, rows * most) * most, rem(index, rows * most)
        width = jnp.clip(self.col_tiles - first, 1, most)
        row, col = top + div(inside, width), (first + rem(inside, width)) * config.block_n * config.cluster_n
        return div(row, self._rows_per_matrix), rem(row, self._rows_per_matrix), col
