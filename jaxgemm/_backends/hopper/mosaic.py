"""Everything that reaches below Pallas, or differs between JAX versions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.pallas.mosaic_gpu.core import cluster_ref
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref
from jaxlib.mlir.dialects import llvm

from jaxgemm._core.integers import Int

# A Pallas reference. The classes behind it are private to JAX.
Ref = Any

RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # type: ignore[attr-defined]

# Each warp holds a row, and each lane one element in 32, so that a warp's stores are contiguous.
_ROW_PER_WARP = plgpu.Layout.TILED(plgpu.Tiling(((4, 32), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


class SquareTiling(tuple[int, int]):
    """The tiling (64, 64), in a form that `plgpu.wgmma` lets through.

    TMA writes a 64 x 64 panel contiguously, so a row of panels is a matrix tiled that way.
    Mosaic's wgmma reads such tiles, but Pallas first tests `tiling != (8, 64)`. Tiles of 8 rows
    would instead need arrays in multiples of (8, 64) and groups that start on multiples of 8.
    """

    def __ne__(self, other: object) -> bool:
        return other != (8, 64) and tuple(self) != other


def when(condition: jax.Array | bool) -> Callable[[Callable[[], None]], None]:
    """`pl.when` without its cast from bool, for each of which Mosaic starts ptxas to ask its version."""

    def run(body: Callable[[], None]) -> None:
        if isinstance(condition, jax.Array):
            lax.switch(lax.select(condition, np.int32(1), np.int32(0)), [lambda: None, body])
        elif condition:
            body()

    return run


def store_transposed(ref: Ref, value: jax.Array) -> None:
    """Writes the transpose of an accumulator fragment to shared memory."""
    # From 0.11 on, stmatrix transposes 16-bit values by itself. Otherwise lanes swap them first.
    if value.dtype.itemsize != 2 or jax.__version_info__ < (0, 11):
        value = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
    ref.transpose((1, 0))[...] = value


def copy_masked(source: Ref, out: Ref, matrix: Int, row: Int, col: Int, rows: Int, cols: Int) -> None:
    """Writes `source[:rows, :cols]` to `out[matrix, row:, col:]`. Pallas has no masked store."""
    whole: Any = [()] if jax.__version_info__ < (0, 11) else []  # Required at first, and gone in 0.12.
    value = plgpu.load(source, *whole, layout=_ROW_PER_WARP, optimized=False)
    scalar = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _ROW_PER_WARP, *[scalar] * 5))
    def store(_: Any, out: ir.Value, value: Any, *scalars: Any) -> None:
        matrix, row, col, rows, cols = (x.registers.flat[0] for x in scalars)
        matrix, row, col = (arith.index_castui(ir.IndexType.get(), x) for x in (matrix, row, col))

        def below(index: ir.Value, limit: ir.Value) -> ir.Value:
            return arith.cmpi(arith.CmpIPredicate.slt, arith.index_cast(limit.type, index), limit)

        @value.foreach
        def store_element(element: ir.Value, at: tuple[ir.Value, ir.Value]) -> None:
            with mgpu.when(arith.andi(below(at[0], rows), below(at[1], cols))):
                memref.store(element, out, [matrix, arith.addi(row, at[0]), arith.addi(col, at[1])])

    store(out, value, *map(jnp.int32, (matrix, row, col, rows, cols)))


def draw_ticket(counter: Ref, ticket: Ref) -> None:
    """Does `ticket = counter++` atomically on one thread. Pallas's atomics return nothing."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def draw(_: Any, counter: ir.Value, ticket: ir.Value) -> None:
        i32 = ir.IntegerType.get_signless(32)
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            address = mgpu.utils.memref_ptr(counter)
            number = llvm.inline_asm(
                i32, [address], "atom.relaxed.gpu.add.s32 $0, [$1], 1;", "=r,l", has_side_effects=True
            )
            memref.store(number, ticket, [])

    draw(counter, ticket)


def in_first_block(ref: Ref) -> Ref:
    """The same shared memory in the cluster's first block."""
    return cluster_ref(ref, {"cluster": jnp.int32(0)})


def call_and_overwrite_last(kernel: Any, *operands: jax.Array) -> jax.Array:
    """Calls a kernel that writes to its last operand. XLA copies that one if it has other readers."""
    kernel = getattr(kernel, "fun", kernel)  # JAX 0.10 cannot pass a reference through its vmap wrapper.
    return jax.jit(lambda *xs: kernel(*xs[:-1], jax.new_ref(xs[-1])))(*operands)
