"""What a schedule is, and the arithmetic that all of them share."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm._core.config import Config
from jaxgemm._core.integers import Int, cdiv, div, maximum, minimum, rem
from jaxgemm._core.problem import Problem

BLOCK_K = 64

# What `Schedule.table` returned, or inside a kernel a reference to it.
Table = Any


class Tile(NamedTuple):
    """One cluster's piece of work.

    Operands and output are seen as stacks of matrices, and `lhs`, `rhs` and `out` index those
    stacks. The first block covers `rows` rows from `row`, `block_n` columns from `col`, and
    `k_size` elements of K from `k_start`. A tile with no K is written as zeros. In a grouped problem,
    the stacks are those of one `member`.
    """

    lhs: Int
    rhs: Int
    out: Int
    row: Int
    rows: Int
    col: Int
    k_start: Int
    k_size: Int
    member: Int = 0


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    """Numbers the tiles of a product."""

    problem: Problem
    config: Config

    # Whether a tile may end before `block_m` rows, at a place that is not the end of the array.
    # The kernel must then keep out what lies beyond.
    masks_rows: ClassVar[bool] = False

    @property
    def row_tiles(self) -> int:
        """Rows of tiles in all output matrices together, or the most that there can be."""
        return self.problem.out_matrices * self._rows_per_matrix

    @property
    def col_tiles(self) -> int:
        return cdiv(self.problem.n, self.config.block_n * self.config.cluster_n)

    @property
    def max_count(self) -> int:
        """A bound on `count` that is known while tracing."""
        return self.row_tiles * self.col_tiles * self.config.split_k

    @abc.abstractmethod
    def table(self, bounds: Any) -> jax.Array | None:
        """Computes, ahead of the kernel, what `count` and `tile` look up."""

    @abc.abstractmethod
    def count(self, table: Table) -> Int: ...

    def tile(self, table: Table, index: Int) -> Tile:
        return Tile(*(table[index, i] for i in range(len(Tile._fields))))

    @property
    def _rows_per_matrix(self) -> int:
        return cdiv(self.problem.m, self.config.block_m * self.config.cluster_m)

    def _raster(self, index: Int, row_tiles: Int) -> tuple[Int, Int]:
        """Maps a number to (tile row, first column), so that neighbours share operands.

        It walks down each column of a band of tile rows. Odd bands run right to left, starting
        on the columns that the last band left in the cache.
        """
        cols, bands = self.col_tiles, cdiv(row_tiles, self.config.raster_width)
        width = maximum(cdiv(row_tiles, maximum(bands, 1)), 1)  # Even, since a thin band has little reuse.
        band, inside = div(index, width * cols), rem(index, width * cols)
        is_even = isinstance(row_tiles, int) and row_tiles % width == 0
        height = width if is_even else maximum(minimum(row_tiles - band * width, width), 1)
        col = div(inside, height)
        row = band * width + inside - col * height
        col += (band & 1) * (cols - 1 - 2 * col)
        return row, col * (self.config.block_n * self.config.cluster_n)

    def _matrix_tile(self, row: Int, col: Int, batch: Int, out: Int, k_start: Int, k_size: Int) -> Tile:
        """A tile of a whole [m, n] output matrix, given its tile row and its first column."""
        return Tile(
            lhs=0 if self.problem.shared_lhs else batch,
            rhs=0 if self.problem.shared_rhs else batch,
            out=out,
            row=row * (self.config.block_m * self.config.cluster_m),
            rows=self.config.block_m,
            col=col,
            k_start=k_start,
            k_size=k_size,
        )

    def _split(self, tile: Tile, part: Int) -> Tile:
        """One part of a tile's K. Part `s` of output matrix `i` goes to matrix `i * split_k + s`."""
        parts = self.config.split_k
        if parts == 1:
            return tile
        length = cdiv(tile.k_size, BLOCK_K * parts) * BLOCK_K
        return tile._replace(
            out=tile.out * parts + part,
            k_start=tile.k_start + part * length,
            k_size=jnp.maximum(jnp.minimum(tile.k_size - part * length, length), 0),
        )
