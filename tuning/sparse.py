"""Products with a block-sparse matrix as workloads. The operands are the pattern and two factors."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tuning.workload import Contender, Function, Operand, Workload, traffic

# A is the sparse [M, K] matrix.
WORKLOADS = {
    "sparse": "A @ x",
    "sparse-power-law": "the same, where the length of a block row falls with its rank",
    "sparse-transposed": "A.T @ x",
    "sparse-rhs": "x @ A.T",
    "sampled": "the blocks of x @ y.T that A stores",
}


def workload(name: str, sizes: Sequence[int], *, gradients: bool) -> Workload:
    """`gradients` only decides which peers take part."""
    m, n, k, block, percent = sizes
    mask = _mask(m // block, k // block, percent / 100, is_power_law=name == "sparse-power-law")
    (rows, cols), ends = mask.nonzero(), np.pad(mask.sum(1).cumsum(), (1, 0))
    blocks = Operand((len(rows), block, block))
    dense = {"sparse-transposed": (m, n), "sparse-rhs": (n, k)}.get(name, (k, n))
    operands = [Operand(x.shape, "int32", values=tuple(x.tolist())) for x in (cols, ends)]
    operands += [Operand((m, n)) if name == "sampled" else blocks, Operand(dense)]

    def ours(indices: jax.Array, indptr: jax.Array, first: jax.Array, x: jax.Array, **options: Any) -> jax.Array:
        stored = jnp.zeros(blocks.shape, blocks.dtype) if name == "sampled" else first
        a = jaxgemm.BlockSparse(stored, indices, indptr, shape=(m, k))
        if name == "sampled":
            return jaxgemm.sampled_matmul(first, x, a, trans_b=True, **options).blocks
        if name == "sparse-rhs":
            return jaxgemm.matmul(x, a, trans_b=True, **options)
        return jaxgemm.matmul(a, x, trans_a=name == "sparse-transposed", **options)

    def plain(indices: jax.Array, indptr: jax.Array, first: jax.Array, x: jax.Array) -> jax.Array:
        tiled = m // block, block, k // block, block
        if name == "sampled":
            return (first @ x.T).reshape(tiled)[rows, :, cols]
        a = jnp.zeros(tiled, first.dtype).at[rows, :, cols].set(first).reshape(m, k)
        return x @ a.T if name == "sparse-rhs" else (a.T if name == "sparse-transposed" else a) @ x

    contenders = [Contender("jaxgemm", ours), Contender("jaxgemm-xla", functools.partial(ours, backend="xla"))]
    if name in ("sparse", "sparse-power-law") and not gradients:
        contenders.append(Contender("torch", _bsr_dense_mm((m, k))))
    flops = 2 * len(rows) * block * block * n
    return Workload(operands, plain, contenders, flops, traffic(plain, operands), bare=[(m, n, k)])


def _mask(down: int, across: int, density: float, *, is_power_law: bool) -> np.ndarray:
    rng, chances = np.random.default_rng(0), np.full(down, density)
    if is_power_law:  # Scaled until the rows that are full have been made up for.
        chances = 1 / rng.permutation(np.arange(1, down + 1))
        for _ in range(100):
            chances = np.minimum(chances * density / chances.mean(), 1)
    return rng.random((down, across)) < chances[:, None]


def _bsr_dense_mm(shape: tuple[int, int]) -> Function:
    """PyTorch's Triton kernel, which has no gradient. Making its sparse tensor is not timed."""

    @functools.cache
    def matrix(indices: Any, indptr: Any, blocks: Any) -> Any:
        import torch

        return torch.sparse_bsr_tensor(indptr.long(), indices.long(), blocks, shape)

    def multiply(indices: Any, indptr: Any, blocks: Any, x: Any) -> Any:
        from torch.sparse._triton_ops import bsr_dense_mm

        return bsr_dense_mm(matrix(indices, indptr, blocks), x)

    return multiply
