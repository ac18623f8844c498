"""Everything that reaches below Pallas, or differs between JAX versions."""

import functools
from collections.abc import Callable, Sequence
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
from jax.extend.mlir.dialects import arith, math, memref, vector
from jaxlib.mlir.dialects import gpu, llvm

from jaxgemm._core.integers import Int

# A Pallas reference. The classes behind it are private to JAX.
Ref = Any

RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # type: ignore[attr-defined]

_WGMMA, _SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WG_SPLAT(())
_MAX_PREFETCHED = 16  # TMA descriptors.
READ_ONLY: Any = {"write": False} if jax.__version_info__ >= (0, 12) else {}

COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
)

# Each warp holds a row, and each lane one element in 32, so that a warp's stores are contiguous.
ROW_PER_WARP = plgpu.Layout.TILED(plgpu.Tiling(((4, 32), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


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
    return lambda body: either(condition, body, lambda: None)


def either(condition: jax.Array | bool, body: Callable[[], None], otherwise: Callable[[], None]) -> None:
    if isinstance(condition, jax.Array):
        lax.switch(lax.select(condition, np.int32(1), np.int32(0)), [otherwise, body])
    else:
        (body if condition else otherwise)()


def choose(index: Int, branches: Sequence[Callable[[], Any]]) -> Any:
    """Calls one of `branches`. Instructions need constants, and TMA must know its array while compiling."""
    return lax.switch(index, branches) if len(branches) > 1 else branches[0]()


def load(ref: Ref, layout: Any, *, optimized: bool = True) -> jax.Array:
    whole: Any = [()] if jax.__version_info__ < (0, 11) else []  # Required at first, and gone in 0.12.
    return plgpu.load(ref, *whole, layout=layout, optimized=optimized)


def load_transposed(ref: Ref) -> jax.Array:
    """Reads shared memory as the transpose of an accumulator fragment."""
    return _with_layout(load(ref.transpose((1, 0)), _transposing_layout(ref.dtype)), _WGMMA)


def store_transposed(ref: Ref, value: jax.Array) -> None:
    ref.transpose((1, 0))[...] = _with_layout(value, _transposing_layout(value.dtype))


def with_bits(x: jax.Array, dtype: Any) -> jax.Array:
    """A bitcast. Between integers, Mosaic's own would keep the old signedness."""
    are_integers = all(jnp.issubdtype(own, jnp.integer) for own in (x.dtype, dtype))
    return x.astype(dtype) if are_integers else lax.bitcast_convert_type(x, dtype)


def _with_layout(x: jax.Array, layout: Any) -> jax.Array:
    if x.dtype.itemsize > 1:
        return plgpu.layout_cast(x, layout)
    words = with_bits(x, jnp.uint8).astype(jnp.uint32)  # Lanes cannot swap single bytes.
    return with_bits(plgpu.layout_cast(words, layout).astype(jnp.uint8), x.dtype)


def _transposing_layout(dtype: np.dtype) -> Any:
    # From 0.11 on, ldmatrix and stmatrix transpose 16-bit values by themselves. Otherwise lanes swap them.
    return _WGMMA if dtype.itemsize == 2 and jax.__version_info__ >= (0, 11) else plgpu.Layout.WGMMA_TRANSPOSED


def gather(array: Ref, indices: jax.Array, layout: Any, *, interpreted: bool = False) -> jax.Array:
    """`array[indices]`, with its last element for any index outside it. `layout` has one element per register."""
    if interpreted:
        return array[...].at[indices].get(mode="clip")
    like = plgpu.ShapeDtypeStruct(indices.shape, array.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**READ_ONLY), layout), return_type=like)
    def load_each(_: Any, array: ir.Value, indices: Any) -> Any:
        last = mgpu.c(ir.MemRefType(array.type).shape[0] - 1, indices.mlir_dtype)
        return indices.foreach(
            lambda index, _: memref.load(array, [arith.index_castui(ir.IndexType.get(), arith.minui(index, last))]),
            create_array=True,
            is_signed=mgpu.utils.is_signed(like.dtype),
        )

    return load_each(array, indices)


def scatter(array: Ref, indices: jax.Array, values: jax.Array, layout: Any) -> None:
    """`array[indices] = values` in the same way, but for the indices outside it."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def store_each(_: Any, array: ir.Value, indices: Any, values: Any) -> None:
        size = mgpu.c(ir.MemRefType(array.type).shape[0], indices.mlir_dtype)
        for pair in zip(indices.registers.flat, values.registers.flat, strict=True):
            index, value = (vector.extract(x, [], [0]) for x in pair)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, index, size)):
                memref.store(value, array, [arith.index_castui(ir.IndexType.get(), index)])

    store_each(array, indices, values)


def computed_here(x: jax.Array, layout: Any) -> jax.Array:
    """Keeps LLVM from moving each element's arithmetic into the branch of its own store, where none overlap."""

    def pin(register: ir.Value) -> ir.Value:
        bits = mgpu.utils.bitcast(register, ir.IntegerType.get_signless(8 * x.dtype.itemsize))
        pinned = llvm.inline_asm(
            bits.type, [bits], "", "=h,0" if x.dtype.itemsize == 2 else "=r,0", has_side_effects=True
        )
        return mgpu.utils.bitcast(pinned, register.type)

    like = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=like)(lambda _, x: x._pointwise(pin))(x)


def copy_masked(source: Ref, out: Ref, matrix: Int, row: Int, col: Int, rows: Int, cols: Int) -> None:
    """Writes `source[:rows, :cols]` to `out[matrix, row:, col:]`."""
    store_masked(out, (matrix, row, col), (rows, cols), load(source, ROW_PER_WARP, optimized=False), ROW_PER_WARP)


def store_masked(out: Ref, corner: Sequence[Int], limits: Sequence[Int], value: jax.Array, layout: Any) -> None:
    """Writes the part of `value` below `limits` along the last axes of `out`. Pallas has no masked store."""
    leading = len(corner) - len(limits)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, [_SCALAR] * len(corner), [_SCALAR] * len(limits)))
    def store(_: Any, out: ir.Value, value: Any, corner: Any, limits: Any) -> None:
        corner = list(map(_index, corner))

        def below(index: ir.Value, limit: Any) -> ir.Value:
            bound = limit.registers.flat[0]
            return arith.cmpi(arith.CmpIPredicate.slt, arith.index_cast(bound.type, index), bound)

        @value.foreach
        def store_element(element: ir.Value, at: Sequence[ir.Value]) -> None:
            with mgpu.when(functools.reduce(arith.andi, map(below, at, limits))):
                memref.store(element, out, [*corner[:leading], *map(arith.addi, corner[leading:], at)])

    store(out, value, list(map(jnp.int32, corner)), list(map(jnp.int32, limits)))


def _index(scalar: Any) -> ir.Value:
    return arith.index_castui(ir.IndexType.get(), scalar.registers.flat[0])


def instruction(name: str, *xs: jax.Array) -> jax.Array:
    """Applies a PTX instruction to each element of f32 fragments. Pallas offers few, and all or none of them."""
    return _elementwise(mgpu.FragmentedArray._lift_fast_instr(name), xs)


def library_function(name: str, *xs: jax.Array) -> jax.Array:
    """The same with an operation of MLIR's math dialect."""
    return _elementwise(mgpu.FragmentedArray._lift_fast_instr(getattr(math, name)), xs)


def _elementwise(operation: Callable[..., ir.Value], xs: Sequence[jax.Array]) -> jax.Array:
    like = plgpu.ShapeDtypeStruct(xs[0].shape, xs[0].dtype, _WGMMA)
    return plgpu.inline_mgpu(arg_types=(_WGMMA,) * len(xs), return_type=like)(
        lambda _, first, *rest: first._pointwise(operation, *rest)
    )(*xs)


def reduce_across_warps(reduction: str, x: jax.Array, scratch: Ref) -> jax.Array:
    """Reduces a fragment's rows. For that, Pallas would have all warpgroups share one scratch buffer."""
    like = plgpu.ShapeDtypeStruct(x.shape[1:], x.dtype, _WGMMA.reduce(0))
    return plgpu.inline_mgpu(arg_types=(_WGMMA, plgpu.RefType()), return_type=like)(
        lambda _, x, scratch: x.reduce("add" if reduction == "sum" else reduction, 0, scratch)
    )(x, scratch)


def even_and_odd_columns(x: jax.Array) -> Sequence[jax.Array]:
    """`x[:, 0::2], x[:, 1::2]` of an f32 fragment.

    Of 16 columns, lane q of a quad has pairs q and q + 4, and needs pairs 2q and 2q + 1. In each
    of two rounds it hands over one of its pairs and receives one.
    """
    like = plgpu.ShapeDtypeStruct((x.shape[0], x.shape[1] // 2), x.dtype, _WGMMA)

    @plgpu.inline_mgpu(arg_types=(_WGMMA,), return_type=(like, like))
    def separate(_: Any, x: Any) -> Any:
        i32, lane = ir.IntegerType.get_signless(32), mgpu.utils.thread_idx()

        def bits(mask: int) -> ir.Value:
            return arith.andi(lane, mgpu.c(mask, i32))

        is_odd, is_high = (arith.cmpi(arith.CmpIPredicate.ne, bits(bit), mgpu.c(0, i32)) for bit in (1, 2))
        first = arith.ori(arith.ori(bits(28), arith.shli(bits(1), mgpu.c(1, i32))), arith.extui(i32, is_high))
        sources = first, arith.xori(first, mgpu.c(1, i32))

        def exchange(left: ir.Value, right: ir.Value, half: int) -> ir.Value:
            left, right = (vector.extract(pair, [], [half]) for pair in (left, right))
            sent = arith.select(is_odd, right, left), arith.select(is_odd, left, right)
            width = mgpu.c(32, i32)
            a, b = (gpu.shuffle(value, source, width, "idx")[0] for value, source in zip(sent, sources, strict=True))
            return vector.from_elements(
                x.registers.flat[0].type, [arith.select(is_high, b, a), arith.select(is_high, a, b)]
            )

        pairs = x.registers[:, 0::2], x.registers[:, 1::2]
        return tuple(
            mgpu.FragmentedArray(
                _registers=np.frompyfunc(exchange, 3, 1)(*pairs, half), _layout=x.layout, _is_signed=None
            )
            for half in (0, 1)
        )

    return separate(x)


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


def lighten_descriptors() -> None:
    """Mosaic hands a kernel its TMA descriptors as an array of bytes, which the launch code copies one by one.

    Compiling that takes quadratic time: two minutes for 100 descriptors. The same bytes as wide vectors take none.
    Each block would also start by prefetching them all, at 0.14 us each.
    """

    @plgpu.inline_mgpu()
    def retype(context: Any) -> None:
        scratch, finalize = context.scratch, context.scratch.finalize_size

        def finalize_in_words() -> None:
            if scratch.next_offset > _MAX_PREFETCHED * 128:
                for name in ("descriptor_offsets", "descriptor_prefetch"):  # Since JAX 0.11 and 0.12.
                    getattr(scratch, name, []).clear()
            if scratch.next_offset:
                _, descriptors, _ = scratch._find_alloc_load_and_device_ptr()
                finalize()
                descriptors.result.set_type(ir.Type.parse(f"!llvm.array<{scratch.next_offset // 64} x vector<8xi64>>"))

        scratch.finalize_size = finalize_in_words

    retype()


def in_first_block(ref: Ref) -> Ref:
    """The same shared memory in the cluster's first block."""
    return cluster_ref(ref, {"cluster": jnp.int32(0)})
