"""A finished accumulator's way from registers to global memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.limits import CONSUMERS, SLAB, Geometry, is_addressable
from jaxgemm._backends.hopper.mosaic import Ref, when
from jaxgemm._backends.hopper.panels import Panels
from jaxgemm._core.integers import Int
from jaxgemm._schedules.tile import Tile

Epilogue = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Output:
    """The stack of output matrices, and the few slots that each consumer stores through."""

    geometry: Geometry
    slots: Panels
    masks_rows: bool
    array: Ref = None

    @classmethod
    def create(cls, geometry: Geometry, *, masks_rows: bool, interpreted: bool) -> "Output":
        rows, cols = (geometry.chunk_width, SLAB) if geometry.config.swap else (SLAB, geometry.chunk_width)
        slots = Panels(CONSUMERS * geometry.store_slots, rows, cols, geometry.store_dtype, interpreted)
        return cls(geometry, slots, masks_rows)

    def bind(self, array: Ref, scratch: Any) -> "Output":
        return dataclasses.replace(self, array=array, slots=self.slots.bind(scratch))

    def store(self, acc: jax.Array, tile: Tile, consumer: Int, a_start: Int, epilogue: Epilogue | None) -> None:
        """Writes a consumer's accumulator chunk by chunk, without waiting for the last copies."""
        g = self.geometry

        def store_chunk(i: int, a: int, b: int, row: Int, col: Int) -> None:
            chunk = acc[a : a + SLAB, b : b + g.chunk_width]
            if epilogue is not None:
                chunk = epilogue(chunk)
                if self.masks_rows:  # Rows in no group stay zero, whatever the epilogue makes of zero.
                    chunk = jnp.where(tile.k_size > 0, chunk, 0)
            chunk = chunk.astype(g.store_dtype)

            slot = consumer * g.store_slots + i % g.store_slots
            if i >= g.store_slots:
                plgpu.wait_smem_to_gmem(g.store_slots - 1, wait_read_only=True)
            if g.config.swap:
                mosaic.store_transposed(self.slots.matrix(slot), chunk)
            else:
                self.slots.matrix(slot)[...] = chunk
            plgpu.commit_smem()
            self._drain(slot, tile.out, tile.row + row, tile.col + col, tile.rows - row)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        corners = itertools.product(range(0, acc.shape[0], SLAB), range(0, acc.shape[1], g.chunk_width))
        for i, (a, b) in enumerate(corners):
            row, col = (b, a_start + a) if g.config.swap else (a_start + a, b)
            when(row < tile.rows if self.masks_rows else True)(functools.partial(store_chunk, i, a, b, row, col))
            plgpu.commit_smem_to_gmem_group()  # Also an empty one, because the waits count groups.

    def _drain(self, slot: Int, matrix: Int, row: Int, col: Int, rows: Int) -> None:
        """Copies a slot to the output, but no more than `rows` rows of it."""
        slots, (_, m, n) = self.slots, self.array.shape
        if not (is_addressable(n, slots.dtype) or slots.interpreted):
            self._drain_by_lanes(slot, matrix, row, col, jnp.minimum(rows, m - row))
            return

        def copy(start: Int, size: int) -> None:
            for i in range(slots.count):
                target = self.array.at[matrix, pl.ds(row + start, size), pl.ds(col + i * slots.width, slots.width)]
                plgpu.copy_smem_to_gmem(slots.panel(slot, i, pl.ds(start, size)), target, commit_group=False)

        if not self.masks_rows:  # TMA clips at the edges of the array.
            copy(0, slots.rows)
            return

        def copy_more(done: Int) -> Int:  # A copy's size is fixed, so a group's last rows go by eights and ones.
            is_eight = rows - done >= 8
            when(is_eight)(lambda: copy(done, 8))
            when(~is_eight)(lambda: copy(done, 1))
            return done + jnp.where(is_eight, 8, 1)

        when(rows >= slots.rows)(functools.partial(copy, 0, slots.rows))
        lax.while_loop(lambda done: (done < rows) & (rows < slots.rows), copy_more, jnp.int32(0))

    def _drain_by_lanes(self, slot: Int, matrix: Int, row: Int, col: Int, rows: Int) -> None:
        """The same with ordinary stores, for an output that TMA cannot address."""
        slots, n = self.slots, self.array.shape[-1]
        height = min(slots.rows, 16)  # More at once would spill beside a large accumulator.

        @pl.loop(0, slots.rows // height)
        def _(j: Int) -> None:
            for i in range(slots.count):
                down, right = j * height, i * slots.width
                piece = slots.panel(slot, i, pl.ds(down, height))
                mosaic.copy_masked(piece, self.array, matrix, row + down, col + right, rows - down, n - col - right)
