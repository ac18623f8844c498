"""What a gradient saves, and which products it runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import BF16, F16, F32, assert_close, in_float64, normal, with_gradients

M, N, K = 512, 256, 128
X, W, V, BIAS, FULL = (jnp.ones(shape, BF16) for shape in [(M, K), (K, N), (N, K), (N,), (M, N)])


def saved(f, *args):
    pull = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], *args)
    return sorted((x.shape, x.dtype.name) for x in jax.tree.leaves(pull))


def problems(f, *args):
    return [plan.problem for plan in jaxgemm.explain(f, *args, device="h100")]


@pytest.mark.quick
@pytest.mark.parametrize(
    "activation, more", [(None, []), ("relu", [((M, N), "int8")]), ("gelu", [((M, N), "bfloat16")])]
)
def test_gemm_saves_one_value_per_element_at_most(activation, more):
    f = functools.partial(jaxgemm.gemm, activation=activation)
    assert saved(lambda x, w, b: f(x, w, bias=b), X, W, BIAS) == sorted(
        [((M, K), "bfloat16"), ((K, N), "bfloat16"), *more]
    )
    assert saved(lambda b: f(X, W, bias=b), BIAS) == more


def test_an_operand_is_saved_only_if_it_is_read():
    assert saved(lambda x: jaxgemm.matmul(x, W, epilogue=jnp.add, operands=(FULL,)), X) == [((K, N), "bfloat16")]
    assert saved(lambda r: jaxgemm.matmul(X, W, epilogue=jnp.multiply, operands=(r,)), FULL) == [((M, N), "bfloat16")]


def test_frozen_weights_cost_no_product_and_no_hidden_array():
    def f(x):
        return jaxgemm.mlp(x, W, V, activation="gelu")

    assert saved(f, X) == [((K, N), "bfloat16"), ((N, K), "bfloat16"), ((M, N), "bfloat16")]
    assert len(problems(with_gradients(f), X)) == 4
    assert len(problems(with_gradients(lambda v: jaxgemm.mlp(X, W, v)), V)) == 3


def test_an_unused_result_is_not_written_and_has_no_gradient_work():
    def f(x):
        return jaxgemm.gemm(x, W, activation="gelu", return_aux=True, return_amax=True).out

    assert [len(p.epilogue.results) for p in problems(f, X)] == [1]
    assert len(problems(with_gradients(f), X)) == 2
    assert not problems(jax.grad(lambda x: jaxgemm.matmul(x, W, epilogue=jax.lax.stop_gradient).sum()), X)


def test_the_derivative_and_the_bias_gradient_ride_in_the_backward_product():
    f = with_gradients(lambda x, w, b, v: jaxgemm.mlp(x, w, v, b_in=b, activation="gelu"))
    (backward,) = [p for p in problems(f, X, W, BIAS, V) if p.epilogue and p.trans_rhs]
    assert [(port.has_m, port.reduction) for port in backward.epilogue.results] == [(True, None), (False, "sum")]


@pytest.mark.quick
@pytest.mark.parametrize(
    "options, name, count", [({}, "jaxgemm_residual", 6), ({}, "other", 7), ({"residual_name": "mine"}, "mine", 6)]
)
def test_a_remat_policy_can_name_the_residuals(options, name, count):
    f = jax.checkpoint(
        functools.partial(jaxgemm.mlp, **options), policy=jax.checkpoint_policies.save_only_these_names(name)
    )
    assert len(problems(with_gradients(f), X, W, V)) == count


def test_a_sum_that_only_fits_after_scaling_is_saved_whole(backend):
    def loss(f):
        return jax.grad(lambda alpha, x: f(alpha, x).astype(F32).mean())

    x, alpha = np.full((8, 8), 200, F16), np.float32(1e-6)
    got = loss(lambda alpha, x: jaxgemm.gemm(x, x, alpha=alpha, activation="tanh", backend=backend))(alpha, x)
    assert_close(got, in_float64(loss(lambda alpha, x: jnp.tanh(alpha * (x @ x))), alpha, x), 1e-4)


def test_a_bias_gradient_is_rounded_once(backend):
    x, bias = np.zeros((4096, 8), F16), np.zeros(8, F16)
    gradient = jax.grad(lambda b: jaxgemm.gemm(x, x[:8], bias=b, scale_out=2.0**-30, backend=backend).sum())(bias)
    assert (gradient == 2.0**-18).all()


@pytest.mark.parametrize("m, k", [(40, 72), (8, 2048)])
def test_the_same_bits_alone_and_in_a_gradient(hopper, m, k):
    x, w, b, v = normal(0, m, k), normal(1, k, 72), normal(2, 72), normal(3, 72, 8)
    for f in (
        lambda x: jaxgemm.gemm(x, w, alpha=0.05, bias=b, activation="gelu"),
        lambda x: jaxgemm.mlp(x, (w, -w), v),
    ):
        np.testing.assert_array_equal(f(x), jax.vjp(f, x)[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_has_the_same_bits_too(hopper, axis):
    def epilogue(acc):
        return (y := jax.nn.relu(acc * 1.1)), y.sum(axis)

    f, x = functools.partial(jaxgemm.matmul, b=normal(1, 64, 128), epilogue=epilogue, out_dtype=F32), normal(0, 128, 64)
    np.testing.assert_array_equal(f(x)[1], jax.vjp(f, x)[0][1])
