"""What the Hopper kernel can run, and how a config maps onto the hardware."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem
from jaxgemm._schedules.tile import BLOCK_K

SLAB = 64  # Rows of one wgmma instruction.
PANEL_BYTES = 128  # Width of the swizzle, and so of every TMA copy.
TMA_ALIGNMENT = 16  # TMA needs every row of an array to start on a multiple of these bytes.
CONSUMERS = 2
MAX_STAGES = 16  # An array of barriers holds 32, and ping-pong takes two per stage.
MAX_EXTENT = 2**31 - 2**20  # Coordinates are int32, and the last tile may reach past the array.

_SHARED_BYTES = 225 * 1024  # Of 227 KiB. The rest is for barriers and tile numbers.
_CHUNK_BYTES = SLAB * PANEL_BYTES
_MAX_ACCUMULATOR = 192 * 128  # f32 values in one warpgroup's registers.
_BF16, _F16, _F32 = np.dtype(jnp.bfloat16), np.dtype(jnp.float16), np.dtype(jnp.float32)
_ALGORITHMS = {_BF16: lax.DotAlgorithmPreset.BF16_BF16_F32, _F16: lax.DotAlgorithmPreset.F16_F16_F32}


def operand_dtype(problem: Problem) -> np.dtype:
    """The type that the tensor cores multiply in."""
    return problem.rhs_dtype if problem.lhs_dtype == _F32 else problem.lhs_dtype


def is_addressable(width: int, dtype: np.dtype) -> bool:
    """Whether TMA can read or write an array with rows of this many elements."""
    return width * dtype.itemsize % TMA_ALIGNMENT == 0


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A tile in wgmma's terms: `a` is the operand taken in slabs, and `b` the other."""

    problem: Problem
    config: Config

    @property
    def a_extent(self) -> int:
        return self.config.block_n if self.config.swap else self.config.block_m

    @property
    def b_extent(self) -> int:
        return self.config.block_m if self.config.swap else self.config.block_n

    @property
    def sharers(self) -> int:
        """Consumer warpgroups that work on one tile."""
        return 1 if self.config.pingpong else CONSUMERS

    @property
    def acc_shape(self) -> tuple[int, int]:
        return self.a_extent // self.sharers, self.b_extent

    @property
    def load_heights(self) -> list[int]:
        """The row counts that lhs is loaded in. Each needs a TMA descriptor, which is slow to compile."""
        block_m, step = self.config.block_m, max(self.config.heights[0], 64)
        return [min(height, block_m) for height in range(step, block_m + step, step)]

    @property
    def consumer_registers(self) -> int:
        """Per thread, of 504 for the three warpgroups. A producer of partial steps needs more than 40."""
        return 224 if self.problem.structure == "ragged_k" else 232

    @property
    def producer_registers(self) -> int:
        return 504 - CONSUMERS * self.consumer_registers

    @property
    def store_dtype(self) -> np.dtype:
        return _F32 if self.config.split_k > 1 else self.problem.out_dtype

    @property
    def chunk_width(self) -> int:
        """A slab of the accumulator is stored this many of its columns at a time."""
        return math.gcd(self.b_extent, PANEL_BYTES // self.store_dtype.itemsize)

    @property
    def chunks(self) -> int:
        return self.acc_shape[0] // SLAB * (self.b_extent // self.chunk_width)

    @property
    def stage_bytes(self) -> int:
        return (self.a_extent + self.b_extent) * BLOCK_K * operand_dtype(self.problem).itemsize

    @property
    def store_slots(self) -> int:
        """Chunks per consumer that fit in the shared memory left by the stages."""
        spare = _SHARED_BYTES - self.config.stages * self.stage_bytes
        return min(self.chunks, spare // (CONSUMERS * _CHUNK_BYTES))

    @property
    def max_stages(self) -> int:
        """The most stages that leave each consumer a slot to store through."""
        return min(MAX_STAGES, (_SHARED_BYTES - CONSUMERS * _CHUNK_BYTES) // self.stage_bytes)


def why_not_problem(problem: Problem) -> str | None:
    """Why no config can run `problem`, or `None` if some can."""
    p, dtype = problem, operand_dtype(problem)
    rounds = p.may_round and p.precision == lax.Precision.DEFAULT and {p.lhs_dtype, p.rhs_dtype} == {dtype, _F32}
    if dtype not in _ALGORITHMS or not (p.lhs_dtype == p.rhs_dtype or rounds):
        return f"the kernels take two bfloat16 or two float16 operands, got {p.lhs_dtype} and {p.rhs_dtype}"
    if p.out_dtype not in (_BF16, _F16, _F32):
        return f"the kernels write bfloat16, float16 or float32, got {p.out_dtype}"
    if isinstance(p.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) and p.precision != _ALGORITHMS[dtype]:
        return f"the kernels compute {_ALGORITHMS[dtype].name}, got precision {p.precision}"
    if max(p.m, p.n, p.k, p.batch * p.groups) > MAX_EXTENT:
        return f"the kernels take axes of at most {MAX_EXTENT} elements"
    return None


def why_not_config(problem: Problem, config: Config) -> str | None:
    """Why `config` cannot run a problem that the kernel supports, or `None` if it can."""
    c, g = config, Geometry(problem, config)
    a_name, b_name = ("block_n", "block_m") if c.swap else ("block_m", "block_n")
    # `b` may be narrower than a panel only where its extent runs down the rows of every copy.
    b_multiple = 8 * c.cluster_n if c.swap and not problem.trans_lhs else SLAB
    if c.cluster_size > 2:
        return f"a cluster has at most 2 blocks, got {c.cluster_m} x {c.cluster_n}"
    if g.a_extent % (SLAB * g.sharers) or g.a_extent > 256:
        return f"{a_name} must be a multiple of {SLAB * g.sharers} and at most 256, got {g.a_extent}"
    if g.b_extent % b_multiple or g.b_extent > 256:
        return f"{b_name} must be a multiple of {b_multiple} and at most 256, got {g.b_extent}"
    if math.prod(g.acc_shape) > _MAX_ACCUMULATOR:
        return f"a {c.block_m} x {c.block_n} tile does not fit in registers"
    if not 2 <= c.stages <= g.max_stages:
        return f"stages must be from 2 to {g.max_stages} for this tile, got {c.stages}"
    if problem.structure == "ragged_m" and c.cluster_m > 1:
        return "cluster_m must be 1 for a ragged M, whose row tiles may lie in different groups"
    if c.row_step and not (problem.structure == "ragged_m" and c.swap):
        return "row_step needs swap=True and a ragged M"
    if c.row_step and (c.row_step % b_multiple or c.block_m % c.row_step):
        return f"row_step must be a multiple of {b_multiple} that divides block_m, got {c.row_step}"
    if c.split_k > 256 or c.raster_width > 256:
        return f"split_k and raster_width must be at most 256, got {c.split_k} and {c.raster_width}"
    return None
