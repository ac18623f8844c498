"""Works out the tiles of a ragged M in one small kernel, where XLA takes four or five."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends.hopper import threads, warps
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.warps import THREADS
from jaxgemm._core.integers import Int, cdiv
from jaxgemm._schedules.ragged import COLUMNS, RaggedM
from jaxgemm._schedules.tile import Schedule

_MAX_SEGMENTS = 4352  # Every block scans them all.
_MAX_RUN = 5  # Segments that a thread reads at once.


def table(schedule: Schedule, bounds: jax.Array | None) -> jax.Array | None:
    """The same as `schedule.table`."""
    if not isinstance(schedule, RaggedM) or schedule.segments > _MAX_SEGMENTS or schedule.max_count * COLUMNS > 2**30:
        return schedule.table(bounds)
    run = min(cdiv(schedule.segments, THREADS), _MAX_RUN)
    rounds = cdiv(schedule.segments, run * THREADS)

    def body(bounds: Ref, results: Sequence[Ref], firsts: Ref, exchange: Ref) -> None:
        segment = functools.partial(schedule.segment, functools.partial(warps.gather, bounds))

        def number_tiles(i: Int, earlier: jax.Array) -> jax.Array:
            numbers = [(i * THREADS + warps.thread()) * run + j for j in range(run)]
            counts = [jnp.where(number < schedule.segments, segment(number).tiles, 0) for number in numbers]
            before, total = warps.scan(sum(counts, warps.zeros()), exchange)
            for number, first in zip(numbers, itertools.accumulate([earlier + before, *counts]), strict=False):
                warps.scatter(firsts, number, first)
            return earlier + total

        row_tiles = lax.fori_loop(0, rounds, number_tiles, warps.zeros())
        threads.meet()

        def locate(row_tile: jax.Array) -> tuple[RaggedM.Segment, jax.Array]:
            found = warps.zeros()
            for bit in reversed(range((schedule.segments - 1).bit_length())):
                later = jnp.minimum(found + (1 << bit), schedule.segments - 1)
                found = jnp.where(warps.gather(firsts, later) <= row_tile, later, found)
            return segment(found), warps.gather(firsts, found)

        index = warps.numbered(1)
        for column, x in enumerate(schedule.columns(index, lambda i: schedule.tiles(i, locate, row_tiles))):
            warps.scatter(results[0], index * COLUMNS + column, warps.zeros() + x)

    blocks, result = cdiv(schedule.max_count, THREADS), (schedule.max_count * COLUMNS, jnp.int32)
    return warps.call("tiles", body, blocks, schedule.segments, bounds, [result])[0].reshape(-1, COLUMNS)
