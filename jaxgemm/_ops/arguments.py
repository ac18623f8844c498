"""Checks of the arguments that all operations share."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._backends.hopper.limits import MAX_EXTENT
from jaxgemm._core.config import Config
from jaxgemm._core.problem import Precision
from jaxgemm._planning.planner import Backend
from jaxgemm._product.options import INTERPRETING, Options
from jaxgemm._product.spec import DotDimensions, Spec


class StaticOptions(NamedTuple):
    """The caller's options before any operand is seen, in a form that can key jit's cache."""

    precision: Any
    out_dtype: np.dtype | None
    backend: Backend | None
    config: Config | None


def as_array(name: str, x: Any) -> Any:
    """Refuses what `jax.numpy` refuses, such as lists, but by the argument's name."""
    if isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        return x
    if hasattr(x, "__jax_array__"):
        return x.__jax_array__()
    raise TypeError(f"{name} must be an array, got {type(x).__name__}")


def as_integers(name: str, x: Any) -> Any:
    x = as_array(name, x)
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    if isinstance(x, np.ndarray) and x.dtype.itemsize == 8:  # JAX would wrap these to 32 bits.
        return x.astype(np.float64).clip(-MAX_EXTENT, MAX_EXTENT).astype(np.int32)
    return x


def as_dtype(name: str, dtype: Any) -> np.dtype | None:
    try:
        return None if dtype is None else np.dtype(dtype)
    except TypeError as error:
        raise TypeError(f"{name} must be a dtype, got {dtype!r}") from error


def static_options(precision: Any, out_dtype: Any, backend: Any, config: Any) -> StaticOptions:
    """Checks what needs no operands."""
    if backend is not None and backend not in get_args(Backend):
        raise ValueError(f"backend must be None, 'hopper' or 'xla', got {backend!r}")
    if config is not None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be a jaxgemm.Config, got {config!r}")
        if backend == "xla":
            raise ValueError("config describes a Hopper kernel, and cannot be used with backend='xla'")
        backend = "hopper"
    out_dtype = as_dtype("out_dtype or preferred_element_type", out_dtype)
    return StaticOptions(tuple(precision) if isinstance(precision, list) else precision, out_dtype, backend, config)


def resolve_options(static: StaticOptions, lhs: Any, rhs: Any) -> Options:
    """Settles, while tracing, what the operands and JAX's settings leave open."""
    precision, out_dtype, backend, config = static
    # lax is the authority on what a precision means, and on which dtypes go together.
    vectors = [jax.ShapeDtypeStruct((1,), x.dtype, weak_type=x.weak_type) for x in (lhs, rhs)]
    dot = jax.make_jaxpr(lambda a, b: lax.dot_general(a, b, (((0,), (0,)), ((), ())), precision, out_dtype))(*vectors)
    (meaning,) = (e.params["precision"] for e in dot.eqns if e.primitive is lax.dot_general_p)
    return Options(dot.out_avals[0].dtype, _simplest(meaning), backend, config, INTERPRETING.value)


def _simplest(precision: Any) -> Precision:
    if isinstance(precision, tuple) and precision[0] == precision[1]:
        return precision[0]
    return lax.Precision.DEFAULT if precision in (None, lax.DotAlgorithmPreset.DEFAULT) else precision


def refuse_reduction_order(reduction_order: Any) -> None:
    if reduction_order is not None:
        raise ValueError(f"reduction_order is not supported and must be None, got {reduction_order!r}")


def dot_dimensions(dimension_numbers: Any) -> DotDimensions:
    try:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
        return (_axes(lhs_summed), _axes(rhs_summed)), (_axes(lhs_batch), _axes(rhs_batch))
    except (TypeError, ValueError) as error:
        expected = "((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))"
        raise TypeError(f"dimension_numbers must be {expected}, got {dimension_numbers!r}") from error


def _axes(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, axes))


def dot_spec(lhs: jax.Array, rhs: jax.Array, dimensions: DotDimensions) -> Spec:
    """Labels the axes, after checking them against the shapes."""
    for name, x, summed, batch in zip(("lhs", "rhs"), (lhs, rhs), *dimensions, strict=True):
        if len(set(summed + batch) & set(range(x.ndim))) != len(summed + batch):
            raise ValueError(
                f"dimension_numbers must name distinct axes of {name}, which has shape {x.shape}, "
                f"got contracting axes {summed} and batch axes {batch}"
            )
    for kind, (lhs_axes, rhs_axes) in zip(("contracting", "batch"), dimensions, strict=True):
        if [lhs.shape[axis] for axis in lhs_axes] != [rhs.shape[axis] for axis in rhs_axes]:
            raise ValueError(
                f"{kind} axes must have equal lengths, got axes {lhs_axes} of lhs with shape {lhs.shape} "
                f"and axes {rhs_axes} of rhs with shape {rhs.shape}"
            )
    return Spec.of_dot(lhs.ndim, rhs.ndim, dimensions)
