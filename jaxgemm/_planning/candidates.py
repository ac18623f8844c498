"""The configs that are worth weighing for a problem."""

import dataclasses
from collections.abc import Iterator

from jaxgemm._backends.hopper import limits
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.traits import SLAB, in_runs, operand_dtype
from jaxgemm._core.config import Config
from jaxgemm._core.device import Device
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem
from jaxgemm._planning.cost import RESIDENT_ELEMENTS
from jaxgemm._schedules import schedule_for

# A cluster shares the larger of its two loads. Sharing the smaller is slower than no cluster.
_TILES = (
    Config(256, 128, swap=True, cluster_n=2),
    Config(128, 256, cluster_m=2),
    Config(128, 256),
    Config(128, 192, pingpong=True, cluster_m=2),
    Config(128, 192, pingpong=True),
    Config(192, 128, pingpong=True, swap=True, cluster_n=2),
    Config(128, 192),
    Config(192, 128, swap=True),
    Config(160, 128, swap=True),
    Config(128, 128, swap=True),
    Config(128, 128, pingpong=True, swap=True),
    Config(96, 128, swap=True),
    Config(128, 64),
    Config(64, 128, swap=True),
    Config(64, 64, pingpong=True, swap=True),
    Config(32, 128, swap=True),
    Config(32, 64, pingpong=True, swap=True),
    Config(16, 128, swap=True),
    Config(16, 64, pingpong=True, swap=True),
)
# These leave more registers to an epilogue, or have room for both halves of a gate.
_EPILOGUE_TILES = (
    Config(192, 128, pingpong=True, swap=True),
    Config(128, 128, pingpong=True),
    Config(128, 128),
    Config(64, 128, pingpong=True),
    Config(16, 128, pingpong=True, swap=True),
    Config(16, 256, swap=True),
    Config(64, 256, swap=True),
)
# Gathered rows cost more to load than a cluster's shared ones, and these multiply the most for each.
_GATHER_TILES = (Config(192, 256, swap=True), Config(160, 256, swap=True), Config(128, 256, swap=True))
# A block row has few rows, and only its blocks can be shared.
_SPARSE_TILES = (Config(128, 256, cluster_n=2), Config(64, 256, swap=True), Config(64, 256, pingpong=True, cluster_n=2))
_SAMPLED_TILES = (Config(256, 128, swap=True), Config(256, 64, pingpong=True, swap=True))
_SPARSE_BAND = 1024  # Columns of the dense operand. Low tiles read it so often that half of that is faster.
_CACHED_BYTES = 32 << 20
_MAX_STAGES = 8  # More do not make up for the store slots that they displace.
_MIN_SPLIT_K = 256
_BAND_ELEMENTS = 12 << 20  # Of lhs, which should stay in the L2 cache while a band crosses N.


def candidates(problem: Problem, device: Device) -> Iterator[Config]:
    more: tuple[Config, ...]
    if problem.structure == "ragged_m":
        more = _GATHER_TILES + _SAMPLED_TILES * problem.is_sampled
    else:
        more = (Config(256, 128, swap=True), *_SPARSE_TILES * bool(problem.run))
    bands = _bands_of_k(problem)
    for config in _TILES + _EPILOGUE_TILES * bool(problem.epilogue) + more * bool(problem.gathered):
        if problem.structure == "ragged_m" and config.swap and config.block_m > 32:
            step = SLAB if in_runs(problem) else 32 if config.block_m > 64 else 16
            config = dataclasses.replace(config, row_step=step)
        config = _deepest(problem, dataclasses.replace(config, raster_width=_raster_width(problem, config)))
        if limits.why_not_config(problem, config):
            continue
        if problem.epilogue:  # K is split only for bare products.
            yield from _with_more_slots(problem, config)
            continue
        yield config if bands == 1 else _deepest(problem, dataclasses.replace(config, split_k=bands))
        if problem.members or bands > 1:
            continue
        # Split K only to fill idle cores.
        blocks = schedule_for(problem, config).max_count * config.cluster_size
        most = min(device.cores // blocks, problem.mean_k // _MIN_SPLIT_K)
        for split_k in sorted({most, most // 2} - {0, 1}):
            yield _deepest(problem, dataclasses.replace(config, split_k=split_k))


def alone(*, swap: bool) -> Config:
    """For an epilogue with no product. A block has a chunk for each consumer, and many blocks share a core."""
    return Config(64, 128, 2, swap=True, raster_width=1) if swap else Config(128, 64, 2, raster_width=1)


def _bands_of_k(p: Problem) -> int:
    """Small sampled blocks read the gathered operand so often that it pays to sum parts which fit the L2 cache."""
    if not (p.blocking and p.is_sampled and p.n <= 32 and p.m >= 8 * p.blocking.source_rows):
        return 1
    source = p.blocking.source_rows * p.k * operand_dtype(p).itemsize
    affordable = source // (p.m * p.n)  # The float32 parts take at most four times that operand's memory.
    return max(min(cdiv(source, _CACHED_BYTES), affordable, p.k // 1024, 256), 1)


def _deepest(problem: Problem, config: Config) -> Config:
    return dataclasses.replace(config, stages=max(min(Geometry(problem, config).max_stages, _MAX_STAGES), 1))


def _with_more_slots(problem: Problem, config: Config) -> Iterator[Config]:
    """A stage less may buy an epilogue a second slot. For the largest dense ping-pong tiles it always pays."""
    is_short = config.stages > 4 and Geometry(problem, config).store_slots == 1
    if is_short:
        yield dataclasses.replace(config, stages=config.stages - 1)
    if not (is_short and not problem.is_ragged and config.pingpong and config.block_m * config.block_n > 128**2):
        yield config


def _raster_width(problem: Problem, config: Config) -> int:
    if not problem.is_ragged:  # Its workers keep in step, and share operands without the cache's help.
        # Where rhs stays in the cache anyway, narrow bands write whole rows at a time, which HBM prefers.
        is_small = problem.epilogue and problem.k * problem.n <= RESIDENT_ELEMENTS
        return 2 if is_small else config.raster_width
    if problem.run and problem.structure == "ragged_k":
        return _SPARSE_BAND // (config.block_n * config.cluster_n * (2 if config.block_m <= SLAB else 1))
    return max(4, min(_BAND_ELEMENTS // (config.block_m * config.cluster_m * problem.mean_k), 16))
