"""The BLAS product: scales, a bias, an activation and their by-products, as one epilogue."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._core.sequences import grouped
from jaxgemm._epilogue import activations
from jaxgemm._epilogue.activations import Activation
from jaxgemm._fused.stage import RESIDUAL_NAME, Arrays
from jaxgemm._ops import arguments, factors, fusing
from jaxgemm._ops.block_sparse import BlockSparse
from jaxgemm._ops.factors import Factors
from jaxgemm._planning.planner import Backend
from jaxgemm._product.options import standard_promotion, sum_dtype
from jaxgemm._product.sharding import vary_together


class GemmResult(NamedTuple):
    """What `gemm` returns with `return_aux` or `return_amax`. The one not asked for is `None`."""

    out: jax.Array
    aux: jax.Array | None
    amax: jax.Array | None


# What is known of alpha or beta while tracing.
_Kind = Literal["zero", "one", "nonzero", "unknown"]


class _Form(NamedTuple):
    """All about a call that is not an array."""

    trans_a: bool
    trans_b: bool
    activation: Activation
    alpha: _Kind
    beta: _Kind
    return_aux: bool
    return_amax: bool
    aux_dtype: np.dtype | None
    in_place: bool
    residual_name: str
    options: arguments.StaticOptions


def gemm(
    a: ArrayLike | BlockSparse,
    b: ArrayLike | BlockSparse,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    scale_c: ArrayLike | None = None,
    scale_out: ArrayLike | None = None,
    scale_aux: ArrayLike | None = None,
    return_aux: bool = False,
    return_amax: bool = False,
    aux_dtype: DTypeLike | None = None,
    in_place: bool = False,
    residual_name: str = RESIDUAL_NAME,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> Any:
    """Computes, in float32 or wider and rounding once,

        z    = alpha * scale_a * scale_b * (a @ b) + beta * scale_c * c + bias
        out  = scale_out * activation(z)
        aux  = scale_aux * z
        amax = max(abs(activation(z)))

    Where `alpha` is zero or K is 0, no NaN in `a` or `b` reaches the result, nor one in `c` where
    `beta` is zero. 8-bit results saturate, and integers round half to even. With integer terms and
    an int32 result the arithmetic is int32, which is exact or wraps around.

    Args:
      a: As in `matmul`, like `b`, `trans_a`, `trans_b`, `precision`, `backend` and `config`.
      c: Broadcasts against the output, like `alpha`, `beta`, `bias` and every scale. So a vector is
        `[N]` for columns and `[M, 1]` for rows. A donated `c` is updated in place.
      beta: 1 by default.
      activation: A name, such as `"gelu"`, or an elementwise function.
      aux_dtype: By default, that of the output.
      in_place: Overwrite `c` even where its donation cannot be seen, as in a loop's carry.
      residual_name: For remat policies, the name of what a gradient saves.
      out_dtype: By default that of a floating-point `c`, and otherwise what `a`, `b` and `c` promote to.

    Returns:
      The output, or with `return_aux` or `return_amax` a `GemmResult`.

    >>> x = jnp.array([[1.0, 2.0]])
    >>> jaxgemm.gemm(x, jnp.eye(2), alpha=2, bias=jnp.array([-3.0, 1.0]), activation="relu").tolist()
    [[0.0, 5.0]]
    """
    given = {"c": c, "alpha": alpha, "beta": beta, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    given |= {"scale_c": scale_c, "scale_out": scale_out, "scale_aux": scale_aux}
    terms = {name: arguments.as_array(name, x) for name, x in given.items() if x is not None}
    # All but 0 and 1 are passed as values, so that a new one does not compile anew.
    known = {name: _kind(terms.get(name, 1)) for name in ("alpha", "beta")}
    if c is None and (in_place or scale_c is not None or (beta is not None and known["beta"] != "zero")):
        raise ValueError("beta, scale_c and in_place need c, got c=None")
    if not return_aux and (scale_aux is not None or aux_dtype is not None):
        raise ValueError("scale_aux and aux_dtype need return_aux=True")
    terms = {name: _as_number(x) for name, x in terms.items() if known.get(name) not in ("zero", "one")}
    form = _Form(
        bool(trans_a),
        bool(trans_b),
        activations.checked(activation),
        known["alpha"],
        known["beta"],
        bool(return_aux),
        bool(return_amax),
        arguments.as_dtype("aux_dtype", aux_dtype),
        bool(in_place),
        fusing.checked_name(residual_name),
        arguments.static_options(precision, out_dtype, backend, config),
    )
    a, b = factors.checked(a, b)
    run = _cached_gemm if isinstance(form.activation, str) else _gemm
    return run(a, b, terms, form)


def _kind(x: Any) -> _Kind:
    if not isinstance(x, int | float | complex | np.generic):
        return "unknown"
    return "zero" if x == 0 else "one" if x == 1 else "nonzero"


def _as_number(x: Any) -> Any:
    """A Python number as an int if it is one that int32 holds, which keeps integer sums exact, and else as a float."""
    if type(x) not in (int, float):
        return x
    return int(x) if abs(x) < 2**31 and float(x).is_integer() else float(x)


def _gemm(a: Any, b: Any, terms: dict[str, Any], form: _Form) -> Any:
    spec, arrays, pattern = Factors.of(a, b, form.trans_a, form.trans_b)
    (a, b), pattern, values = grouped(
        vary_together([*arrays, *pattern, *map(jnp.asarray, terms.values())]), [2, len(pattern), len(terms)]
    )
    terms, sizes = dict(zip(terms, values, strict=True)), spec.sizes([x.shape for x in (a, b, *pattern)])
    out_dtype = _out_dtype(a, b, terms.get("c"), form.options)
    aux_dtype = out_dtype if form.aux_dtype is None else form.aux_dtype
    for name, x in terms.items():
        fusing.check_broadcasts(name, x.shape, tuple(sizes[label] for label in spec.out))
        if jnp.iscomplexobj(x) and out_dtype.kind != "c":
            raise TypeError(f"{name} is complex, so the result must be too, got out_dtype {out_dtype}")
    has_product = form.alpha != "zero" and all(size != 0 for label, size in sizes.items() if label not in spec.out)
    has_c = "c" in terms and form.beta != "zero"

    is_exact = out_dtype.kind == "i" and out_dtype.itemsize >= 4 and activations.keeps_integers(form.activation)

    def function(acc: jax.Array) -> GemmResult:
        def scaled(x: jax.Array, *names: str) -> jax.Array:
            for name in (name for name in names if name in terms):
                factor = terms[name].astype(x.dtype)
                may_be_zero = {"alpha": form.alpha, "beta": form.beta}.get(name) == "unknown"
                x = _times_or_zero(x, jnp.broadcast_to(factor, x.shape)) if may_be_zero else x * factor
            return x

        with standard_promotion():
            wide = (x if x.weak_type else sum_dtype(x.dtype, acc.dtype) for x in terms.values())
            acc = acc.astype(jnp.result_type(acc, *wide, 0 if is_exact or acc.dtype.kind in "fc" else jnp.float32))
            z = scaled(acc, "scale_a", "scale_b", "alpha") if has_product else jnp.zeros_like(acc)
            if has_c:
                z += scaled(jnp.broadcast_to(terms["c"].astype(z.dtype), z.shape), "scale_c", "beta")
            if "bias" in terms:
                z += terms["bias"].astype(z.dtype)
            y = activations.activate(form.activation, z)
            return GemmResult(
                activations.saturate(scaled(y, "scale_out"), out_dtype),
                activations.saturate(scaled(z, "scale_aux"), aux_dtype) if form.return_aux else None,
                jnp.max(jnp.abs(y), initial=0) if form.return_amax else None,
            )

    avals = Arrays([jax.typeof(a), jax.typeof(b)], [], list(map(jax.typeof, pattern)))
    options, in_place = form.options._replace(out_dtype=out_dtype), form.in_place and has_c
    fusion = fusing.fuse("activation", function, spec, options, avals, (), in_place, form.residual_name, rounds=False)
    result = fusion.run([a, b], pattern)
    return result if form.return_aux or form.return_amax else result.out


_cached_gemm = jax.jit(_gemm, static_argnums=3, inline=True)


def _out_dtype(a: jax.Array, b: jax.Array, c: jax.Array | None, options: arguments.StaticOptions) -> np.dtype:
    if c is None or options.out_dtype is not None or jax.typeof(c).weak_type:
        return fusing.result_dtype(options, a, b)
    is_real = not (jnp.iscomplexobj(a) or jnp.iscomplexobj(b))
    return c.dtype if is_real and jnp.issubdtype(c.dtype, jnp.floating) else jnp.result_type(a, b, c)


@jax.custom_jvp
def _times_or_zero(x: jax.Array, factor: jax.Array) -> jax.Array:
    """`x * factor`, but zero where `factor` is, even if `x` is not finite."""
    return jnp.where(factor == 0, 0, x) * factor


@_times_or_zero.defjvp
def _(primals: Any, tangents: Any) -> Any:
    (x, factor), (dx, dfactor) = primals, tangents
    # A factor that starts at zero must still get its gradient.
    return _times_or_zero(x, factor), jnp.where(factor == 0, 0, dx) * factor + x * dfactor
