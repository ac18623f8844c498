"""The pieces in which a consumer works through its part of a tile's output."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.traits import SLAB
from jaxgemm._core.epilogue import Port
from jaxgemm._core.integers import Int, div, rem
from jaxgemm._schedules.tile import Tile


class Chunk(NamedTuple):
    number: Int
    a: Int  # Its corner in the consumer's part, along wgmma's axes.
    b: Int
    row: Int  # Its corner in the output matrix.
    col: Int
    rows: Int  # How many rows its tile has from there on.


@dataclasses.dataclass(frozen=True)
class Part:
    """What one consumer computes of one tile."""

    geometry: Geometry
    tile: Tile
    consumer: Int
    a_start: Int

    def chunk(self, number: Int) -> Chunk:
        """They run top to bottom, so that those which a short tile lacks come last."""
        g, tile = self.geometry, self.tile
        slabs, across, sums = g.part_shape[0] // SLAB, g.part_shape[1] // g.chunk_width, 1 + g.epilogue.gated
        if g.config.swap:
            a, b = rem(number, slabs) * SLAB, div(number, slabs) * g.chunk_width
            down, right = b, div(self.a_start, sums) + a
        else:
            a, b = div(number, across) * SLAB, rem(number, across) * g.chunk_width
            down, right = self.a_start + a, b
        return Chunk(number, a, b, tile.row + down, div(tile.col, sums) + right, tile.rows - down)

    @property
    def group(self) -> Int:
        p = self.geometry.problem
        return rem(self.tile.out if p.structure == "ragged_k" else self.tile.rhs, p.groups)

    def matrix(self, port: Port) -> Int:
        """Where the tile's values are in an operand's stack."""
        p = self.geometry.problem
        batch = div(self.tile.out, p.groups if p.structure == "ragged_k" else 1) if port.has_batch else 0
        return batch * p.groups + self.group if port.has_groups and p.is_ragged else batch

    def slot(self, chunk: Chunk) -> Int:
        """Which of a stream's slots a chunk passes through."""
        return self.consumer * self.geometry.store_slots + rem(chunk.number, self.geometry.store_slots)

    def window(self, array: Ref, half: int, matrix: Int, chunk: Chunk, down: Int, right: int, shape: Any) -> Ref:
        """A piece of a chunk in `[stack, m, n]`, `[stack, m, 2, n]` or `[n, stack, m]`, along the array's axes."""
        if self.geometry.turns_output:
            return array.at[pl.ds(chunk.col + down, shape[0]), matrix, pl.ds(chunk.row + right, shape[1])]
        rows, cols = pl.ds(chunk.row + down, shape[0]), pl.ds(chunk.col + right, shape[1])
        return array.at[matrix, rows, *[half] * (array.ndim - 3), cols]

    def extent(self, chunk: Chunk) -> tuple[Int, Int]:
        """The rows and columns from a chunk's corner to the end of its tile or matrix."""
        p = self.geometry.problem
        return jnp.minimum(chunk.rows, p.m - chunk.row), p.out_n - chunk.col


def traced(tile: Tile) -> Tile:
    """Makes even a corner at zero a traced value: Pallas refuses a constant slice that reaches past a small array."""
    zero = 0 * lax.axis_index("worker")
    return tile._replace(row=tile.row + zero, col=tile.col + zero)
