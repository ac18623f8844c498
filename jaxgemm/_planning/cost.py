"""Estimates how long a product takes on an H100, in microseconds.

Group sizes are unknown while planning, so groups are taken to be uneven and to cover all rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxgemm._backends.hopper import instructions
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.traits import (
    block_k,
    is_addressable,
    is_copied,
    is_packed,
    is_tf32,
    operand_dtype,
    picks_rows,
)
from jaxgemm._core.config import Config
from jaxgemm._core.device import Device
from jaxgemm._core.epilogue import Port
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem, Side
from jaxgemm._schedules import schedule_for


class Rates(NamedTuple):
    """A least-squares fit to timings of the candidate configs on an H100 80GB HBM3."""

    launch: float = 1.94
    cluster_launch: float = 0.799
    extra_kernel: float = 1.31
    table: float = 2.3  # Computing a ragged schedule.
    step: float = 0.0869  # The least that a K step takes.
    multiply: float = 0.0209  # Per K step and 1024 accumulator elements.
    load: float = 0.00493  # Per KiB that one block fetches from the L2 cache.
    crowded_load: float = 0.00208  # More per KiB, when all blocks fetch.
    drifting_load: float = 0.00205  # More per KiB, when they are out of step.
    straddling: float = 1.95  # The surcharge on rows that do not start on cache lines.
    paired_pingpong: float = 0.0563  # The surcharge on a dense ping-pong step in a cluster.
    partial_step: float = 0.582  # Per panel.
    tile: float = 0.0103
    store: float = 0.0525  # Per chunk of an accumulator.
    store_wait: float = 0.0325  # More per chunk, shared among the store slots.
    unaligned_store: float = 0.321  # More per chunk, without TMA.
    memory: float = 0.282  # Per MB to or from HBM.
    tail: float = 0.0149  # Tiles' time lost at the end of a first-come schedule.
    core_sharpness: float = 3.8  # How closely costs that overlap approach their maximum.
    memory_sharpness: float = 2.29
    latency: float = 0.0  # Of a load, shared among the stages in flight.
    uncached_load: float = 0.0  # More per KiB, for each doubling of a dense rhs past what the L2 cache keeps.
    instruction: float = 0.0  # Per chunk, for each that an epilogue spends on an element.
    crossing: float = 0.0  # Per chunk, for a reduction across warps.
    spilling: float = 0.0  # Per tile, where operands and crossings overflow the registers that a large tile leaves.
    swapped: float = 0.0  # The surcharge on a dense step with `swap`.
    gather: float = 0.0017  # More per step and KiB of gathered rows.
    pingpong_gather: float = 0.0027  # And more again, but not for sampled blocks.


RATES = Rates()
FUSED_RATES = Rates(
    step=0.0205,
    multiply=0.0205,
    load=0.00837,
    crowded_load=0.00202,
    store=0.332,
    store_wait=0.0917,
    memory=0.3,
    core_sharpness=11.7,
    memory_sharpness=2.22,
    latency=0.879,
    uncached_load=0.00024,
    instruction=0.00656,
    crossing=0.779,
    spilling=2.08,
    swapped=0.0163,
)  # Fitted to products with epilogues.
# Where several products share a launch, each step looks up its arrays, and the blocks are never in step.
SHARED_RATES = {"step": 0.17, "load": 0.0105, "crowded_load": 0, "uncached_load": 0, "straddling": 1.3}
SHARED_RATES |= {"tile": 0.33, "memory": 0.33, "core_sharpness": 11.7}
RESIDENT_ELEMENTS = 6 << 20
_SHARED_PASS_ELEMENTS = 1 << 22
_SIDES: tuple[Side, Side] = "lhs", "rhs"
_IDLE_BYTES = 48 << 20  # Copying these takes about as long as the XLA back end's many small kernels.


def is_aligned(problem: Problem) -> bool:
    return not any(_unaligned(problem))


class Share(NamedTuple):
    """What a product adds to a launch that it shares. All but `waves` are times."""

    waves: float  # Its blocks per core.
    tile: float  # From the end of one tile to that of the next.
    span: float  # From the start of a tile to its end.
    memory: float
    copies: float

    @property
    def microseconds(self) -> float:
        return _overlapped(RATES.memory_sharpness, self.waves * self.tile, self.memory) + self.copies


def hopper_microseconds(problem: Problem, config: Config, device: Device) -> float:
    p, c, r = problem, config, _rates(problem)
    cluster = (c.cluster_size > 1) * r.cluster_launch
    if p.members:
        return cluster + shared_microseconds([share(own, c, device) for own in p.members])
    waves, tile, span, memory, copies = share(p, c, device, is_alone=True)
    turns = waves + r.tail if p.is_ragged and waves > 1 else math.ceil(waves)
    busy = _overlapped(r.memory_sharpness, (turns - 1) * tile + span, memory)
    total = r.launch + busy + cluster + p.is_ragged * r.table + copies
    if c.split_k > 1:
        total += r.extra_kernel + r.memory * c.split_k * math.prod(p.out_shape) * 4e-6
    return total


def shared_microseconds(shares: Sequence[Share]) -> float:
    """The last wave has the shortest tiles, and leaves cores idle."""
    waves, _, _, memory, copies = map(sum, zip(*shares, strict=True))
    last = min(shares, key=lambda own: own.span)
    work = sum(own.waves * own.tile for own in shares) + (-waves % 1 - 1) * last.tile + last.span
    busy = _overlapped(RATES.memory_sharpness, max(work, *(own.span for own in shares)), memory)
    return RATES.launch + busy + copies


def alone_microseconds(problem: Problem, config: Config, device: Device) -> float:
    """Of a dense product on the faster back end, given the kernel's best config. cuBLAS copies nothing."""
    kernel = hopper_microseconds(problem, config, device)
    if is_aligned(problem) or is_tf32(problem):
        return kernel - _copy_microseconds(problem)
    return min(kernel, unaligned_xla_microseconds(problem))


def suits_shared_pass(problem: Problem) -> bool:
    """Whether an epilogue with no product is so small that a launch of its own would show."""
    return problem.n % 16 == 0 and math.prod(problem.out_shape) <= _SHARED_PASS_ELEMENTS


def share(problem: Problem, config: Config, device: Device, *, is_alone: bool = False) -> Share:
    p, c, r, g = problem, config, _rates(problem), Geometry(problem, config)
    r = r if is_alone else r._replace(**SHARED_RATES)
    is_dense = not p.is_ragged
    row_tiles, height = _row_tiles(p, c)
    waves = row_tiles * schedule_for(p, c).col_tiles * c.cluster_size * c.split_k / device.cores

    lhs_cost, rhs_cost = (1 + r.straddling * (n % 8 == 0 and n % 64 != 0) for n in p.row_lengths[:2])
    load_kib = (lhs_cost * max(height, g.load_heights[0]) / c.cluster_n + rhs_cost * c.block_n / c.cluster_m) / 8
    drift = r.uncached_load * max(math.log2(p.k * p.n / RESIDENT_ELEMENTS), 0) if is_dense else r.drifting_load
    load = load_kib * (r.load + min(waves, 1) * (r.crowded_load + drift))
    least = r.step + r.latency / (c.stages - 1 - c.pingpong + 0.5)
    step = _overlapped(r.core_sharpness, least, r.multiply * height * c.block_n / 1024, load)
    step *= 1 + r.paired_pingpong * (is_dense and c.pingpong and c.cluster_size > 1) + r.swapped * (is_dense and c.swap)
    if picks_rows(p):
        rate = r.gather + r.pingpong_gather * (c.pingpong and not p.is_sampled)
        step += (c.block_n if p.gathered == "rhs" else height) / 8 * rate
    if p.structure == "ragged_k":
        loop = (p.mean_k / block_k(p) + 0.5) / c.split_k * step
        loop = _overlapped(r.core_sharpness, loop, r.partial_step * (c.block_m + c.block_n) / 64)
    else:
        loop = cdiv(p.k, block_k(p) * c.split_k) * step

    unaligned = sum(not is_addressable(p.out_n, dtype) for dtype in g.stream_dtypes)
    chunk = len(g.stream_dtypes) * r.store + r.store_wait / g.store_slots + r.unaligned_store * unaligned
    chunk *= g.chunk_width / 64 if p.gathered else 1
    chunk += r.instruction * instructions.count(g.epilogue) * g.chunk_width / 64
    loaded = sum(1 + port.packed for port in g.epilogue.operands if port.is_matrix)
    pressure = loaded + 2 * g.crossings + bool(p.gathered)
    chunk += r.crossing * g.crossings
    loop += r.spilling * max(pressure - 1, 0) ** 2 * (math.prod(g.acc_shape) > 128 * (96 if pressure > 3 else 128))
    store = r.tile + g.chunks * chunk * height / c.block_m
    tile = (loop + _overlapped(r.core_sharpness, loop, store)) / 2 if c.pingpong else loop + store
    return Share(
        waves,
        tile,
        loop + store,
        r.memory * sum(_megabytes(p)),
        _copy_microseconds(p) if is_alone else _pack_microseconds(p),
    )


def repays_copies(problem: Problem, config: Config, device: Device) -> bool:
    """Whether the kernel with an epilogue beats XLA's dense product followed by a pass over float32 sums."""
    second_pass = RATES.extra_kernel + RATES.memory * 8e-6 * math.prod(problem.out_shape)
    if is_aligned(problem) or is_tf32(problem):
        return _copy_microseconds(problem) < second_pass
    return hopper_microseconds(problem, config, device) < unaligned_xla_microseconds(problem) + second_pass


def copies_idle_groups(p: Problem) -> bool:
    """Whether the kernel's copy of all weights costs more than XLA's way, which picks out a group's for each row."""
    idle = (1 if p.shared_rhs else p.batch) * p.groups - 2 * p.batch * p.m
    return (
        p.structure == "ragged_m" and is_copied(p, "rhs") and idle * p.k * p.n * operand_dtype(p).itemsize > _IDLE_BYTES
    )


def gather_microseconds(problem: Problem) -> float:
    """Of copying the rows that the kernel would gather. Their source is several times smaller."""
    return RATES.extra_kernel + 1.3 * RATES.memory * _megabytes(problem)[problem.gathered == "rhs"]


def _copy_microseconds(p: Problem) -> float:
    transposed = is_tf32(p) and p.trans_lhs, is_tf32(p) and not p.trans_rhs
    copies = zip(_megabytes(p)[:2], _unaligned(p)[:2], transposed, strict=True)
    return sum(RATES.extra_kernel + 2 * RATES.memory * size for size, *reasons in copies if any(reasons))


def _pack_microseconds(p: Problem) -> float:
    """Of a member's copies. A pack is padded, and in tf32 copied twice. A few members share its launch."""
    sizes = zip(_SIDES, _megabytes(p), strict=False)
    return sum(
        RATES.extra_kernel / 4 + 4 * RATES.memory * size
        if is_packed(p, side)
        else RATES.extra_kernel + 2 * RATES.memory * size
        for side, size in sizes
        if is_copied(p, side)
    )


def unaligned_xla_microseconds(problem: Problem) -> float:
    """About the best that XLA reaches on such rows, which is less when both operands have them."""
    p = problem
    teraflops = 160 if all(_unaligned(p)[:2]) else 270
    return 4 + max(2e-6 * p.batch * p.m * p.n * p.k / teraflops, RATES.memory * sum(_megabytes(p)))


def _rates(problem: Problem) -> Rates:
    return FUSED_RATES if problem.epilogue else RATES


def _overlapped(sharpness: float, *times: float) -> float:
    return float(sum(t**sharpness for t in times) ** (1 / sharpness))


def _row_tiles(p: Problem, c: Config) -> tuple[float, float]:
    """The expected number of rows of tiles, and their height."""
    if p.structure != "ragged_m":
        return schedule_for(p, c).row_tiles, c.block_m
    groups = _groups_with_rows(p)
    rows, step = p.m / groups, c.heights[0]
    tiles = max(rows / c.block_m + 0.5, 1)
    return p.batch * groups * tiles, min(max(rows + step / 2, step) / tiles, c.block_m)


def _groups_with_rows(p: Problem) -> float:
    return p.groups * -math.expm1(-p.m / p.groups) if p.structure == "ragged_m" else 1


def _megabytes(p: Problem) -> tuple[float, float, float]:
    """What must be read of lhs and rhs, and what else is read or written."""
    unit = operand_dtype(p).itemsize * 1e-6
    lhs = (1 if p.shared_lhs else p.batch) * p.m * p.k * unit
    rhs = (1 if p.shared_rhs else p.batch) * _groups_with_rows(p) * p.k * p.n * unit
    ports = (*p.epilogue.operands, *p.epilogue.results) if p.epilogue else [Port(p.out_dtype)]
    element = sum(port.dtype.itemsize * (1 + port.packed) for port in ports if port.is_matrix)
    if p.run:  # The groups gather the same rows, mostly from the cache.
        lhs, rhs = (lhs / p.groups, rhs) if p.gathered == "lhs" else (lhs, rhs / p.groups)
    return lhs, rhs, p.out_matrices * p.m * p.out_n * element * 1e-6


def _unaligned(p: Problem) -> list[bool]:
    dtypes = (operand_dtype(p), operand_dtype(p), p.out_dtype)
    return [not is_addressable(length, dtype) for length, dtype in zip(p.row_lengths, dtypes, strict=True)]
