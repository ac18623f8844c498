"""Bad arguments raise while tracing, and the message names the cause."""

import inspect

import jax
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm import Config, dot_general, matmul, ragged_dot, ragged_dot_general
from tests.oracle import BF16, F32, WEIGHT_GRADIENT

pytestmark = pytest.mark.quick
X, W, SIZES = np.ones((8, 8), BF16), np.ones((2, 8, 8), BF16), np.array([3, 4])
NN = (((1,), (0,)), ((), ()))
Numbers = lax.RaggedDotDimensionNumbers

CASES = [
    (ValueError, "same K, got 8 and 5", lambda: matmul(X, X[:5])),
    (ValueError, "batch axes of a and b must broadcast", lambda: matmul(W, np.ones((3, 8, 8)))),
    (ValueError, "at least one axis", lambda: matmul(X, 2.0)),
    (TypeError, "a must be an array, got list", lambda: matmul([[1.0]], X)),
    (ValueError, "backend must be .* got 'cuda'", lambda: matmul(X, X, backend="cuda")),
    (TypeError, "out_dtype .* got 'half-ish'", lambda: matmul(X, X, out_dtype="half-ish")),
    (ValueError, "(?i)precision", lambda: matmul(X, X, precision="best")),
    (TypeError, "config must be a jaxgemm.Config", lambda: matmul(X, X, config={"block_m": 128})),
    (ValueError, "backend='xla'", lambda: matmul(X, X, backend="xla", config=Config(128, 128))),
    (TypeError, "float32 operands, got int8", lambda: matmul(X.astype("int8"), X, backend="hopper")),
    (TypeError, "do not compute precision", lambda: matmul(X, X, precision="F32_F32_F32", backend="hopper")),
    (ValueError, "block_m must be a multiple of 128", lambda: matmul(X, X, config=Config(64, 128))),
    (ValueError, "does not fit in registers", lambda: matmul(X, X, config=Config(256, 256, stages=2))),
    (ValueError, "stages must be from 2 to 4", lambda: matmul(X, X, config=Config(128, 256, stages=5))),
    (ValueError, "row_step needs", lambda: matmul(X, X, config=Config(128, 128, row_step=32))),
    (ValueError, "cluster_m must be 1", lambda: ragged_dot(X, W, SIZES, config=Config(128, 128, cluster_m=2))),
    (ValueError, "Config.split_k must be at least 1", lambda: Config(128, 128, split_k=0)),
    (TypeError, "Config.block_m must be an int", lambda: Config(128.0, 128)),
    (TypeError, "dimension_numbers must be", lambda: dot_general(X, X, (1, 0))),
    (ValueError, "distinct axes of rhs", lambda: dot_general(X, X, (((1,), (2,)), ((), ())))),
    (ValueError, "contracting axes must have equal lengths", lambda: dot_general(X, X[:5], NN)),
    (ValueError, "reduction_order", lambda: dot_general(X, X, NN, reduction_order="sequential")),
    (ValueError, "reduction_order", lambda: ragged_dot(X, W, SIZES, reduction_order="sequential")),
    (ValueError, r"rhs \[G, K, N\], got shapes", lambda: ragged_dot(X, X, SIZES)),
    (ValueError, "contracting axes must have equal lengths", lambda: ragged_dot(X[:, :5], W, SIZES)),
    (TypeError, "group_sizes must hold integers", lambda: ragged_dot(X, W, SIZES / 1)),
    (TypeError, "group_sizes must be an array, got list", lambda: ragged_dot(X, W, [3, 4])),
    (ValueError, "exactly 2 groups unless group_offset", lambda: ragged_dot(X, W, np.array([1, 2, 3]))),
    (ValueError, "at least the 2 local groups", lambda: ragged_dot(X, W, SIZES[:1], group_offset=0)),
    (ValueError, r"group_sizes must have shape \[G\]", lambda: ragged_dot(X, W, SIZES[None])),
    (ValueError, "group_offset must have shape", lambda: ragged_dot(X, W, SIZES, group_offset=SIZES)),
    (TypeError, "group_offset must hold integers", lambda: ragged_dot(X, W, SIZES, group_offset=1.0)),
    (ValueError, "(?i)precision", lambda: ragged_dot(X, W, SIZES, F32)),  # Megablox's order of arguments.
    (TypeError, "RaggedDotDimensionNumbers", lambda: ragged_dot_general(X, W, SIZES, NN)),
    (ValueError, "lhs_ragged_dimensions", lambda: ragged_dot_general(X, X, SIZES, Numbers(NN, [2], []))),
    (ValueError, "rhs_group_dimensions must name", lambda: ragged_dot_general(X, X, SIZES, Numbers(NN, [0], [0]))),
    (ValueError, "rhs_group_dimensions must be empty", lambda: ragged_dot_general(X, X, SIZES, Numbers(NN, [1], [1]))),
    (ValueError, "num_groups", lambda: ragged_dot_general(X, X, SIZES, WEIGHT_GRADIENT, num_groups=-1)),
    (ValueError, "at most .* rows", lambda: ragged_dot(jax.numpy.ones((2**31, 8), BF16), W, SIZES)),
    (ValueError, "device must be", lambda: jaxgemm.explain(matmul, X, X, device="h1000")),
]


@pytest.mark.parametrize("error, message, call", CASES, ids=[message for _, message, _ in CASES])
def test_bad_argument(error, message, call):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_a_named_back_end_never_falls_back():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="need a Hopper GPU"):
        matmul(X, X, backend="hopper")


@pytest.mark.parametrize("name", ["dot_general", "ragged_dot", "ragged_dot_general"])
def test_signatures_extend_those_of_lax(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (jaxgemm, lax))
    positional = [[p.name for p in params.values() if p.kind == p.POSITIONAL_OR_KEYWORD] for params in (ours, theirs)]
    assert positional[0] == positional[1]
    assert theirs.keys() <= ours.keys()
