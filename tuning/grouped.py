"""Independent products of different shapes as workloads. The operands are each product's in turn."""

from collections.abc import Sequence
from typing import Any

import jax

import jaxgemm
from jaxgemm._core.sequences import evenly
from tuning.workload import Contender, Operand, Workload, traffic

# Product i has sizes of M (1 + i % 7), N (1 + i % 5) and K (1 + i % 3).
WORKLOADS = {"grouped": "x @ w", "grouped-gelu": "gelu(x @ w + bias)"}


def workload(name: str, sizes: Sequence[int]) -> Workload:
    count, m, n, k = sizes
    shapes, is_fused = [(m * (1 + i % 7), n * (1 + i % 5), k * (1 + i % 3)) for i in range(count)], name != "grouped"
    operands = [
        x for m, n, k in shapes for x in (Operand((m, k)), Operand((k, n), scale=k**-0.5), *[Operand((n,))] * is_fused)
    ]
    epilogue = _biased_gelu if is_fused else None

    def ours(*arrays: jax.Array) -> list[jax.Array]:
        lhs, rhs, more = zip(*((x, w, more) for x, w, *more in evenly(arrays, count)), strict=True)
        return jaxgemm.grouped_matmul(lhs, rhs, epilogue=epilogue, operands=more)

    def apart(*arrays: jax.Array) -> list[jax.Array]:
        return [jaxgemm.matmul(x, w, epilogue=epilogue, operands=more) for x, w, *more in evenly(arrays, count)]

    def plain(*arrays: jax.Array) -> list[jax.Array]:
        return [_biased_gelu(x @ w, *more) if more else x @ w for x, w, *more in evenly(arrays, count)]

    def in_torch(*arrays: Any) -> list[Any]:
        import torch

        return [
            torch.nn.functional.gelu(torch.addmm(*more, x, w), approximate="tanh") if more else x @ w
            for x, w, *more in evenly(arrays, count)
        ]

    contenders = [
        Contender("jaxgemm", ours),
        Contender("jaxgemm-unfused", apart),
        Contender("jax", plain),
        Contender("torch", in_torch),
    ]
    return Workload(operands, plain, contenders, sum(2 * m * n * k for m, n, k in shapes), traffic(plain, operands))


def _biased_gelu(z: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.gelu(z + bias)
