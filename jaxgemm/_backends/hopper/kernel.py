"""The mainloop: persistent, warp-specialised, and the same for every schedule.

Each block has one producer warpgroup, which loads K steps into a ring of stages, and two
consumers, which multiply and store. All three walk the same tiles and count steps across them,
so the next tile's loads overlap this tile's stores.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import threads
from jaxgemm._backends.hopper.chunks import Part, traced
from jaxgemm._backends.hopper.epilogue import Finisher
from jaxgemm._backends.hopper.geometry import CONSUMERS, Geometry
from jaxgemm._backends.hopper.mosaic import Ref, choose, either, when
from jaxgemm._backends.hopper.operand import Operand
from jaxgemm._backends.hopper.queue import RoundRobin
from jaxgemm._backends.hopper.traits import block_k, masks_k, picks_rows
from jaxgemm._core.integers import Int, cdiv, div, rem
from jaxgemm._schedules.tile import BLOCK_K, Schedule, Table, Tile

_Loader = Callable[[Int, Ref], None]


@dataclasses.dataclass(frozen=True)
class Block:
    """What the three warpgroups of a block share."""

    schedule: Schedule
    geometry: Geometry
    table: Table
    queue: RoundRobin
    lhs: Operand
    rhs: Operand
    finisher: Finisher
    empty: Ref  # A stage has been read, by every block that its loads go to.
    full: Ref  # A stage has landed. Phases are tracked per waiter, so ping-pong has a set each.

    def produce(self) -> None:
        plgpu.set_max_registers(self.geometry.producer_registers, action="decrease")
        stages, problem = self.geometry.config.stages, self.geometry.problem
        along_k = problem.structure == "ragged_k"

        def load_tile(turn: Int, tile: Tile, first_step: Int) -> None:
            steps = self._steps(tile)

            def load_step(i: Int, rows: Any) -> None:
                slot, loaders = rem(first_step + i, stages), self._loaders(tile, i, rows)
                when(first_step + i >= stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
                for load in loaders:
                    load(slot, self._full(turn, slot))

            def take_step(i: Int, rows: Any) -> Any:
                # Gathered rows of K are looked up a step ahead, which hides the latency.
                later = self._gathered_rows(tile.k_start + (i + 1) * block_k(problem)) if along_k else rows
                when(steps > 0)(lambda: load_step(i, rows))
                self.queue.advance(turn, i, steps)
                return later

            first = self._gathered_rows(tile.k_start if along_k else tile.row)
            lax.fori_loop(0, jnp.maximum(steps, 1), take_step, first)

        turns, steps = self._for_each_tile(load_tile, self.queue.next_for_producer)
        self.queue.close(turns)
        # A block must outlive the arrivals that the rest of its cluster sends it.
        pl.loop(0, jnp.minimum(steps, stages))(lambda slot: plgpu.barrier_wait(self.empty.at[slot]))

    def _gathered_rows(self, first: Int) -> Any:
        return [x.rows(first) if x.is_gathered or x.runs else None for x in (self.lhs, self.rhs)]

    def _loaders(self, tile: Tile, i: Int, rows: Any) -> list[_Loader]:
        """For each operand, what starts loading step `i` into a slot, to land on a barrier."""
        g = self.geometry
        k, left = tile.k_start + i * block_k(g.problem), tile.k_size - i * BLOCK_K

        def loader(x: Operand, matrix: Int, corner: Int, heights: Sequence[int], rows: Any) -> _Loader:
            if x.runs:
                return lambda slot, barrier: x.load_runs(slot, barrier, corner, k, rows)
            if x.is_gathered:
                return x.row_loader(matrix, rows, *((tile.rows, k) if x.k_minor else (left, corner)))
            if g.problem.members:
                return lambda slot, barrier: x.load_from(tile.member, slot, barrier, matrix, corner, k, heights[0])
            return lambda slot, barrier: either(
                self._is_partial(tile, i),
                lambda: x.row_loader(matrix, x.rows(k), left, corner)(slot, barrier),
                lambda: _by_height(tile, heights, functools.partial(x.load, slot, barrier, matrix, corner, k)),
            )

        rhs = loader(self.rhs, tile.rhs, tile.col, [g.config.block_n], rows[1])
        return [loader(self.lhs, tile.lhs, tile.row, g.load_heights, rows[0]), rhs]

    def consume(self, consumer: Int) -> None:
        plgpu.set_max_registers(self.geometry.consumer_registers, action="increase")
        g = self.geometry
        a_start = 0 if g.config.pingpong else consumer * g.acc_shape[0]

        def compute_tile(turn: Int, tile: Tile, first_step: Int) -> None:
            def accumulate(acc: Ref) -> jax.Array:
                multiply = functools.partial(self._multiply, acc, turn, tile, first_step, a_start)
                if g.config.swap:
                    _by_height(tile, g.config.heights, multiply)
                else:
                    multiply(g.b_extent)
                return acc[...]

            @when(rem(turn, CONSUMERS) == consumer if g.config.pingpong else True)
            def _() -> None:
                part = Part(g, tile, consumer, a_start)
                held = self.finisher.start(part)
                acc = pl.run_scoped(accumulate, plgpu.ACC(g.acc_shape, jnp.float32))
                steps = self._steps(tile)
                when(steps > 0 if self._lag else False)(lambda: self._release(first_step + steps - 1))
                self.finisher.finish(part, acc, held)

        self._for_each_tile(compute_tile, self.queue.next_for_consumer)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _multiply(self, acc: Ref, turn: Int, tile: Tile, first_step: Int, a_start: Int, width: int) -> None:
        """Sums a tile over K into the first `width` columns of `acc`."""
        g = self.geometry
        a, b = (self.rhs, self.lhs) if g.config.swap else (self.lhs, self.rhs)

        @pl.loop(0, self._steps(tile))
        def _(i: Int) -> None:
            slot = rem(first_step + i, g.config.stages)
            plgpu.barrier_wait(self._full(turn, slot))
            if not self.lhs.stages.interpreted:
                when(picks_rows(g.problem) or self._is_partial(tile, i))(threads.show_copies_to_tensor_cores)
            plgpu.wgmma(
                acc if width == g.b_extent else acc.at[:, :width],
                a.view(slot, a_start, g.acc_shape[0], k_last=True),
                b.view(slot, 0, width, k_last=False),
            )
            plgpu.wgmma_wait(self._lag)
            # `i > 0`, in a form that LLVM does not peel into a second copy of the loop, which compiles slowly.
            is_later = i > jnp.minimum(tile.row, 0) if self._lag else True
            when(is_later)(lambda: self._release(first_step + i - self._lag))

        plgpu.wgmma_wait(0)

    def _steps(self, tile: Tile) -> Int:
        return cdiv(tile.k_size, block_k(self.geometry.problem))

    @property
    def _lag(self) -> int:
        """Steps that a consumer leaves in flight.

        Waiting for each step frees its stage sooner, but needs a partner with a long enough
        step to keep the tensor cores busy meanwhile.
        """
        g = self.geometry
        return int(g.config.pingpong or math.prod(g.acc_shape) <= 64 * 128)

    def _release(self, step: Int) -> None:
        slot = rem(step, self.geometry.config.stages)
        if self.lhs.stages.interpreted:  # The race detector misses wgmma's reads, but sees these.
            _ = self.lhs.stages.matrix(slot)[...], self.rhs.stages.matrix(slot)[...]
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.empty.at[slot])

    def _full(self, turn: Int, slot: Int) -> Ref:
        config = self.geometry.config
        return self.full.at[slot + rem(turn, CONSUMERS) * config.stages if config.pingpong else slot]

    def _is_partial(self, tile: Tile, i: Int) -> Any:
        """Whether step `i` ends short, and not at the end of the array, so that TMA cannot load it."""
        return (i + 1) * BLOCK_K > tile.k_size if masks_k(self.geometry.problem) else False

    def _for_each_tile(
        self, visit: Callable[[Int, Tile, Int], None], next_index: Callable[[Int], Int]
    ) -> Sequence[Int]:
        """Calls `visit(turn, tile, first_step)` on this block's tiles. Counts turns and steps."""
        config, count = self.geometry.config, self.schedule.count(self.table)
        rank_m, rank_n = (lax.axis_index("cluster") if n > 1 else 0 for n in (config.cluster_m, config.cluster_n))

        def take_turn(state: tuple[Int, Int, Int]) -> tuple[Int, Int, Int]:
            index, turn, first_step = state
            tile = traced(self.schedule.tile(self.table, index))
            tile = tile._replace(row=tile.row + rank_m * config.block_m, col=tile.col + rank_n * config.block_n)
            visit(turn, tile, first_step)
            return next_index(turn), turn + 1, first_step + self._steps(tile)

        start = (lax.axis_index("worker"), jnp.int32(0), jnp.int32(0))
        return lax.while_loop(lambda state: state[0] < count, take_turn, start)[1:]


def _by_height(tile: Tile, heights: Sequence[int], use: Callable[[int], None]) -> None:
    """Calls `use` with the first of `heights` that covers the tile."""
    choose(div(tile.rows - 1, heights[0]), [functools.partial(use, height) for height in heights])
