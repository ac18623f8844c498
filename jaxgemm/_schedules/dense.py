"""The schedule of a dense, possibly batched, product."""

from jaxgemm._core.integers import Int, div, rem
from jaxgemm._schedules.tile import Schedule, Table, Tile


class Dense(Schedule):
    """One matrix after another, each rasterised. It needs no table."""

    def table(self, bounds: None) -> None:
        return None

    def count(self, table: Table) -> Int:
        return self.max_count

    def tile(self, table: Table, index: Int) -> Tile:
        per_matrix = self._rows_per_matrix * self.col_tiles
        matrix = div(index, per_matrix) if self.max_count > per_matrix else 0
        batch, part = div(matrix, self.config.split_k), rem(matrix, self.config.split_k)
        corner = self._raster(rem(index, per_matrix), self._rows_per_matrix)
        return self._split(self._matrix_tile(*corner, batch, batch, 0, self.problem.k), part)
