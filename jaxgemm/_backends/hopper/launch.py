"""Sets up the kernel's arrays, shared memory and grid."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic
from jaxgemm._backends.hopper.epilogue import Finisher
from jaxgemm._backends.hopper.geometry import CONSUMERS, Geometry, operand_dtype
from jaxgemm._backends.hopper.kernel import Block
from jaxgemm._backends.hopper.mosaic import when
from jaxgemm._backends.hopper.operand import PARTIAL_PIECES, Operand
from jaxgemm._backends.hopper.partials import Partials
from jaxgemm._backends.hopper.queue import FirstCome, RoundRobin
from jaxgemm._core.sequences import replaced
from jaxgemm._schedules.ragged import COUNTER
from jaxgemm._schedules.tile import Schedule


def launch(
    schedule: Schedule,
    lhs: jax.Array,
    rhs: Sequence[jax.Array],
    operands: Sequence[jax.Array],
    table: jax.Array | None,
    *,
    cores: int,
    interpret: Any,
) -> list[jax.Array]:
    """Runs `schedule` on what `copies.factors` returned. Takes and returns an array for each of `kernel_ports`."""
    problem, config = schedule.problem, schedule.config
    geometry, interpreted, clustered = Geometry(problem, config), interpret is not None, config.cluster_size > 1
    workers = min(cores // config.cluster_size, schedule.max_count)

    def operand(extent: int, k_minor: bool, shared_by: int) -> Operand:
        axis = "cluster" if shared_by > 1 else None
        dtype = operand_dtype(problem)
        return Operand.create(
            extent, config.stages, dtype, k_minor=k_minor, multicast_axis=axis, interpreted=interpreted
        )

    queue = RoundRobin(workers) if table is None else FirstCome(workers, clustered, interpreted)
    lhs_ring = operand(config.block_m, not problem.trans_lhs, config.cluster_n)
    rhs_ring = operand(config.block_n, problem.trans_rhs, config.cluster_m)
    if geometry.epilogue.packing == "halves" and len(rhs) == 2:
        rhs_ring = dataclasses.replace(rhs_ring, offset=problem.out_n)
    finisher = Finisher.create(geometry, masks_rows=schedule.masks_rows, interpreted=interpreted)
    taken = _taken_operands(finisher, operands)
    initial = [
        result.initial if isinstance(result, Partials) else operands[taken[i]] if i in taken else None
        for i, result in enumerate(finisher.results)
    ]
    counts = table is not None and not interpreted  # Blocks draw their tiles from a counter in the table.
    read = lhs, rhs, [None if i in taken.values() else x for i, x in enumerate(operands)], None if counts else table
    written = initial, table if counts else None

    def body(read: Any, written: Any, fresh: Any, *scratch: Any) -> None:
        lhs_scratch, rhs_scratch, finisher_scratch, queue_scratch, barriers = scratch
        (lhs, rhs, operands, _), table = read, written[1] if counts else read[3]
        results = [own if new is None else new for own, new in zip(written[0], fresh, strict=True)]
        operands = replaced(operands, taken.values(), map(results.__getitem__, taken))
        block = Block(
            schedule,
            geometry,
            table,
            queue.bind(None if table is None else table.at[COUNTER], queue_scratch),
            lhs_ring.bind([lhs], lhs_scratch),
            rhs_ring.bind(rhs, rhs_scratch),
            finisher.bind(operands, results, finisher_scratch),
            *barriers,
        )
        warpgroup = lax.axis_index("warpgroup")
        when(warpgroup == CONSUMERS)(block.produce)
        when(warpgroup < CONSUMERS)(lambda: block.consume(warpgroup))

    def landed(pieces: int) -> Any:
        copies = pieces * (lhs_ring.stages.count + rhs_ring.stages.count)
        return plgpu.Barrier(num_arrivals=copies, num_barriers=config.stages * CONSUMERS // geometry.sharers)

    empty = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",)) if clustered else plgpu.Barrier
    barriers = [empty(num_arrivals=geometry.sharers, num_barriers=config.stages), landed(1)]
    if schedule.masks_k:
        barriers.append(landed(len(PARTIAL_PIECES)))
    kernel = plgpu.kernel(
        body,
        out_type=(
            [result.out_type if own is None else None for result, own in zip(finisher.results, initial, strict=True)],
        ),
        scratch_types=[
            lhs_ring.stages.scratch_type(),
            rhs_ring.stages.scratch_type(),
            finisher.scratch_types(),
            queue.scratch_types(),
            barriers,
        ],
        grid=(workers,),
        grid_names=("worker",),
        cluster=(config.cluster_size,) if clustered else (),
        cluster_names=("cluster",) if clustered else (),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name=f"jaxgemm_{problem.structure}_{'fused_' * bool(problem.epilogue)}{config.name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=interpret,
    )
    (fresh,), (final, _) = mosaic.call_and_overwrite(kernel, read, written)
    outputs = (own if new is None else new for own, new in zip(final, fresh, strict=True))
    return [r.combine(x) if isinstance(r, Partials) else x for r, x in zip(finisher.results, outputs, strict=True)]


def _taken_operands(finisher: Finisher, operands: Sequence[jax.Array]) -> dict[int, int]:
    """For each result that is written over an operand, which one. A padded copy does not fit."""
    if finisher.interpreted and finisher.masks_rows:  # A tile reads rows past its own, which looks like a race.
        return {}
    asked = ((i, result, result.port.overwrites) for i, result in enumerate(finisher.results))
    return {i: own for i, result, own in asked if own is not None and operands[own].shape == result.out_type.shape}
