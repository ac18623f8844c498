"""Every row of docs/vendor-libraries.md, run as written, against the vendor's formula in NumPy float64."""

import functools
import math
import pathlib
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.oracle import APPROXIMATE, BF16, F16, F32, assert_close, eighths, group_rows, normal, ragged_m

PAGE = pathlib.Path(__file__).parent.parent / "docs" / "vendor-libraries.md"
TABLES = re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE)
CELLS = [[cell.strip() for cell in line.strip("|").split("|")] for table in TABLES for line in table.splitlines()[2:]]
EXPRESSIONS = {cells[0].replace("`", ""): cells[1].strip("`") for cells in CELLS}

M, N, K, BATCH = 40, 48, 24, 3
SIZES = np.int32([9, 0, 20, 6])  # One group is empty, and five rows are in none.
G = len(SIZES)
E4M3, E5M2, E4M3_FNUZ = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz


def named_arrays():
    """The page's notation."""
    matrices = {"x": (M, K), "w": (K, N), "c": (M, N), "xt": (K, M), "wt": (N, K), "bias": (N,)}
    shapes = matrices | {f"{name}b": (BATCH, *matrices[name]) for name in "xwc"}
    shapes |= {"aux": (M, N), "d0": (M, N), "d1": (M, N), "wg": (G, K, N), "biases": (G, N)}
    arrays = {name: eighths(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    # Large enough to tell the two GELUs apart, and for a column's sum to need more than 8 bits.
    arrays["x"] = eighths(0, M, K, largest=9)
    arrays |= {name: BF16(4) * arrays[name] for name in ("aux", "d0")}
    for seed, (name, shape) in enumerate(matrices.items()):
        for suffix, dtype in {"f16": F16, "e4m3": E4M3, "e5m2": E5M2}.items():
            arrays[f"{name}_{suffix}"] = eighths(seed, *shape, dtype=dtype)
        for suffix, dtype, largest in [("i8", np.int8, 50), ("i32", np.int32, 2000)]:
            arrays[f"{name}_{suffix}"] = (8 * eighths(seed, *shape, dtype=float, largest=largest)).astype(dtype)
        # These use every bit, so that narrower arithmetic shows.
        real, imaginary = normal(seed, 2, *shape, dtype=float)
        arrays |= {f"{name}_f32": real.astype(F32), f"{name}_f64": real, f"{name}_c128": real + 1j * imaginary}
        arrays[f"{name}_c64"] = arrays[f"{name}_c128"].astype(np.complex64)
    return arrays | {
        "cols": eighths(0, N, dtype=F32) + np.float32(1),
        "rows": eighths(0, M, dtype=F32) + np.float32(1),
        "sizes": SIZES,
        "alphas": np.float32([[2], [3], [-0.5], [1.25]]),
        "los": np.float32([[-0.5], [-1], [0], [-0.125]]),
        "his": np.float32([[0.25], [1], [0.5], [0.75]]),
        "kinds": np.int32([[1], [1], [0], [1]]),
    }


ARRAYS = named_arrays()
SCALARS = {"alpha": 2.5, "beta": -0.75, "gamma": 1.5, "s": 1.5, "lo": -0.25, "hi": 0.5, "s_acc": 2.0**-6}
SCALARS |= {"scale_A": 0.5, "scale_B": 3.0, "scale_D": 500.0}
# What a row says is ignored.
NAN_IN = {
    "alpha == 0: NaN in A or B is ignored": ["x", "w"],
    "beta == 0: NaN in C is ignored": ["c"],
    "The same, with scalars on the device": ["x", "w", "c"],
}


class Want(NamedTuple):
    """One array of a result."""

    value: Any
    dtype: Any = BF16
    error: float = 2.0**-18


def near(value, dtype=BF16):
    """For a transcendental function of a 16-bit product."""
    return Want(value, dtype, APPROXIMATE)


def relu(z):
    return np.maximum(z, 0)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def silu(z):
    return z / (1 + np.exp(-z))


def hardswish(z):
    return z * np.clip(z + 3, 0, 6) / 6


def gelu(z):
    return z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2


def gelu_slope(z):
    c = math.sqrt(2 / math.pi)
    t = np.tanh(c * (z + 0.044715 * z**3))
    return (1 + t) / 2 + c * z * (1 - t**2) * (1 + 0.134145 * z**2) / 2


def saturated(z, dtype, lowest, highest):
    assert z.max() > highest + 1, "nothing would saturate"
    return Want(np.clip(z, lowest, highest), dtype)


def int8(z):
    assert (z[np.abs(z) < 127] % 2 == 0.5).any(), "no tie would round down to even"
    return saturated(np.rint(z), np.int8, -128, 127)


class Wide:
    """The named arrays in float64 or complex128, and the scalars."""

    def __getattr__(self, name):
        if name in SCALARS:
            return SCALARS[name]
        return ARRAYS[name].astype(complex if np.iscomplexobj(ARRAYS[name]) else float)


def hipblaslt(v):
    p, pb = v.x @ v.w, v.xb @ v.wb
    z = p + v.bias
    drelu, dgelu = p * (v.aux > 0), p * gelu_slope(v.aux)

    def clamp(z):
        return np.maximum(v.lo, np.minimum(z, v.hi))

    return {
        "hipblasLtMatmul": Want(v.alpha * p + v.beta * v.c),
        'transA=T ("TN")': Want(v.x @ v.wt.T),
        "transB=T": Want(v.xt.T @ v.w),
        "scaleAlphaVec": Want(v.alpha * v.cols * p + v.beta * v.c),
        "Scalar scaleA and scaleB": Want(v.scale_A * v.scale_B * p),
        "Outer-vector scaleA and scaleB": Want(np.outer(v.rows, v.cols) * p),
        "scaleC": Want(p + v.beta * v.s * v.c),
        "scaleD": near(v.s * gelu(z)),
        "scaleAux": [Want(relu(z)), Want(v.s * z)],
        "Aux of its own dtype": [Want(relu(p)), Want(p, F32)],
        "amaxD": [Want(v.s * relu(pb)), Want(relu(pb).max(), F32)],
        "Bias of its own dtype": Want(p + v.bias_f32),
        "fp8 inputs": Want(v.scale_A * v.scale_B * v.x_e4m3 @ v.w_e5m2),
        "fp8 output, saturating": saturated(v.scale_D * p, E4M3, -448, 448),
        "FNUZ fp8 output, saturating": saturated(v.scale_D * p, E4M3_FNUZ, -240, 240),
        "int8 output, saturating": int8(v.s_acc * v.x_i8 @ v.w_i8),
        "Batches, with one bias": Want(v.alpha * pb + v.beta * v.cb + v.bias),
        "DEFAULT": Want(p),
        "BIAS": Want(z),
        "RELU": Want(relu(p)),
        "RELU_BIAS": Want(relu(z)),
        "RELU_AUX": [Want(relu(p)), Want(p)],
        "RELU_AUX_BIAS": [Want(relu(z)), Want(z)],
        "GELU": near(gelu(p)),
        "GELU_BIAS": near(gelu(z)),
        "GELU_AUX": [near(gelu(p)), Want(p)],
        "GELU_AUX_BIAS": [near(gelu(z)), Want(z)],
        "SWISH_EXT": near(silu(p)),
        "SWISH_BIAS_EXT": near(silu(z)),
        "CLAMP_EXT": Want(clamp(p)),
        "CLAMP_BIAS_EXT": Want(clamp(z)),
        "CLAMP_AUX_EXT": [Want(clamp(p)), Want(p)],
        "CLAMP_AUX_BIAS_EXT": [Want(clamp(z)), Want(z)],
        "SIGMOID": near(sigmoid(p)),
        "DRELU": Want(drelu),
        "DRELU_BGRAD": [Want(drelu), Want(drelu.sum(0), F32)],
        "DGELU": near(dgelu),
        "DGELU_BGRAD": [near(dgelu), near(dgelu.sum(0), F32)],
        "BGRADA": [Want(p), Want(v.w.sum(0))],
        "BGRADB": [Want(p), Want(v.x.sum(1))],
    }


def grouped(v):
    p = ragged_m(SIZES)(v.x, v.wg)

    def per_group(f):
        out = np.zeros((M, N))
        for g, rows in enumerate(group_rows(SIZES, M, G)):
            out[rows] = f(g)[rows]
        return Want(out)

    return {
        "Each problem its own sizes and batch": [Want(v.xb @ v.wb), Want(v.xt @ v.c)],
        "Its own C, alpha and beta": [Want(v.alpha * v.x @ v.w + v.beta * v.c), Want(v.xt @ v.c + v.s * v.w)],
        "Sizes": Want(p),
        "Alpha and bias per group": per_group(lambda g: v.alphas[g] * p + v.c + v.biases[g]),
        "act0 and act1 per group": per_group(lambda g: np.maximum(v.los[g], np.minimum(p, v.his[g]))),
        "Activation per group": per_group(lambda g: relu(p) if v.kinds[g, 0] else p),
    }


def rocblas(v):
    def d(x, w, c, alpha=v.alpha, beta=v.beta):
        return alpha * (x @ w) + beta * c

    return {
        "gemm_ex": Want(d(v.x, v.w, v.c)),
        "gemm_batched_ex, from lists of matrices, which are copied": Want(d(v.xb, v.wb, v.cb)),
        "gemm_strided_batched_ex": Want(d(v.xb, v.wb, v.cb)),
        "A stride of zero for A and C": Want([d(x, v.w, v.c) for x in v.xb]),
        "Conjugate transpose of A": Want(v.x_c64 @ v.wt_c64.conj().T, np.complex64),
        "Conjugate transpose of B": Want(v.xt_c64.conj().T @ v.w_c64, np.complex64),
        "D aliases C": Want(d(v.x, v.w, v.c)),
        "f16 to f32": Want(d(v.x_f16, v.w_f16, v.c_f32), F32),
        "int8 to int32": Want(d(v.x_i8, v.w_i8, v.c_i32, 3, -2), np.int32),
        "f32": Want(d(v.x_f32, v.w_f32, v.c_f32), F32),
        "f64, with jax_enable_x64": Want(d(v.x_f64, v.w_f64, v.c_f64), np.float64, 2.0**-47),
        "complex64": Want(d(v.x_c64, v.w_c64, v.c_c64, 1 + 2j, -1j), np.complex64),
        "complex128, with jax_enable_x64": Want(d(v.x_c128, v.w_c128, v.c_c128, 1 + 2j, -1j), np.complex128, 2.0**-47),
        "alpha == 0: NaN in A or B is ignored": Want(v.beta * v.c),
        "beta == 0: NaN in C is ignored": Want(v.alpha * v.x @ v.w),
        "The same, with scalars on the device": Want(np.zeros((M, N))),
        "K == 0: alpha is ignored": Want(v.beta * v.c),
    }


@np.errstate(invalid="ignore", divide="ignore")  # Outside a function's domain, both sides must have NaN.
def composable_kernel(v):
    z, d0, d1, exact = v.x @ v.w, v.d0, v.d1, v.x_i8 @ v.w_i8
    return {
        "Identity": Want(z),
        "Convert": Want(exact, F16),
        "Scale": Want(v.s * z),
        "Square, abs, negate, ceil, floor": [Want(y) for y in (z * z, np.abs(z), -z, np.ceil(z), np.floor(z))],
        "Sqrt, reciprocal, exp, log": [near(y) for y in (np.sqrt(z), 1 / z, np.exp(z), np.log(z))],
        "Trigonometric": [near(f(z)) for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan)],
        "Hyperbolic": [near(f(z)) for f in (np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh)],
        "ReLU, sigmoid, SiLU": [Want(relu(z)), near(sigmoid(z)), near(silu(z))],
        "Gelu, with erf": near(z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2),
        "FastGelu, with tanh": near(gelu(z)),
        "Swish": near(z * sigmoid(v.beta * z)),
        "Softplus": near(np.log(1 + np.exp(v.alpha * z)) / v.alpha),
        "Power": near((v.alpha + v.beta * z) ** v.gamma),
        "Clip": Want(np.minimum(v.hi, np.maximum(v.lo, z))),
        "Leaky ReLU": Want(np.where(z > 0, z, v.s * z)),
        "ELU": near(np.where(z > 0, z, v.alpha * (np.exp(z) - 1))),
        "z + d0, z - d0, z * d0": [Want(z + d0), Want(z - d0), Want(z * d0)],
        "max(z, d0), min(z, d0)": [Want(np.maximum(z, d0)), Want(np.minimum(z, d0))],
        "s * z + d0": Want(v.s * z + d0),
        "alpha * z + beta * d0": Want(v.alpha * z + v.beta * d0),
        "ReLU, hardswish, FastGelu or SiLU of z + d0": [
            Want(relu(z + d0)),
            Want(hardswish(z + d0)),
            near(gelu(z + d0)),
            near(silu(z + d0)),
        ],
        "FastGelu(z * d0)": near(gelu(z * d0)),
        "z + d0 + d1": Want(z + d0 + d1),
        "(z + d0) * d1": Want((z + d0) * d1),
        "z * d0 + d1": Want(z * d0 + d1),
        "z * d0 * d1": Want(z * d0 * d1),
        "relu(z + d0) + d1": Want(relu(z + d0) + d1),
        "hardswish(z + d0) + d1": Want(hardswish(z + d0) + d1),
        "FastGelu(z + d0 + d1)": near(gelu(z + d0 + d1)),
        "FastGelu(z * d0 + d1)": near(gelu(z * d0 + d1)),
        "relu(alpha * z + beta * d0 + d1)": Want(relu(v.alpha * z + v.beta * d0 + d1)),
        "Requantising": int8(v.s * relu(v.s_acc * (exact + v.bias_i32))),
        "Requantising per channel": int8(v.cols * v.s_acc * (exact + v.bias_i32)),
        "A cast that truncates": Want(np.trunc(10 * z), np.int8),
        "Operators on A and B": Want((v.x + 1) @ np.abs(v.w)),
        "Transposed E": Want((z + d0 + v.bias).T),
    }


FORMULAS = hipblaslt(Wide()) | grouped(Wide()) | rocblas(Wide()) | composable_kernel(Wide())

ON_THE_KERNEL = [
    "Outer-vector scaleA and scaleB",
    "amaxD",
    "fp8 output, saturating",
    "GELU_AUX_BIAS",
    "CLAMP_BIAS_EXT",
    "DRELU_BGRAD",
    "DGELU_BGRAD",
    "Alpha and bias per group",
    "A stride of zero for A and C",
    "Gelu, with erf",
    "FastGelu(z * d0 + d1)",
    "Transposed E",
]


def names_for(row, **options):
    names = {"jax": jax, "jnp": jnp, "blas": jaxgemm.blas, **SCALARS}
    products = "gemm", "matmul", "grouped_matmul", "ragged_dot"
    names |= {name: functools.partial(getattr(jaxgemm, name), **options) for name in products}
    used = ARRAYS.keys() & re.findall(r"\w+", EXPRESSIONS[row])
    names |= {name: jnp.array(ARRAYS[name]) for name in used}
    names |= {f"{name}s": list(ARRAYS[f"{name}b"]) for name in "xwc"}
    return names | {name: names[name].at[1, 2].set(np.nan) for name in NAN_IN.get(row, [])}


def check(row, **options):
    with jax.enable_x64("jax_enable_x64" in row):
        results = jax.tree.leaves(eval(EXPRESSIONS[row], names_for(row, **options)))
    wanted = FORMULAS[row] if isinstance(FORMULAS[row], list) else [FORMULAS[row]]
    assert [result.dtype for result in results] == [want.dtype for want in wanted]
    for result, want in zip(results, wanted, strict=True):
        assert_close(result, np.asarray(want.value), want.error)


def test_rows_and_formulas_pair_up():
    assert [cells for cells in CELLS if len(cells) != 2 or not re.fullmatch("`[^`]+`", cells[1])] == []
    assert len(EXPRESSIONS) == len(CELLS), "two rows have the same first column"
    assert EXPRESSIONS.keys() == FORMULAS.keys()
    assert NAN_IN.keys() <= EXPRESSIONS.keys()


@pytest.mark.parametrize("row", EXPRESSIONS)
def test_row(row):
    check(row)


@pytest.mark.parametrize("row", ON_THE_KERNEL)
@pytest.mark.grid
def test_row_on_the_kernel(hopper, row):
    check(row, backend=hopper)


def test_d_takes_the_memory_of_c():
    names = names_for("D aliases C")
    address = names["c"].unsafe_buffer_pointer()
    assert eval(EXPRESSIONS["D aliases C"], names).unsafe_buffer_pointer() == address
