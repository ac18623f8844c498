"""Fast dense and ragged matrix products for JAX."""

from jaxgemm._core.config import Config
from jaxgemm._core.problem import Problem
from jaxgemm._ops.dense import dot_general, matmul
from jaxgemm._ops.ragged import ragged_dot, ragged_dot_general
from jaxgemm._planning.planner import Plan
from jaxgemm._product.explain import explain
from jaxgemm._product.options import interpret

__all__ = [
    "Config",
    "Plan",
    "Problem",
    "dot_general",
    "explain",
    "interpret",
    "matmul",
    "ragged_dot",
    "ragged_dot_general",
]
