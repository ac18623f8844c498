"""Sets up the kernel's arrays, shared memory and grid."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import aliasing, mosaic
from jaxgemm._backends.hopper.chunks import Part, traced
from jaxgemm._backends.hopper.epilogue import Finisher
from jaxgemm._backends.hopper.geometry import CONSUMERS, Geometry
from jaxgemm._backends.hopper.kernel import Block
from jaxgemm._backends.hopper.mosaic import when
from jaxgemm._backends.hopper.operand import Operand
from jaxgemm._backends.hopper.packs import Place
from jaxgemm._backends.hopper.partials import Partials
from jaxgemm._backends.hopper.queue import BackAndForth, FirstCome, RoundRobin
from jaxgemm._backends.hopper.traits import has_groups_inside, in_runs, is_k_minor, operand_dtype
from jaxgemm._core.problem import Side
from jaxgemm._schedules.ragged import COUNTER
from jaxgemm._schedules.tile import Schedule, Table


class Factors(NamedTuple):
    """Stacks of matrices that TMA can address."""

    lhs: Sequence[jax.Array]
    rhs: Sequence[jax.Array]
    tokens: jax.Array | None = None  # A row for each side that is gathered.
    places: Sequence[Sequence[Place]] = ((), ())  # For each side, where the members or the terms are.


def launch(
    schedule: Schedule,
    factors: Factors,
    operands: Sequence[jax.Array],
    table: jax.Array | None,
    *,
    cores: int,
    interpret: Any,
) -> list[jax.Array]:
    """Takes and returns an array for each of `kernel_ports`, and in a grouped problem for each member in turn."""
    problem, config = schedule.problem, schedule.config
    geometry, interpreted, clustered = Geometry(problem, config), interpret is not None, config.cluster_size > 1
    workers = min(cores // config.cluster_size, schedule.max_count)
    along = "k" if problem.structure == "ragged_k" else "extent"

    def operand(side: Side, extent: int, shared_by: int) -> Operand:
        return Operand.create(
            extent,
            config.stages,
            operand_dtype(problem),
            k_minor=is_k_minor(problem, side),
            places=factors.places[side == "rhs"],
            interpreted=interpreted,
            multicast_axis="cluster" if shared_by > 1 else None,
            is_gathered=problem.gathered == side and not in_runs(problem),
            runs=along if in_runs(problem) and (problem.gathered == side or along == "k") else None,
            stack_inside=side == "rhs" and has_groups_inside(problem, "ragged_m"),
            second_term=problem.k // 2 if problem.terms == 2 else None,
        )

    in_order = BackAndForth if problem.members else RoundRobin
    queue = FirstCome(workers, clustered, interpreted) if problem.is_ragged else in_order(workers)
    lhs_ring = operand("lhs", config.block_m, config.cluster_n)
    rhs_ring = operand("rhs", config.block_n, config.cluster_m)
    if geometry.epilogue.gated and len(factors.rhs) == 2:
        rhs_ring = dataclasses.replace(rhs_ring, turns=2, offset=problem.out_n * bool(geometry.epilogue.packing))
    counts = problem.is_ragged and not interpreted  # Blocks draw their tiles from a counter in the table.

    def body(finisher: Finisher, read: Any, written: Any, scratch: Any) -> None:
        (lhs, rhs, tokens, table), (lhs_scratch, rhs_scratch, queue_scratch, barriers) = read, scratch
        table = written if counts else table
        own_queue = queue.bind(table.at[COUNTER] if problem.is_ragged else None, queue_scratch)
        lhs_tokens, rhs_tokens = (None, None) if tokens is None else (tokens.at[0], tokens.at[tokens.shape[0] - 1])
        rings = lhs_ring.bind(lhs, lhs_tokens, lhs_scratch), rhs_ring.bind(rhs, rhs_tokens, rhs_scratch)
        block = Block(schedule, geometry, table, own_queue, *rings, finisher, *barriers)
        warpgroup = lax.axis_index("warpgroup")
        when(warpgroup == CONSUMERS)(block.produce)
        when(warpgroup < CONSUMERS)(lambda: block.consume(warpgroup))

    empty = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",)) if clustered else plgpu.Barrier
    copies, waiters = lhs_ring.copies + rhs_ring.copies, CONSUMERS // geometry.sharers
    barriers = [
        empty(num_arrivals=geometry.sharers, num_barriers=config.stages),
        plgpu.Barrier(num_arrivals=copies, num_barriers=config.stages * waiters),
    ]
    return _call(
        schedule,
        body,
        operands,
        read=(factors.lhs, factors.rhs, factors.tokens, None if counts else table),
        written=table if counts else None,
        scratch=[lhs_ring.stages.scratch_type(), rhs_ring.stages.scratch_type(), queue.scratch_types(), barriers],
        grid=(workers,),
        cluster=(config.cluster_size,) if clustered else (),
        cluster_names=("cluster",) if clustered else (),
        num_threads=CONSUMERS + 1,
        kernel_name=f"jaxgemm_{problem.structure}_{'fused_' * bool(problem.epilogue)}{config.name}",
        interpret=interpret,
    )


def launch_alone(
    schedule: Schedule, operands: Sequence[jax.Array], table: jax.Array | None, *, interpret: Any
) -> list[jax.Array]:
    """Runs an epilogue with no product, on a block per tile."""

    def body(finisher: Finisher, table: Table, *_: Any) -> None:
        index, consumer, g = lax.axis_index("worker"), lax.axis_index("warpgroup"), finisher.geometry

        @when(index < schedule.count(table))
        def _finish() -> None:
            part = Part(g, traced(schedule.tile(table, index)), consumer, consumer * g.acc_shape[0])
            finisher.finish(part, None, finisher.start(part))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    options = {"grid": (schedule.max_count,), "num_threads": CONSUMERS, "kernel_name": "jaxgemm_epilogue"}
    return _call(schedule, body, operands, read=table, written=None, scratch=[], interpret=interpret, **options)


def _call(
    schedule: Schedule,
    body: Callable[[Finisher, Any, Any, Any], None],
    operands: Sequence[jax.Array],
    *,
    read: Any,
    written: Any,
    scratch: Any,
    interpret: Any,
    **options: Any,
) -> list[jax.Array]:
    """Runs `body(finisher, read, written, scratch)` as a kernel, and sees to the finisher's own arrays."""
    geometry = Geometry(schedule.problem, schedule.config)
    finisher = Finisher.create(geometry, masks_rows=schedule.masks_rows, interpreted=interpret is not None)
    initial = {
        i: x for i, own in enumerate(finisher.results) if isinstance(own, Partials) and (x := own.initial) is not None
    }
    fresh = [i for i in range(len(finisher.results)) if i not in initial]

    def in_order(new: Sequence[Any], updated: Mapping[int, Any]) -> list[Any]:
        return [updated[i] if i in updated else new[fresh.index(i)] for i in range(len(finisher.results))]

    def bound_body(operands: Any, results: Any, read: Any, written: Any, scratch: Any, finisher_scratch: Any) -> None:
        when(interpret is None)(mosaic.lighten_descriptors)
        body(finisher.bind(operands, in_order(results, written[0]), finisher_scratch), read, written[1], scratch)

    results, (updated, _) = aliasing.call(
        bound_body,
        operands,
        [finisher.results[i].out_type for i in fresh],
        {fresh.index(i): own for i, own in finisher.overwrites.items()},
        read,
        (initial, written),
        overlaps_only_whole=schedule.problem.is_ragged and not schedule.problem.blocking,  # Groups add an axis.
        scratch_types=[scratch, finisher.scratch_types()],
        grid_names=("worker",),
        thread_name="warpgroup",
        compiler_params=mosaic.COMPILER_PARAMS,
        interpret=interpret,
        **options,
    )
    outputs = zip(finisher.results, in_order(results, updated), strict=True)
    return [result.combine(x) if isinstance(result, Partials) else x for result, x in outputs]
