"""What the Hopper kernel cannot run, and why."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from jaxgemm._backends.hopper import instructions
from jaxgemm._backends.hopper.geometry import GATHERED_ROWS, MAX_CLUSTER, Geometry
from jaxgemm._backends.hopper.traits import (
    ALGORITHMS,
    BF16,
    F16,
    F32,
    LEAST_TF32_RUN,
    SLAB,
    TMA_ALIGNMENT,
    in_runs,
    is_addressable,
    is_tf32,
    needs_rescaling,
    operand_dtype,
    picks_rows,
)
from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem
from jaxgemm._schedules.tile import BLOCK_K

MAX_EXTENT = 2**31 - 2**20  # Coordinates are int32, and the last tile may reach past the array.
_MAX_ACCUMULATOR = 192 * 128  # f32 values in one warpgroup's registers.
_MAX_ARRAYS = 200  # Each may need a TMA descriptor of 128 bytes, and a kernel has 32 KiB of parameters.
_MAX_MEMBER = 1 << 27  # Elements of its output. Each tile has a row in a constant table.
_RESCALED = "a float32 cotangent is rescaled"


def why_not_problem(problem: Problem) -> str | None:
    """Why no config can run the product in `problem`, or `None` if some can."""
    p, dtype = problem, operand_dtype(problem)
    if not {p.lhs_dtype, p.rhs_dtype} <= {BF16, F16, F32}:
        return f"the kernels take bfloat16, float16 or float32 operands, got {p.lhs_dtype} and {p.rhs_dtype}"
    if p.out_dtype not in (BF16, F16, F32):
        return f"the kernels write bfloat16, float16 or float32, got {p.out_dtype}"
    if isinstance(p.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        if p.precision not in ALGORITHMS or (dtype == F16 and not p.lhs_dtype == p.rhs_dtype == F16):
            return f"the kernels do not compute precision {p.precision} from {p.lhs_dtype} and {p.rhs_dtype}"
    elif dtype == F32 and p.precision not in (lax.Precision.DEFAULT, lax.Precision.HIGH):
        return f"the kernels multiply float32 as tf32, which precision {p.precision} does not allow"
    if p.gathered and not can_gather(p):
        return (
            _RESCALED
            if needs_rescaling(p)
            else f"in tf32, a block's and the matrix's summed axes need a common divisor of at least {LEAST_TF32_RUN}"
        )
    if max(p.m, p.n, p.k + p.groups * BLOCK_K * is_tf32(p), p.batch * p.groups) > MAX_EXTENT:
        return f"the kernels take axes of at most {MAX_EXTENT} elements"
    return None


def why_not_epilogue(problem: Problem) -> str | None:
    assert problem.epilogue
    return _RESCALED if needs_rescaling(problem) else instructions.why_not(problem.epilogue)


def can_gather(problem: Problem) -> bool:
    """Whether the kernel reads the ragged rows from an array that XLA need not first rearrange."""
    if is_tf32(problem):  # A row's bytes must fit 32 bits.
        return in_runs(problem) or (problem.structure == "ragged_m" and problem.k < 2**29)
    return not needs_rescaling(problem)


def can_join(problem: Problem) -> bool:
    """Whether it may be a member of a grouped problem."""
    return problem.batch * max(problem.m, SLAB) * max(problem.n, SLAB) <= _MAX_MEMBER


def max_members(problem: Problem) -> int:
    """How many products like this one a launch can take."""
    ports = len(problem.epilogue.operands + problem.epilogue.results) if problem.epilogue else 1
    return max(_MAX_ARRAYS // (2 + ports), 1)


def can_sort(choices: int, experts: int, weights: Sequence[np.dtype]) -> bool:
    """Each block reads a count for every block and expert, so past these sizes XLA's sort is faster."""
    return 0 < choices * max(experts, 128) <= 2**29 and 0 < experts <= 2048 and set(weights) <= {BF16, F16, F32}


def can_sum_rows(shape: Sequence[int], dtype: np.dtype, index: Sequence[int]) -> bool:
    """Given the shapes of the rows and of their index. A small sum is left for XLA to fuse."""
    if len(shape) > 2 or dtype not in (BF16, F16, F32) or not is_addressable(shape[1], dtype):
        return False
    pieces = max(shape[0], index[0]) * shape[1] * dtype.itemsize // TMA_ALIGNMENT
    return 2**18 <= pieces <= MAX_EXTENT and shape[0] > 0 and index[1] <= 16 and 0 < math.prod(index) <= MAX_EXTENT


def why_not_config(problem: Problem, config: Config) -> str | None:
    """Why `config` cannot run a problem that the kernel supports, or `None` if it can."""
    c, g = config, Geometry(problem, config)
    a_name, b_name = ("block_n", "block_m") if c.swap else ("block_m", "block_n")
    # `b` may be narrower than a panel only where its extent runs down the rows of every copy.
    b_multiple = 8 * c.cluster_n if c.swap and not problem.trans_lhs else SLAB
    if c.cluster_size > MAX_CLUSTER:
        return f"a cluster has at most {MAX_CLUSTER} blocks, got {c.cluster_m} x {c.cluster_n}"
    if g.a_extent % (SLAB * g.sharers) or g.a_extent > 256:
        return f"{a_name} must be a multiple of {SLAB * g.sharers} and at most 256, got {g.a_extent}"
    if g.b_extent % b_multiple or g.b_extent > 256:
        return f"{b_name} must be a multiple of {b_multiple} and at most 256, got {g.b_extent}"
    if math.prod(g.acc_shape) > _MAX_ACCUMULATOR:
        return f"a {c.block_m} x {c.block_n} tile does not fit in registers"
    if g.epilogue.gated and (g.acc_shape[0] if c.swap else g.acc_shape[1]) % (2 * SLAB):
        multiple = 2 * SLAB * (g.sharers if c.swap else 1)
        return f"block_n counts the gate and the up projection, and must be a multiple of {multiple}, got {c.block_n}"
    if g.epilogue.gated and g.epilogue.packing == "interleaved" and c.swap:
        return "an interleaved gate needs swap=False"
    if not 2 <= c.stages <= g.max_stages:
        what = "tile and what its epilogue stores, residuals included" if problem.epilogue else "tile"
        return f"stages must be from 2 to {g.max_stages} for this {what}, got {c.stages}"
    if problem.structure == "ragged_m" and c.cluster_m > 1:
        return "cluster_m must be 1 for a ragged M, whose row tiles may lie in different groups"
    if picks_rows(problem) and (c.cluster_n if problem.gathered == "lhs" else c.cluster_m) > 1:
        return f"a cluster cannot share its loads of {problem.gathered}, which is gathered"
    if in_runs(problem) and problem.structure == "ragged_m" and c.heights[0] % SLAB:
        return f"block_m and row_step must be multiples of {SLAB} for these blocks, got {c.block_m} and {c.row_step}"
    if picks_rows(problem) and c.block_m % GATHERED_ROWS:
        return f"block_m must be a multiple of {GATHERED_ROWS} for gathered rows, got {c.block_m}"
    if c.row_step and not (problem.structure == "ragged_m" and c.swap):
        return "row_step needs swap=True and a ragged M"
    if c.row_step and (c.row_step % b_multiple or c.block_m % c.row_step):
        return f"row_step must be a multiple of {b_multiple} that divides block_m, got {c.row_step}"
    if problem.members and c.split_k > 1:
        return "the members of a grouped problem do not split K"
    if c.split_k > 256 or c.raster_width > 256:
        return f"split_k and raster_width must be at most 256, got {c.split_k} and {c.raster_width}"
    return None
