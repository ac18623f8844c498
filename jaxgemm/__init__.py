"""Fast dense, ragged, grouped and block-sparse matrix products for JAX, with fused epilogues and expert layers."""

from jaxgemm import blas
from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem
from jaxgemm._ops.block_sparse import BlockSparse
from jaxgemm._ops.dense import dot_general, matmul
from jaxgemm._ops.explain import explain
from jaxgemm._ops.gemm import GemmResult, gemm
from jaxgemm._ops.grouped import grouped_matmul
from jaxgemm._ops.layers import glu, mlp
from jaxgemm._ops.moe import moe
from jaxgemm._ops.ragged import ragged_dot, ragged_dot_general
from jaxgemm._ops.routing import Routing, combine, dispatch, sort_by_expert
from jaxgemm._ops.sampled import sampled_matmul
from jaxgemm._planning.planner import Plan
from jaxgemm._product.options import interpret

__all__ = [
    "BlockSparse",
    "Config",
    "GemmResult",
    "Plan",
    "Problem",
    "Routing",
    "blas",
    "combine",
    "dispatch",
    "dot_general",
    "explain",
    "gemm",
    "glu",
    "grouped_matmul",
    "interpret",
    "matmul",
    "mlp",
    "moe",
    "ragged_dot",
    "ragged_dot_general",
    "sampled_matmul",
    "sort_by_expert",
]
