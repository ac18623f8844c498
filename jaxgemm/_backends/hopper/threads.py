"""What single threads and warps can do and Pallas cannot say: copies of scattered rows, and single instructions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src.pallas.mosaic_gpu import core, lowering
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm, nvvm

from jaxgemm._backends.hopper.geometry import GATHERED_ROWS
from jaxgemm._backends.hopper.mosaic import READ_ONLY, Ref
from jaxgemm._backends.hopper.traits import PANEL_BYTES, TMA_ALIGNMENT

# For `[rows, 8]`: eight threads share a row of a panel, and each copies 16 bytes of it.
PIECES = plgpu.Layout.TILED(
    plgpu.Tiling(((GATHERED_ROWS, 8), (4, 8), (1,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

_ADDRESS = "{{.reg .u64 address; mad.wide.u32 address, $2, {pitch}, $3; mov.b64 {{$0, $1}}, address;}}"
_COPY = """{{
  .reg .u64 address; .reg .pred outside;
  mov.b64 address, {{$1, $2}};
  setp.lt.s32 outside, $3, 0;
  cp.async.cg.shared.global.L2::256B [$0 + {down}], [address + {right}], 16, outside;
}}"""


def addresses(matrix: Ref, rows: jax.Array, cols: jax.Array) -> Sequence[jax.Array]:
    """The low and high words of where `matrix[rows, cols]` are.

    Computed next to their copies, addresses would share a register, and each copy would wait for the last.
    """
    text = _ADDRESS.format(pitch=matrix.shape[1] * matrix.dtype.itemsize)
    return each(text, rows, array=matrix, offset=cols, results=[rows.dtype] * 2, layout=PIECES)


def copy_rows(words: Sequence[jax.Array], right: int, room: jax.Array, panel: Ref) -> None:
    """Starts filling a panel from `right` bytes past some `addresses`, but with zeros where `room` is negative.

    On Hopper, TMA cannot pick rows.
    """
    swizzled = plgpu.RefType((plgpu.SwizzleTransform(PANEL_BYTES),))  # type: ignore[abstract]

    @plgpu.inline_mgpu(arg_types=(swizzled, PIECES, PIECES, PIECES))
    def start(_: Any, panel: ir.Value, *arrays: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        thread = arith.andi(mgpu.utils.thread_idx(), mgpu.c(127, i32))
        place = arith.xori(thread, arith.andi(arith.shrui(thread, mgpu.c(3, i32)), mgpu.c(7, i32)))  # The swizzle.
        target = arith.addi(_address(panel, i32), arith.muli(place, mgpu.c(TMA_ALIGNMENT, i32)))
        for i, own in enumerate(zip(*map(_elements, arrays), strict=True)):
            _do(_COPY.format(down=i * GATHERED_ROWS * PANEL_BYTES, right=right), "r,r,r,r", target, *own)

    start(panel, *words, room)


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


def meet() -> None:
    """Waits for the warpgroup's threads. `plgpu.commit_smem` would also wait for their copies of rows.

    Before JAX 0.12, Mosaic's barrier is plain inline PTX. LLVM may copy that into both arms of a branch
    that a warp's threads take differently, and the kernel then hangs.
    """

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        number = arith.addi(mgpu.warpgroup_idx(sync=False), mgpu.c(1, i32))  # Barrier 0 is the whole block's.
        nvvm.barrier(barrier_id=number, number_of_threads=mgpu.c(128, i32))

    wait()


def each(
    text: str, *xs: jax.Array, array: Ref = None, offset: Any = None, results: Sequence[Any] = (), layout: Any
) -> list[jax.Array]:
    """Runs PTX for each element of 32-bit arrays, in a `layout` that has one per register.

    Its operands are the `results`, which have these dtypes, then `xs`, and then the address of any `array`,
    or of its element `offset`, of which each thread has only one.
    """
    likes = [plgpu.ShapeDtypeStruct(xs[0].shape, dtype, layout) for dtype in results]
    refs = [array] * (array is not None)
    access = plgpu.RefType(**READ_ONLY) if results else plgpu.RefType()
    constraints = ",".join(["=&r"] * len(results) + ["r"] * len(xs) + ["l"] * len(refs))

    @plgpu.inline_mgpu(
        arg_types=([layout] * len(xs), [access] * len(refs), offset if offset is None else layout), return_type=likes
    )
    def apply(_: Any, xs: Any, refs: Any, offset: Any) -> Any:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        addresses = [_address(x, i64) for x in refs]
        if offset is not None:
            past = arith.muli(arith.extui(i64, _elements(offset)[0]), mgpu.c(array.dtype.itemsize, i64))
            addresses = [arith.addi(addresses[0], past)]
        several = llvm.StructType.get_literal([i32] * len(likes))
        kind = {0: ir.Type.parse("!llvm.void"), 1: i32}.get(len(likes), several)
        calls = [
            llvm.inline_asm(kind, [*own, *addresses], text, constraints, has_side_effects=True)
            for own in zip(*map(_elements, xs), strict=True)
        ]

        def result(i: int) -> Any:
            values = (x if len(likes) == 1 else llvm.extractvalue(i32, x, [i]) for x in calls)
            return xs[0].foreach(lambda *_: next(values), create_array=True, is_signed=mgpu.utils.is_signed(results[i]))

        return list(map(result, range(len(likes))))

    return apply(list(xs), refs, offset)


def _do(text: str, constraints: str, *operands: ir.Value) -> None:
    clobbering = ",".join(filter(None, (constraints, "~{memory}")))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), list(operands), text, clobbering, has_side_effects=True)


def _address(ref: ir.Value, dtype: ir.Type) -> ir.Value:
    return llvm.ptrtoint(dtype, mgpu.utils.memref_ptr(ref))


def _elements(x: Any) -> list[ir.Value]:
    return [vector.extract(register, [], [0]) for register in x.registers.flat]
