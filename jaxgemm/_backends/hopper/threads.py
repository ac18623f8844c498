"""What single threads and warps can do and Pallas cannot say: copies of scattered rows, and votes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu import core, lowering
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from jaxgemm._backends.hopper.geometry import GATHERED_ROWS, PANEL_BYTES, TMA_ALIGNMENT
from jaxgemm._backends.hopper.mosaic import READ_ONLY, SCALAR, Ref
from jaxgemm._core.integers import Int

# For `[rows, 8]`: eight threads share a row of a panel, and each copies 16 bytes of it.
PIECES = plgpu.Layout.TILED(
    plgpu.Tiling(((GATHERED_ROWS, 8), (4, 8), (1,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

_COPY = """{{
  .reg .pred outside; .reg .u64 source;
  setp.ge.u32 outside, $2, $3;
  cvt.u64.u32 source, $2;
  mad.lo.u64 source, source, {pitch}, $1;
  cp.async.cg.shared.global.L2::256B [$0 + {offset}], [source], 16, outside;
}}"""


def copy_rows(matrix: Ref, rows: jax.Array, col: Int, panel: Ref) -> None:
    """Starts `panel[...] = matrix[rows, col:]`, with zeros for what lies outside. TMA cannot pick rows on Hopper."""
    (height, width), size = matrix.shape, matrix.dtype.itemsize
    swizzled = plgpu.RefType((plgpu.SwizzleTransform(PANEL_BYTES),))  # type: ignore[abstract]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**READ_ONLY), PIECES, SCALAR, swizzled))
    def start(_: Any, matrix: ir.Value, rows: Any, col: Any, panel: ir.Value) -> None:
        i32, i64, thread = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64), mgpu.utils.thread_idx()

        def c(value: int) -> ir.Value:
            return mgpu.c(value, i32)

        piece, thread = arith.andi(thread, c(7)), arith.andi(thread, c(127))
        col = arith.addi(col.registers.flat[0], arith.muli(piece, c(TMA_ALIGNMENT // size)))
        limit = arith.select(arith.cmpi(arith.CmpIPredicate.ult, col, c(width)), c(height), c(0))
        source = arith.addi(_address(matrix, i64), arith.muli(arith.extui(i64, col), mgpu.c(size, i64)))
        place = arith.xori(thread, arith.andi(arith.shrui(thread, c(3)), c(7)))  # The swizzle.
        target = arith.addi(_address(panel, i32), arith.muli(place, c(TMA_ALIGNMENT)))
        for i, row in enumerate(rows.registers.flat):
            text = _COPY.format(pitch=width * size, offset=i * GATHERED_ROWS * PANEL_BYTES)
            _do(text, "r,l,r,r", target, source, vector.extract(row, [], [0]), limit)

    start(matrix, rows, jnp.int32(col), panel)


# `inline_mgpu` takes no barriers.
_arrive_p = Primitive("jaxgemm_arrive_after_copies")
_arrive_p.multiple_results = True
_arrive_p.def_effectful_abstract_eval(lambda *_: ((), {core._memory_effect}))


@lowering.register_lowering_rule(_arrive_p, mgpu.LoweringSemantics.Lane)
def _(ctx: Any, barriers: Any, index: Any) -> tuple[()]:
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[lowering._as_index(index)].get_ptr())
    _do("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "r", address)
    return ()


def arrive_after_copies(barrier: Ref) -> None:
    """Counts as one arrival at an element of an array of barriers, once the rows so far have landed."""
    _arrive_p.bind(barrier.ref, barrier.transforms[0].indices[0])


def show_copies_to_tensor_cores() -> None:
    """Unlike TMA's, these copies are ordinary writes, which wgmma is only sure to see past a proxy fence."""
    run("fence.proxy.async.shared::cta;")


def run(text: str) -> None:
    plgpu.inline_mgpu()(lambda _: _do(text, ""))()


def compute(text: str, layout: Any, x: jax.Array) -> jax.Array:
    """PTX from `$1` to `$0`, for each int32 element. `layout` has one element per register."""

    def apply(element: ir.Value, _: Any) -> ir.Value:
        return llvm.inline_asm(element.type, [element], text, "=r,r", has_side_effects=True)

    like = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=like)(
        lambda _, x: x.foreach(apply, create_array=True, is_signed=True)
    )(x)


def _do(text: str, constraints: str, *operands: ir.Value) -> None:
    clobbering = ",".join(filter(None, (constraints, "~{memory}")))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), list(operands), text, clobbering, has_side_effects=True)


def _address(ref: ir.Value, dtype: ir.Type) -> ir.Value:
    return llvm.ptrtoint(dtype, mgpu.utils.memref_ptr(ref))
