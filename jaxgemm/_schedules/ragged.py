"""The schedules of the two ragged products.

A group's tiles stay together, so that its operands are fetched from memory once.
"""

import abc

import jax
import jax.numpy as jnp

from jaxgemm._core.integers import Int, cdiv, div, rem
from jaxgemm._schedules.groups import number_tiles, take
from jaxgemm._schedules.tile import Schedule, Table, Tile

# Places in a table, past the fields of its first tile.
_COUNT = (0, len(Tile._fields))
COUNTER = (0, len(Tile._fields) + 1)  # A zero, which a kernel may count up.


class _Tabulated(Schedule):
    """A schedule whose tiles are all worked out ahead, as the rows of a table.

    Finding a tile takes dependent loads and divisions, during which the tensor cores would idle.
    """

    @abc.abstractmethod
    def _tiles(self, bounds: jax.Array, index: jax.Array) -> tuple[Tile, Int]:
        """The tiles numbered `index`, and how many there are, both before K is split."""

    def table(self, bounds: jax.Array) -> jax.Array:
        index, parts = jnp.arange(self.max_count, dtype=jnp.int32), self.config.split_k
        tiles, count = self._tiles(bounds, div(index, parts))
        columns = (*self._split(tiles, rem(index, parts)), count * parts, 0)
        return jnp.stack([jnp.broadcast_to(jnp.int32(x), index.shape) for x in columns], axis=1)

    def count(self, table: Table) -> Int:
        return table[_COUNT]

    def tile(self, table: Table, index: Int) -> Tile:
        return Tile(*(table[index, i] for i in range(len(Tile._fields))))


class RaggedM(_Tabulated):
    """Each row tile lies in one segment: a group, or the dead rows before or after all groups.

    With `row_step`, a segment's tiles are about equally high, and no higher than needed. Dead rows
    get tiles with no K, which come last. The blocks of a cluster along M halve a tile's rows.
    """

    masks_rows = True

    @property
    def row_tiles(self) -> int:
        p, block_m = self.problem, self.config.block_m * self.config.cluster_m
        return p.batch * min(p.m, (p.m + (p.groups + 2) * (block_m - 1)) // block_m)

    def share(self, tile: Tile, rank_m: Int, rank_n: Int) -> Tile:
        tile, blocks, step = super().share(tile, 0, rank_n), self.config.cluster_m, self.config.heights[0]
        if blocks == 1:
            return tile
        each = cdiv(tile.rows, blocks * step) * step
        return tile._replace(row=tile.row + rank_m * each, rows=jnp.minimum(tile.rows - rank_m * each, each))

    def _tiles(self, bounds: jax.Array, index: jax.Array) -> tuple[Tile, Int]:
        p, config = self.problem, self.config
        # Segments 1 to `groups` are live. The last is empty and goes last, so its first tile
        # number is the count.
        edges = jnp.pad(jnp.pad(bounds, ((0, 0), (1, 0))), ((0, 0), (0, 2)), constant_values=p.m)
        per_batch = p.groups + 3
        starts, ends = edges[:, :-1].ravel(), edges[:, 1:].ravel()
        position = rem(jnp.arange(starts.size, dtype=jnp.int32), per_batch)
        live = jnp.int32((position > 0) & (position <= p.groups))
        counts = cdiv(ends - starts, config.block_m * config.cluster_m) * (live if p.skips_dead_rows else 1)
        first, owners = number_tiles(counts, live, self.row_tiles)

        segment = take(owners, div(index, self.col_tiles))
        start, end, count = (take(x, segment) for x in (starts, ends, counts))
        tile_row, col = self._raster(index - take(first, segment) * self.col_tiles, count)
        # The segment's steps of rows are shared out evenly. Its first tiles take the odd ones.
        step = config.heights[0] * config.cluster_m
        each, odd = (f(cdiv(end - start, step), jnp.maximum(count, 1)) for f in (div, rem))
        row = start + step * (tile_row * each + jnp.minimum(tile_row, odd))
        batch, height = div(segment, per_batch), step * (each + (tile_row < odd))
        tiles = Tile(
            lhs=0 if p.shared_lhs else batch,
            rhs=jnp.clip(rem(segment, per_batch) - 1, 0, p.groups - 1) + (0 if p.shared_rhs else batch * p.groups),
            out=batch,
            row=row,
            rows=jnp.minimum(end - row, height),
            col=col,
            k_start=0,
            k_size=take(live, segment) * p.k,
        )
        return tiles, first[-1] * self.col_tiles


class RaggedK(_Tabulated):
    """One output matrix per group, summed over that group's rows.

    The largest groups come first, so that the workers finish together.
    """

    @property
    def masks_k(self) -> bool:
        return self.problem.trans_lhs  # Otherwise the groups have been padded to whole steps.

    def _tiles(self, bounds: jax.Array, index: jax.Array) -> tuple[Tile, Int]:
        starts, sizes = bounds[:, :-1].ravel(), jnp.diff(bounds).ravel()
        _, order = number_tiles(jnp.ones_like(sizes), sizes, sizes.size)
        per_matrix = self._rows_per_matrix * self.col_tiles
        out = take(order, div(index, per_matrix))
        batch = div(out, self.problem.groups)
        tiles = self._matrix_tile(rem(index, per_matrix), batch, out, take(starts, out), take(sizes, out))
        return tiles, self.row_tiles * self.col_tiles
