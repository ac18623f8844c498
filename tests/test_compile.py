"""Lowering and compiling find what the interpreter cannot: hardware limits, spills and stalls."""

import contextlib
import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm._core.device import H100
from jaxgemm._planning.candidates import candidates
from tests import absent_gpu
from tests.divergence import divergent_barriers
from tests.oracle import BF16, F16, F32, WEIGHT_GRADIENT

needs_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None or jax.default_backend() != "cpu",
    reason="needs the `compile` extra, and no real GPU: a process compiles each kernel once, for one architecture",
)
SIZES = jax.ShapeDtypeStruct((16,), np.int32)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, BF16)


def weight_gradient(x, y, sizes, **options):
    return jaxgemm.ragged_dot_general(x, y, sizes, WEIGHT_GRADIENT, **options)


def with_gradients(x, w, sizes, ct):
    out, pull = jax.vjp(lambda x, w: jaxgemm.ragged_dot(x, w, sizes, preferred_element_type=ct.dtype), x, w)
    return out, pull(ct)


PRODUCTS = {
    "dense": (jaxgemm.matmul, bf16(4096, 512), bf16(512, 4096)),
    "ragged_m": (jaxgemm.ragged_dot, bf16(16384, 512), bf16(16, 512, 1024), SIZES),
    "ragged_k": (weight_gradient, bf16(4096, 1024), bf16(4096, 1024), SIZES),
}
# The variants that press hardest on registers, tried with the largest tiles only.
HEAVY = {
    "unaligned": (functools.partial(jaxgemm.matmul, trans_a=True, trans_b=True), bf16(511, 4097), bf16(4099, 511)),
    "ragged_m f32": (functools.partial(jaxgemm.ragged_dot, preferred_element_type=F32), *PRODUCTS["ragged_m"][1:]),
    "ragged_m unaligned": (jaxgemm.ragged_dot, bf16(16384, 512), bf16(16, 512, 1023), SIZES),
    "ragged_k f32": (functools.partial(weight_gradient, preferred_element_type=F32), *PRODUCTS["ragged_k"][1:]),
}


def every_candidate():
    for name, (f, *args) in (PRODUCTS | HEAVY).items():
        for config in candidates(jaxgemm.explain(f, *args, device="h100")[0].problem, H100):
            if name in PRODUCTS or (config.cluster_size > 1 and config.swap) or config.cluster_m > 1:
                yield pytest.param(functools.partial(f, config=config), args, id=f"{name} {config.name}")


def compile_to_sass(f, args, directory, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(directory))
    compiled = absent_gpu.compile(f, *args)
    assert not [path.name for path in directory.glob("*.ptx") if divergent_barriers(path.read_text())], "would hang"
    return compiled, *("".join(path.read_text() for path in directory.glob(name)) for name in ("*.ptxas", "*.sass*"))


@needs_compiler
@pytest.mark.parametrize("f, args", list(every_candidate()))
@pytest.mark.grid
def test_no_spills_and_no_serialised_wgmma(f, args, tmp_path, monkeypatch):
    _, log, sass = compile_to_sass(f, args, tmp_path, monkeypatch)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    assert "serialized" not in log
    assert "HGMMA" in sass and "UTMALDG" in sass


@needs_compiler
def test_those_checks_notice_an_oversized_tile(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxgemm._backends.hopper.limits._MAX_ACCUMULATOR", 256 * 128)
    f = functools.partial(jaxgemm.matmul, config=jaxgemm.Config(256, 256, stages=3))
    _, log, _ = compile_to_sass(f, PRODUCTS["dense"][1:], tmp_path, monkeypatch)
    assert set(re.findall(r"(\d+) bytes spill", log)) != {"0"}
    assert "serialized" in log


@needs_compiler
@pytest.mark.parametrize("is_mosaics", [False, True])
def test_a_table_with_a_tile_for_each_segment_does_not_hang(is_mosaics, tmp_path, monkeypatch):
    """The same threads store before a barrier and after it, which tempts LLVM to branch around both."""
    if is_mosaics:
        from jax.experimental.mosaic.gpu import warpgroup_barrier
        from jax.experimental.pallas.mosaic_gpu import inline_mgpu

        if jax.__version_info__ >= (0, 12):
            pytest.skip("Mosaic's barrier is safe")
        monkeypatch.setattr("jaxgemm._backends.hopper.threads.meet", inline_mgpu()(lambda _: warpgroup_barrier()))
    groups, f = 2 + is_mosaics, functools.partial(jaxgemm.ragged_dot, config=jaxgemm.Config(128, 64))
    arguments = bf16(64, 64), bf16(groups, 64, 64), np.zeros(groups, np.int32)
    with pytest.raises(AssertionError, match="would hang") if is_mosaics else contextlib.nullcontext():
        assert "jaxgemm_tiles" in compile_to_sass(f, arguments, tmp_path, monkeypatch)[1]


@needs_compiler
def test_aligned_products_make_no_copies():
    compiled = absent_gpu.compile(with_gradients, bf16(32768, 704), bf16(16, 704, 360), SIZES, bf16(32768, 360))
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 3 + 2  # A ragged M has a table.
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20


@pytest.mark.quick
@pytest.mark.parametrize("m, k, n", [(65536, 2048, 1536), (8, 2048, 1536), (1, 1, 1), (100, 72, 43)])
@pytest.mark.parametrize("dtype, out_dtype", [(BF16, BF16), (F16, F32)])
@pytest.mark.grid
def test_ragged_lowers_with_its_gradients(m, k, n, dtype, out_dtype):
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k), (16, k, n)))
    text = absent_gpu.lower(with_gradients, x, w, SIZES, jax.ShapeDtypeStruct((m, n), out_dtype)).as_text()
    assert text.count("@mosaic_gpu") == 3 + 2


@pytest.mark.quick
@pytest.mark.parametrize(
    "m, n, k", [(4096, 4096, 4096), (5, 40, 24), (16, 14336, 4096), (256, 256, 65536), (4097,) * 3]
)
@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.grid
def test_dense_lowers(m, n, k, trans):
    f = functools.partial(jaxgemm.matmul, trans_a=trans, trans_b=trans, backend="hopper")
    a, b = (bf16(*(shape[::-1] if trans else shape)) for shape in ((m, k), (k, n)))
    assert "@mosaic_gpu" in absent_gpu.lower(f, a, b).as_text()


@pytest.mark.quick
def test_one_export_serves_every_platform():
    f = jax.jit(jaxgemm.ragged_dot)
    x, w, sizes = np.ones((8, 8), BF16), np.ones((2, 8, 8), BF16), np.int32([3, 4])
    with jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(f, platforms=["cpu", "rocm", "tpu"])(x, w, sizes)
        np.testing.assert_array_equal(exported.call(x, w, sizes), f(x, w, sizes))


@pytest.mark.quick
def test_kernels_lower_under_the_leak_checker():
    with jax.checking_leaks():
        assert "@mosaic_gpu" in absent_gpu.lower(jaxgemm.ragged_dot, bf16(8, 8), bf16(16, 8, 8), SIZES).as_text()


def test_equal_layers_lower_each_kernel_once():
    def layers(x, w, sizes):
        for _ in range(6):
            x = jaxgemm.ragged_dot(x, w, sizes)
        return x

    text = absent_gpu.lower(layers, bf16(256, 64), bf16(16, 64, 64), SIZES).as_text()
    assert len(set(re.findall(r'kernel_hash = "(?:[^"\\]|\\.)*"', text))) == 2


def mlp_step(layout, x, w, bias, w_out):
    def mlp(x, w, bias, w_out):
        w, bias = (tuple(own) if layout == "pair" else own[0] for own in (w, bias))
        gate_layout = None if layout == "pair" else layout
        return jaxgemm.mlp(x, w, w_out, b_in=bias, activation="silu" if layout else "gelu", gate_layout=gate_layout)

    out, pull = jax.vjp(mlp, x, w, bias, w_out)
    return out, pull(out)


def mlp_arguments(layout, m, n, k):
    count, n_in = (2, n) if layout == "pair" else (1, 2 * n if layout else n)
    return bf16(m, k), [bf16(k, n_in)] * count, [bf16(n_in)] * count, bf16(n, k)


LAYOUTS = [None, "pair", "halves", "interleaved"]


@needs_compiler
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m, n, k", [(16384, 3072, 768), (8192, 14336, 4096)])
@pytest.mark.grid
@pytest.mark.slow(m=8192)
def test_mlp_keeps_its_accumulators_in_registers_and_copies_nothing(layout, m, n, k, tmp_path, monkeypatch):
    flat, tree = jax.tree.flatten(mlp_arguments(layout, m, n, k))
    # The bare products are cuBLAS's, which cannot be compiled for without a GPU.
    monkeypatch.setattr(jaxgemm, "mlp", functools.partial(jaxgemm.mlp, backend="hopper"))
    compiled, log, _ = compile_to_sass(lambda *xs: mlp_step(layout, *tree.unflatten(xs)), flat, tmp_path, monkeypatch)
    # An epilogue may park a few addresses between tiles.
    assert max(map(int, re.findall(r"(\d+) bytes spill", log))) <= 160 and "serialized" not in log
    # The pre-activations, which their gradients overwrite, and the hidden array.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * (3 if layout else 2) * 2 * m * n


@needs_compiler
@pytest.mark.parametrize("donated", [False, True])
def test_c_is_never_copied(donated):
    f = functools.partial(jaxgemm.gemm, trans_a=True)
    arguments = bf16(512, 4096), bf16(512, 2048), jax.ShapeDtypeStruct((4096, 2048), F32)
    compiled = absent_gpu.compile(f, *arguments, donate_argnums=(2,) * donated)
    assert " copy(" not in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 1 << 20
    assert ("output_to_operand_aliasing" in compiled.as_text()) == donated


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m, n, k", [(4096, 2048, 512), (16, 14336, 4096), (5000, 2051, 1001)])
@pytest.mark.grid
def test_mlp_lowers(layout, m, n, k):
    assert "_fused_" in absent_gpu.lower(functools.partial(mlp_step, layout), *mlp_arguments(layout, m, n, k)).as_text()


@pytest.mark.quick
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32, jnp.float8_e4m3fn, np.int8])
@pytest.mark.grid
def test_every_kind_of_operand_and_result_lowers(swap, dtype):
    def epilogue(acc, *operands):
        y = jax.nn.mish(sum((x.astype(F32) for x in operands), acc))
        return y.astype(dtype), y.sum(0), y.max(1), jax.nn.gelu(y, approximate=False).min()

    def f(x, w, sizes, *operands):
        config = jaxgemm.Config(128, 128, stages=2, swap=swap)
        return jaxgemm.ragged_dot(x, w, sizes, epilogue=epilogue, operands=operands, config=config)

    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(), (16, 1, 200), (300, 1), (300, 200)]]
    arguments = bf16(300, 72), bf16(16, 72, 200), SIZES, *operands
    assert jaxgemm.explain(f, *arguments, device="h100")[0].problem.epilogue
    assert "@mosaic_gpu" in absent_gpu.lower(f, *arguments).as_text()


@pytest.mark.quick
def test_a_lone_reduction_and_a_bias_gradient_lower():
    def amax(x, w, bias):
        return jaxgemm.gemm(x, w, bias=bias, scale_b=bias, return_amax=True).amax

    def gradients(*arguments):
        out, pull = jax.vjp(lambda x, w, bias: jaxgemm.gemm(x, w, bias=bias, activation="gelu"), *arguments)
        return pull(out)

    for f, kernels in ((amax, 1), (gradients, 2)):
        text = absent_gpu.lower(f, bf16(4096, 1024), bf16(1024, 4096), bf16(4096)).as_text()
        assert text.count("@mosaic_gpu") == kernels


def sparse_step(blocks, indices, indptr, x, side="a"):
    def product(blocks, x):
        matrix = jaxgemm.BlockSparse(blocks, indices, indptr, shape=(4096, 4096))
        return matrix @ x if side == "a" else jaxgemm.matmul(x, matrix)

    out, pull = jax.vjp(product, blocks, x)
    return out, pull(out)


def sparse_arguments(block, dtype=BF16):
    shapes = [(2**22 // block**2, block, block), (2**22 // block**2,), (4096 // block + 1,), (4096, 4096)]
    return list(map(jax.ShapeDtypeStruct, shapes, [dtype, np.int32, np.int32, dtype]))


@needs_compiler
@pytest.mark.parametrize(
    "block, side",
    [
        (128, "b"),
        *(pytest.param(*own, marks=pytest.mark.slow) for own in zip((128, 64, 64, 32, 16), "aabaa", strict=True)),
    ],
)
def test_sparse_products_spill_nothing_and_copy_only_their_blocks(block, side, tmp_path, monkeypatch):
    step = functools.partial(sparse_step, side=side)
    compiled, log, _ = compile_to_sass(step, sparse_arguments(block), tmp_path, monkeypatch)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"} and "serialized" not in log
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * 2 * 2**22


@pytest.mark.quick
@pytest.mark.parametrize("block, dtype", [(64, F32), (16, BF16)])
def test_sparse_lowers(block, dtype):
    assert absent_gpu.lower(sparse_step, *sparse_arguments(block, dtype)).as_text().count("@mosaic_gpu") == 3 + 1


def moe_step(layout, ids, x, weights, w_out, *w_in):
    def layer(x, weights, w_out, *w_in):
        return jaxgemm.moe(x, ids, weights, w_in[0] if layout else w_in, w_out, gate_layout=layout)

    out, pull = jax.vjp(layer, x, weights, w_out, *w_in)
    return out, pull(out)


def moe_arguments(layout, tokens, h, n, experts, top_k):
    w_in = [bf16(experts, h, 2 * n)] if layout else [bf16(experts, h, n)] * 2
    return (
        jax.ShapeDtypeStruct((tokens, top_k), np.int32),
        bf16(tokens, h),
        bf16(tokens, top_k),
        bf16(experts, n, h),
        *w_in,
    )


@needs_compiler
@pytest.mark.parametrize(
    "layout, shape",
    [("halves", (8192, 2048, 768, 128, 8)), pytest.param(None, (24576, 1536, 256, 128, 8), marks=pytest.mark.slow)],
)
def test_moe_keeps_its_accumulators_in_registers_and_copies_no_tokens(layout, shape, tmp_path, monkeypatch):
    step, arguments = functools.partial(moe_step, layout), moe_arguments(layout, *shape)
    compiled, log, _ = compile_to_sass(step, arguments, tmp_path, monkeypatch)
    assert max(map(int, re.findall(r"(\d+) bytes spill", log))) <= 64 and "serialized" not in log
    # For each row: the pre-activations, the hidden array, and the second product's result or the first one's gradient.
    tokens, h, n, _, top_k = shape
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 2 * tokens * top_k * (3 * n + h)


@pytest.mark.quick
@pytest.mark.parametrize(
    "layout, shape", [(None, (4000, 1024, 360, 200, 6)), ("interleaved", (1, 100, 43, 4, 2))], ids=["large", "tiny"]
)
def test_moe_lowers(layout, shape):
    text = absent_gpu.lower(functools.partial(moe_step, layout), *moe_arguments(layout, *shape)).as_text()
    assert text.count("@mosaic_gpu") >= 8 and "stablehlo.sort" not in text
