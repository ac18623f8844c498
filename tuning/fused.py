"""Products with epilogues, and MLP blocks, as workloads. Each takes `x [m, k]` to a width of `n`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from tuning.workload import Contender, Function, Operand, Workload, traffic


def gelu(m: int, n: int, k: int, *, gradients: bool) -> Workload:
    def cublaslt(x: Any, w: Any, b: Any) -> Any:
        import torch

        return torch._addmm_activation(b, x, w, use_gelu=True)

    return _workload(
        [Operand((m, k)), _weight(k, n), Operand((n,))],
        ours=lambda x, w, b: jaxgemm.gemm(x, w, bias=b, activation="gelu"),
        plain=lambda x, w, b: jax.nn.gelu(x @ w + b),
        peers=[] if gradients else [Contender("torch", cublaslt)],  # It has no derivative.
        bare=[(m, n, k)],
    )


def gate(m: int, n: int, k: int, *, gradients: bool) -> Workload:
    def epilogue(acc: jax.Array, b: jax.Array, r: jax.Array) -> jax.Array:
        return jax.nn.silu(acc + b) * r

    return _workload(
        [Operand((m, k)), _weight(k, n), Operand((n,)), Operand((m, n))],
        ours=lambda x, w, b, r: jaxgemm.matmul(x, w, epilogue=epilogue, operands=(b, r)),
        plain=lambda x, w, b, r: epilogue(x @ w, b, r),
        peers=[],
        bare=[(m, n, k)],
    )


def swiglu(layout: Any, m: int, n: int, k: int, *, gradients: bool) -> Workload:
    def tokamax_glu(x: jax.Array, *w_in: jax.Array) -> jax.Array:
        import tokamax

        weights = w_in[0].reshape(k, 2, n) if layout else w_in
        return tokamax.gated_linear_unit(x, weights, activation=jax.nn.silu, implementation="mosaic")

    return _workload(
        [Operand((m, k)), *_gated_weights(layout, k, n)],
        ours=lambda x, *w_in: jaxgemm.glu(x, w_in[0] if layout else w_in, gate_layout=layout),
        plain=lambda x, *w_in: _swiglu(jax.nn.silu, layout, x, w_in),
        peers=[] if layout == "interleaved" else [Contender("tokamax", tokamax_glu, "mosaic")],
        bare=[(m, n, k)] * 2,
    )


def mlp_gelu(m: int, n: int, k: int, *, gradients: bool) -> Workload:
    def eager(x: Any, w_in: Any, w_out: Any, b_in: Any, b_out: Any) -> Any:
        import torch

        return torch.addmm(b_out, torch.nn.functional.gelu(torch.addmm(b_in, x, w_in), approximate="tanh"), w_out)

    return _workload(
        [Operand((m, k)), _weight(k, n), _weight(n, k), Operand((n,)), Operand((k,))],
        ours=lambda x, w_in, w_out, b_in, b_out: jaxgemm.mlp(x, w_in, w_out, activation="gelu", b_in=b_in, b_out=b_out),
        plain=lambda x, w_in, w_out, b_in, b_out: jax.nn.gelu(x @ w_in + b_in) @ w_out + b_out,
        peers=[Contender("torch", eager)],
        bare=[(m, n, k), (m, k, n)],
    )


def mlp_swiglu(layout: Any, m: int, n: int, k: int, *, gradients: bool) -> Workload:
    def eager(x: Any, w_out: Any, *w_in: Any) -> Any:
        import torch

        return _swiglu(torch.nn.functional.silu, layout, x, w_in) @ w_out

    return _workload(
        [Operand((m, k)), _weight(n, k), *_gated_weights(layout, k, n)],
        ours=lambda x, w_out, *w_in: jaxgemm.mlp(x, w_in[0] if layout else w_in, w_out, gate_layout=layout),
        plain=lambda x, w_out, *w_in: _swiglu(jax.nn.silu, layout, x, w_in) @ w_out,
        peers=[Contender("torch", eager)],
        bare=[(m, n, k), (m, n, k), (m, k, n)],
    )


_LAYOUTS = {"": None, "-halves": "halves", "-interleaved": "interleaved"}
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "gelu": gelu,
    "gate": gate,
    **{f"swiglu{suffix}": functools.partial(swiglu, layout) for suffix, layout in _LAYOUTS.items()},
    "mlp-gelu": mlp_gelu,
    **{f"mlp-swiglu{suffix}": functools.partial(mlp_swiglu, layout) for suffix, layout in _LAYOUTS.items()},
}


def _workload(
    operands: Sequence[Operand],
    ours: Function,
    plain: Function,
    peers: Sequence[Contender],
    bare: Sequence[tuple[int, int, int]],
) -> Workload:
    contenders = [Contender("jaxgemm", ours), Contender("jax", plain), *peers]
    return Workload(operands, plain, contenders, sum(2 * m * n * k for m, n, k in bare), traffic(plain, operands), bare)


def _weight(k: int, n: int) -> Operand:
    """Scaled so that the product has unit variance, which is where activations bend."""
    return Operand((k, n), scale=k**-0.5)


def _gated_weights(layout: str | None, k: int, n: int) -> list[Operand]:
    return [_weight(k, 2 * n)] if layout else [_weight(k, n)] * 2


def _swiglu(silu: Function, layout: str | None, x: Any, w_in: Sequence[Any]) -> Any:
    gate, up = gate_and_up(layout, [x @ w for w in w_in])
    return silu(gate) * up


def gate_and_up(layout: str | None, products: Sequence[Any]) -> Sequence[Any]:
    """Unpacks the products with `w_in`, which are JAX's arrays or PyTorch's."""
    if layout is None:
        return products
    (both,) = products
    if layout == "interleaved":
        return both[:, ::2], both[:, 1::2]
    # The gradient of a split is one concatenation, and that of each slice a padded copy.
    return both.chunk(2, dim=1) if hasattr(both, "chunk") else jnp.split(both, 2, axis=1)
