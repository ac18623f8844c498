"""NumPy float64 references, and a comparison that bounds every element's error."""

import jax
import jax.numpy as jnp
import numpy as np

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
WEIGHT_GRADIENT = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def normal(seed, *shape, dtype=BF16):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def group_rows(sizes, rows, groups, offset=0):
    """The slice of rows of each local group."""
    edges = [0]
    for size in np.asarray(sizes).tolist():
        edges.append(min(edges[-1] + max(size, 0), rows))
    listed = range(len(edges) - 1)
    return [slice(edges[g], edges[g + 1]) if g in listed else slice(0, 0) for g in range(offset, offset + groups)]


def ragged_m(sizes, offset=0):
    def reference(x, w):
        out = np.zeros((len(x), w.shape[2]))
        for matrix, rows in zip(w, group_rows(sizes, len(x), len(w), offset), strict=True):
            out[rows] = x[rows] @ matrix
        return out

    return reference


def ragged_k(sizes, groups=None, offset=0):
    def reference(x, y):
        slices = group_rows(sizes, len(x), len(sizes) if groups is None else groups, offset)
        return np.array([x[rows].T @ y[rows] for rows in slices]).reshape(len(slices), x.shape[1], y.shape[1])

    return reference


def assert_product(got, reference, lhs, rhs, operand_error=0.0):
    """Allows one rounding of the result, and float32 error in sums of the terms' magnitudes."""
    lhs, rhs = np.asarray(lhs).astype(np.float64), np.asarray(rhs).astype(np.float64)
    want, magnitude = reference(lhs, rhs), reference(np.abs(lhs), np.abs(rhs))
    assert got.shape == want.shape
    info = jnp.finfo(got.dtype)
    rounding = float(info.eps) / 2 * np.abs(want) + float(info.smallest_subnormal) * (magnitude > 0)
    error = np.abs(np.asarray(got).astype(np.float64) - want)
    wrong = ~(error <= rounding + (2.0**-18 + operand_error) * magnitude)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {np.argwhere(wrong)[0]}, largest error {error.max()}"


def value_and_grads(f, x, w, cotangent, *more):
    """`f(x, w, *more)` and its gradients, under jit with every argument traced."""

    @jax.jit
    def run(x, w, cotangent, *more):
        out, pull = jax.vjp(lambda x, w: f(x, w, *more), x, w)
        return out, *pull(cotangent)

    return run(x, w, cotangent, *more)


def assert_ragged(results, x, w, cotangent, sizes, offset=0, operand_error=0.0):
    out, dx, dw = results
    assert_product(out, ragged_m(sizes, offset), x, w)
    assert_product(dx, ragged_m(sizes, offset), cotangent, np.swapaxes(w, 1, 2), operand_error)
    assert_product(dw, ragged_k(sizes, len(w), offset), x, cotangent, operand_error)


def eighths(seed, *shape, dtype=BF16, largest=4):
    """Multiples of 1/8, whose products and sums are exact, so that only what follows them can err."""
    return (np.random.default_rng([seed, *shape]).integers(-largest, largest + 1, shape) / 8).astype(dtype)


def in_float64(f, *args):
    """Runs plain JAX code on the CPU, with every floating-point array widened."""

    def widened(x):
        return np.asarray(x).astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(f)(*jax.tree.map(widened, args)))


def assert_close(got, want, error=2.0**-18):
    """Allows each element one rounding, and `error` times its own size plus that of a typical element."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for i, (x, y) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        assert x.shape == y.shape
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            np.testing.assert_array_equal(x, y)
            continue
        y = np.asarray(y, np.result_type(y, np.float64))
        info, size = jnp.finfo(x.dtype), np.where(np.isfinite(y), np.abs(y), 0)
        typical = np.sqrt(np.sum(size**2) / max(np.count_nonzero(size), 1))
        allowed = float(info.eps) / 2 * size + float(info.smallest_subnormal) * (size > 0) + error * (size + typical)
        x = np.asarray(x).astype(y.dtype)
        with np.errstate(invalid="ignore"):
            wrong = ~((np.abs(x - y) <= allowed) | (x == y) | (np.isnan(x) & np.isnan(y)))
        assert not wrong.any(), (
            f"leaf {i}: {wrong.sum()} wrong, first at {np.argwhere(wrong)[0]}: {x[wrong][0]}, not {y[wrong][0]}"
        )


# A 16-bit result may come from the hardware's tanh, or a short polynomial for erfc.
APPROXIMATE = 2.0**-13
# A gradient passes through up to three arrays of 8 significant bits, whose errors add up at random.
ROUNDED = 2.0**-5


def with_gradients(f, seed=9):
    """Makes `f` also return the gradients of all its arguments, for cotangents that do not depend on dtypes."""

    def run(*args):
        out, pull = jax.vjp(f, *args)
        return out, pull(jax.tree.map(lambda y: jnp.asarray(eighths(seed, *y.shape, dtype=F32), y.dtype), out))

    return run


def assert_like(f, reference, *args, error=APPROXIMATE, gradient_error=ROUNDED):
    """Compares values and gradients with those of plain JAX in float64. Returns them."""
    (out, gradients), want = jax.jit(with_gradients(f))(*args), in_float64(with_gradients(reference), *args)
    assert_close(out, want[0], error)
    assert_close(gradients, want[1], gradient_error)
    assert jax.tree.map(lambda x: x.dtype, gradients) == jax.tree.map(lambda x: x.dtype, args)
    return out, gradients
