"""Attaches a user's function to a product."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._core.sequences import replaced
from jaxgemm._epilogue.split import split
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import RESIDUAL_NAME, Arrays, Result, Stage, width
from jaxgemm._ops import arguments
from jaxgemm._product.options import sum_dtype
from jaxgemm._product.sharding import vary_together
from jaxgemm._product.spec import GROUP, ROW, Labels, Spec, within

Epilogue = Callable[..., Any]


class Request(NamedTuple):
    """The arguments that come with `epilogue=`."""

    function: Epilogue
    operands: Sequence[Any]
    in_place: bool
    residual_name: str


class Fusion(NamedTuple):
    stage: Stage
    operands: list[jax.Array]
    finish: Callable[[Sequence[jax.Array]], Any]  # From the stage's results to what the function returns.

    def run(self, factors: Sequence[jax.Array], bounds: Sequence[jax.Array] = ()) -> Any:
        return self.finish(fused([self.stage], *factors, *self.operands, *bounds))


def request(epilogue: Any, operands: Any, in_place: bool, residual_name: Any, name: str = "operands") -> Request | None:
    if not isinstance(operands, tuple | list):
        raise TypeError(f"{name} must be a tuple of arrays, got {type(operands).__name__}")
    if epilogue is None:
        if operands or in_place:
            raise ValueError("operands and in_place need an epilogue, got epilogue=None")
        return None
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function of the product and the operands, got {epilogue!r}")
    arrays = [arguments.as_array(f"{name}[{i}]", x) for i, x in enumerate(operands)]
    return Request(epilogue, arrays, bool(in_place), checked_name(residual_name))


def checked_name(residual_name: Any) -> str:
    if not isinstance(residual_name, str):
        raise TypeError(f"residual_name must be a string, got {residual_name!r}")
    return residual_name


def check_broadcasts(name: str, shape: tuple[int, ...], to: tuple[int, ...]) -> None:
    if len(shape) > len(to) or any(size not in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to the output's shape {to}, got shape {shape}")


def apply(
    spec: Spec, static: arguments.StaticOptions, asked: Request, factors: Sequence[Any], bounds: Sequence[Any] = ()
) -> Any:
    """`epilogue(product, *operands)`."""
    arrays = vary_together([*factors, *map(jnp.asarray, asked.operands), *bounds])
    factors, operands, bounds = arrays[:2], arrays[2 : 2 + len(asked.operands)], arrays[len(arrays) - len(bounds) :]
    sizes = spec.sizes([x.shape for x in (*factors, *bounds)])
    per_group: dict[int, tuple[jax.Array, Labels]] = {}
    for i, x in enumerate(operands):
        operands[i], labels = _label(f"operands[{i}]", x, spec.out, sizes)
        per_group |= {i: (operands[i], labels)} if labels else {}

    def function(acc: jax.Array, *rows: jax.Array) -> Any:
        return asked.function(acc, *replaced(operands, per_group, rows))

    avals = Arrays(list(map(jax.typeof, factors)), [], list(map(jax.typeof, bounds)))
    fusion = fuse(
        "epilogue", function, spec, static, avals, list(per_group.values()), asked.in_place, asked.residual_name
    )
    return fusion.run(factors, bounds)


def _label(name: str, x: jax.Array, out: Labels, sizes: dict[int, int]) -> tuple[jax.Array, Labels]:
    """Checks an operand. If it has a value per group, drops its other axes of length 1, and labels it."""
    shape = tuple(sizes[label] for label in out)
    if ROW in out:
        groups, rows = sizes[GROUP], sizes[ROW]
        if x.ndim == len(out) == 2 and out[0] == ROW and len(x) == groups != 1:
            if groups == rows:
                n = x.shape[1]
                raise ValueError(
                    f"{name} of shape {x.shape} could have a value per row or per group, as there are {rows} of "
                    f"each: reshape it to {(1, rows, n)} for rows, or to {(groups, 1, n)} for groups"
                )
            x = x[:, None]
        if x.ndim == len(out) + 1 and len(x) == 1:
            x = x[0]
        elif x.ndim == len(out) + 1:
            each = tuple(1 if label == ROW else sizes[label] for label in out)
            if len(x) != groups:
                raise ValueError(f"{name} must have one entry per group, as {(groups, *each)} has, got shape {x.shape}")
            check_broadcasts(f"each group's part of {name}", x.shape[1:], each)
            ones = [axis for axis in range(1, x.ndim) if x.shape[axis] == 1]
            return lax.squeeze(x, ones), (GROUP, *(label for axis, label in enumerate(out, 1) if axis not in ones))
    check_broadcasts(name, x.shape, shape)
    return x, ()


def fuse(
    name: str,
    function: Epilogue,
    spec: Spec,
    static: arguments.StaticOptions,
    avals: Arrays,
    labelled: Sequence[tuple[jax.Array, Labels]] = (),
    in_place: bool = False,
    residual_name: str = RESIDUAL_NAME,
    *,
    rounds: bool = True,
) -> Fusion:
    """Makes a stage of `function(*products, *labelled)`, which may capture other operands.

    `labelled` is for operands that do not broadcast as they are: per-group and packed ones. Unless
    it `rounds`, the function's results keep their dtypes.
    """
    lhs, rhs = avals.factors[:2]
    sums = sum_dtype(lhs.dtype, rhs.dtype)
    if static.out_dtype is not None and static.out_dtype.kind == sums.kind:
        sums = max(sums, static.out_dtype, key=lambda dtype: dtype.itemsize)
    options = arguments.resolve_options(static._replace(out_dtype=sums), lhs, rhs)
    bare = Stage.bare(spec, options, len(avals.factors) - 1, residual_name=residual_name)

    inputs = [_seen_as(bare, avals, spec.out, sums)] * bare.sums
    for x, labels in labelled:
        inputs += [_seen_as(bare, avals, labels, x.dtype)] * width(labels)
    cut = split(name, function, inputs)

    def labels_of(axes: Sequence[int]) -> Labels:
        return tuple(bare.space[axis] for axis in axes)

    results = [Result(labels_of(x.axes), x.dtype, x.reduction) for x in cut.outputs]
    is_only = static.out_dtype is not None and sum(not result.reduction for result in results) == 1
    for i, result in enumerate(results):
        if rounds and not result.reduction and (result.dtype == sums or is_only):
            results[i] = result._replace(dtype=result_dtype(static, lhs, rhs))
    operands = [*labelled, *((x, labels_of(axes)) for x, axes in cut.operands)]
    for i, (x, labels) in enumerate(operands):  # To be like a result, one needs its axes of length 1.
        if in_place and x.size == inputs[0].size and labels == within(bare.space, labels):
            operands[i] = x.reshape(inputs[0].shape), bare.space
    stage = bare.computing(cut.function, [(labels, x.dtype) for x, labels in operands], results)

    is_narrow = [jnp.issubdtype(r.dtype, jnp.floating) and r.dtype.itemsize <= 2 for r in results if not r.reduction]
    approximate = bool(is_narrow) and all(is_narrow) and options.precision != lax.Precision.HIGHEST
    if in_place and all(own is None for own in stage.overwritten(range(len(operands)))):
        raise ValueError("in_place needs an operand with the shape and dtype of a result, for that to overwrite")
    stage = dataclasses.replace(stage, approximate=approximate, in_place="always" if in_place else "donated")
    return Fusion(stage, [x for x, _ in operands], cut.finish)


def _seen_as(stage: Stage, avals: Arrays, labels: Labels, dtype: np.dtype) -> Any:
    """The type that the user's function sees: with every axis of the output, and rows in place of groups."""
    labels = (*labels, ROW) if GROUP in labels else labels
    return stage.aval(avals.flat, [label if label in labels else None for label in stage.space], dtype)


def result_dtype(static: arguments.StaticOptions, *factors: Any) -> np.dtype:
    return jnp.result_type(*factors) if static.out_dtype is None else jax.dtypes.canonicalize_dtype(static.out_dtype)
