"""Sets up the kernel's arrays, shared memory and grid."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.chunks import Part, traced
from jaxgemm._backends.hopper.epilogue import Finisher
from jaxgemm._backends.hopper.geometry import CONSUMERS, Geometry, has_groups_inside, in_runs, operand_dtype
from jaxgemm._backends.hopper.kernel import Block
from jaxgemm._backends.hopper.mosaic import when
from jaxgemm._backends.hopper.operand import Operand
from jaxgemm._backends.hopper.partials import Partials
from jaxgemm._backends.hopper.queue import BackAndForth, FirstCome, RoundRobin
from jaxgemm._core.problem import Side
from jaxgemm._core.sequences import replaced
from jaxgemm._schedules.ragged import COUNTER
from jaxgemm._schedules.tile import Schedule, Table


def launch(
    schedule: Schedule,
    lhs: Sequence[jax.Array],
    rhs: Sequence[jax.Array],
    tokens: jax.Array | None,
    operands: Sequence[jax.Array],
    table: jax.Array | None,
    *,
    cores: int,
    interpret: Any,
) -> list[jax.Array]:
    """Runs `schedule` on what `copies.factors` returned. Takes and returns an array for each of `kernel_ports`.

    A grouped problem has these for one member after another. `tokens` has a row for each factor that is gathered.
    """
    problem, config = schedule.problem, schedule.config
    geometry, interpreted, clustered = Geometry(problem, config), interpret is not None, config.cluster_size > 1
    workers = min(cores // config.cluster_size, schedule.max_count)
    along = "k" if problem.structure == "ragged_k" else "extent"

    def operand(side: Side, extent: int, k_minor: bool, shared_by: int) -> Operand:
        return Operand.create(
            extent,
            config.stages,
            operand_dtype(problem),
            k_minor=k_minor,
            interpreted=interpreted,
            multicast_axis="cluster" if shared_by > 1 else None,
            is_gathered=problem.gathered == side and not in_runs(problem),
            runs=along if in_runs(problem) and (problem.gathered == side or along == "k") else None,
            stack_inside=side == "rhs" and has_groups_inside(problem, "ragged_m"),
            second_term=problem.k // 2 if problem.terms == 2 else None,
        )

    in_order = BackAndForth if problem.members else RoundRobin
    queue = FirstCome(workers, clustered, interpreted) if problem.is_ragged else in_order(workers)
    lhs_ring = operand("lhs", config.block_m, not problem.trans_lhs, config.cluster_n)
    rhs_ring = operand("rhs", config.block_n, problem.trans_rhs, config.cluster_m)
    if len(rhs) > len(lhs):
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
        read=(lhs, rhs, tokens, None if counts else table),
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
    taken = _taken_operands(finisher, operands)
    initial = [
        result.initial if isinstance(result, Partials) else operands[taken[i]] if i in taken else None
        for i, result in enumerate(finisher.results)
    ]

    def either(overwritten: Sequence[Any], fresh: Sequence[Any]) -> list[Any]:
        return [own if new is None else new for own, new in zip(overwritten, fresh, strict=True)]

    def bound_body(read: Any, written: Any, fresh: Any, scratch: Any, finisher_scratch: Any) -> None:
        when(interpret is None)(mosaic.pass_descriptors_in_words)
        results = either(written[0], fresh)
        operands = replaced(read[0], taken.values(), map(results.__getitem__, taken))
        body(finisher.bind(operands, results, finisher_scratch), read[1], written[1], scratch)

    kernel = plgpu.kernel(
        bound_body,
        out_type=([r.out_type if own is None else None for r, own in zip(finisher.results, initial, strict=True)],),
        scratch_types=[scratch, finisher.scratch_types()],
        grid_names=("worker",),
        thread_name="warpgroup",
        compiler_params=mosaic.COMPILER_PARAMS,
        interpret=interpret,
        **options,
    )
    kept = [None if i in taken.values() else x for i, x in enumerate(operands)]
    (fresh,), (final, _) = mosaic.call_and_overwrite(kernel, (kept, read), (initial, written))
    outputs = zip(finisher.results, either(final, fresh), strict=True)
    return [result.combine(x) if isinstance(result, Partials) else x for result, x in outputs]


def _taken_operands(finisher: Finisher, operands: Sequence[jax.Array]) -> dict[int, int]:
    """For each result that is written over an operand, which one. A padded copy does not fit."""
    if finisher.interpreted and finisher.masks_rows:  # A tile reads rows past its own, which looks like a race.
        return {}
    asked = ((i, finisher.results[i], own) for i, own in finisher.overwrites.items())
    return {i: own for i, result, own in asked if operands[own].shape == result.out_type.shape}
