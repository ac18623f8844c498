"""The mainloop: persistent, warp-specialised, and the same for every schedule.

Each block has one producer warpgroup, which loads K steps into a ring of stages, and two
consumers, which multiply and store. All three walk the same tiles and count steps across them,
so the next tile's loads overlap this tile's stores.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.limits import CONSUMERS, Geometry, operand_dtype
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.operand import Operand
from jaxgemm._backends.hopper.output import Epilogue, Output
from jaxgemm._core.integers import Int, cdiv, div, rem
from jaxgemm._schedules.tile import BLOCK_K, Schedule, Table, Tile, dealt_count, dealt_index


@dataclasses.dataclass(frozen=True)
class _Block:
    """What the three warpgroups of a block share."""

    schedule: Schedule
    geometry: Geometry
    workers: int
    table: Table
    lhs: Operand
    rhs: Operand
    out: Output
    epilogue: Epilogue | None
    full: Ref  # A stage has landed. Phases are tracked per waiter, so ping-pong has a set each.
    empty: Ref  # A stage has been read, by every block that its loads go to.
    masked: Ref  # Both consumers have zeroed their share of a stage.

    def produce(self) -> None:
        plgpu.set_max_registers(40, action="decrease")
        stages = self.geometry.config.stages

        def load_tile(turn: Int, tile: Tile, first_step: Int) -> None:
            @pl.loop(0, cdiv(tile.k_size, BLOCK_K))
            def _(i: Int) -> None:
                slot, k = rem(first_step + i, stages), tile.k_start + i * BLOCK_K
                pl.when(first_step + i >= stages)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
                self.lhs.load(slot, self._full(turn, slot), tile.lhs, tile.row, k)
                self.rhs.load(slot, self._full(turn, slot), tile.rhs, tile.col, k)

        steps = self._for_each_tile(load_tile)
        # A block must outlive the arrivals that the rest of its cluster sends it.
        pl.loop(0, jnp.minimum(steps, stages))(lambda slot: plgpu.barrier_wait(self.empty.at[slot]))

    def consume(self, consumer: Int) -> None:
        plgpu.set_max_registers(232, action="increase")
        g = self.geometry
        sharer = 0 if g.config.pingpong else consumer

        def compute_tile(turn: Int, tile: Tile, first_step: Int) -> None:
            def accumulate(acc: Ref) -> jax.Array:
                widths = g.config.heights if g.config.swap else [g.b_extent]
                loops = [functools.partial(self._multiply, acc, turn, tile, first_step, sharer, w) for w in widths]
                if len(loops) == 1:
                    loops[0]()
                else:  # The width of a wgmma is part of the instruction.
                    lax.switch(div(tile.rows - 1, widths[0]), loops)
                return acc[...]

            @pl.when(rem(turn, CONSUMERS) == consumer if g.config.pingpong else True)
            def _() -> None:
                acc = pl.run_scoped(accumulate, plgpu.ACC(g.acc_shape, jnp.float32))
                steps = cdiv(tile.k_size, BLOCK_K)
                pl.when(steps > 0)(lambda: self._release(first_step + steps - 1))
                self.out.store(acc, tile, consumer, sharer * g.acc_shape[0], self.epilogue)

        self._for_each_tile(compute_tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _multiply(self, acc: Ref, turn: Int, tile: Tile, first_step: Int, sharer: Int, width: int) -> None:
        """Sums a tile over K into the first `width` columns of `acc`, keeping one step in flight."""
        g = self.geometry
        a, b = (self.rhs, self.lhs) if g.config.swap else (self.lhs, self.rhs)

        @pl.loop(0, cdiv(tile.k_size, BLOCK_K))
        def _(i: Int) -> None:
            slot = rem(first_step + i, g.config.stages)
            plgpu.barrier_wait(self._full(turn, slot))
            if self.schedule.masks_k:
                left = tile.k_size - i * BLOCK_K
                pl.when(left < BLOCK_K)(lambda: self._mask(slot, left, sharer))
            plgpu.wgmma(
                acc if width == g.b_extent else acc.at[:, :width],
                a.view(slot, sharer * g.acc_shape[0], g.acc_shape[0], k_last=True),
                b.view(slot, 0, width, k_last=False),
            )
            plgpu.wgmma_wait(1)
            pl.when(i > 0)(lambda: self._release(first_step + i - 1))

        plgpu.wgmma_wait(0)

    def _mask(self, slot: Int, k_size: Int, sharer: Int) -> None:
        """Clears the next group's rows from both operands: a NaN would survive a zero in one."""
        for operand in (self.lhs, self.rhs):
            operand.zero_k_from(slot, k_size, sharer, self.geometry.sharers)
        plgpu.commit_smem()
        if self.geometry.sharers > 1:
            plgpu.barrier_arrive(self.masked)
            plgpu.barrier_wait(self.masked)

    def _release(self, step: Int) -> None:
        slot = rem(step, self.geometry.config.stages)
        if self.lhs.stages.interpreted:  # The race detector misses wgmma's reads, but sees these.
            _ = self.lhs.stages.matrix(slot)[...], self.rhs.stages.matrix(slot)[...]
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.empty.at[slot])

    def _full(self, turn: Int, slot: Int) -> Ref:
        config = self.geometry.config
        return self.full.at[slot + rem(turn, CONSUMERS) * config.stages if config.pingpong else slot]

    def _for_each_tile(self, visit: Any) -> Int:
        """Calls `visit(turn, tile, first_step)` on this block's tiles, and returns their steps."""
        config, worker = self.geometry.config, lax.axis_index("worker")
        rank_m, rank_n = (lax.axis_index("cluster") if n > 1 else 0 for n in (config.cluster_m, config.cluster_n))

        def take_turn(turn: Int, first_step: Int) -> Int:
            tile = self.schedule.tile(self.table, dealt_index(turn, worker, self.workers))
            tile = tile._replace(row=tile.row + rank_m * config.block_m, col=tile.col + rank_n * config.block_n)
            visit(turn, tile, first_step)
            return first_step + cdiv(tile.k_size, BLOCK_K)

        turns = dealt_count(self.schedule.count(self.table), worker, self.workers)
        return lax.fori_loop(0, turns, take_turn, jnp.int32(0))


def launch(
    schedule: Schedule,
    lhs: jax.Array,
    rhs: jax.Array,
    table: jax.Array | None,
    *,
    cores: int,
    epilogue: Epilogue | None,
    interpret: Any,
) -> jax.Array:
    """Runs `schedule` on two stacks of matrices that TMA can address."""
    problem, config = schedule.problem, schedule.config
    geometry, interpreted = Geometry(problem, config), interpret is not None
    workers = min(cores // config.cluster_size, schedule.max_count)

    def operand(extent: int, k_minor: bool, shared_by: int) -> Operand:
        axis = "cluster" if shared_by > 1 else None
        dtype = operand_dtype(problem)
        return Operand.create(extent, config.stages, dtype, k_minor=k_minor, multicast_axis=axis, interpreted=interpreted)

    lhs_ring = operand(config.block_m, not problem.trans_lhs, config.cluster_n)
    rhs_ring = operand(config.block_n, problem.trans_rhs, config.cluster_m)
    output = Output.create(geometry, masks_rows=schedule.masks_rows, interpreted=interpreted)

    def body(lhs: Ref, rhs: Ref, table: Table, out: Ref, *scratch: Any) -> None:
        lhs_scratch, rhs_scratch, out_scratch, *barriers = scratch
        bound = lhs_ring.bind(lhs, lhs_scratch), rhs_ring.bind(rhs, rhs_scratch), output.bind(out, out_scratch)
        block = _Block(schedule, geometry, workers, table, *bound, epilogue, *barriers)
        warpgroup = lax.axis_index("warpgroup")
        pl.when(warpgroup == CONSUMERS)(block.produce)
        pl.when(warpgroup < CONSUMERS)(lambda: block.consume(warpgroup))

    clustered = config.cluster_size > 1
    empty = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",)) if clustered else plgpu.Barrier
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((problem.out_matrices * config.split_k, problem.m, problem.n), geometry.store_dtype),
        scratch_types=[
            lhs_ring.stages.scratch_type(),
            rhs_ring.stages.scratch_type(),
            output.slots.scratch_type(),
            plgpu.Barrier(
                num_arrivals=lhs_ring.stages.count + rhs_ring.stages.count,
                num_barriers=config.stages * (CONSUMERS if config.pingpong else 1),
            ),
            empty(num_arrivals=geometry.sharers, num_barriers=config.stages),
            plgpu.Barrier(num_arrivals=CONSUMERS),
        ],
        grid=(workers,),
        grid_names=("worker",),
        cluster=(config.cluster_size,) if clustered else (),
        cluster_names=("cluster",) if clustered else (),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name=f"jaxgemm_{problem.structure}_{config.name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=interpret,
    )(lhs, rhs, table)
