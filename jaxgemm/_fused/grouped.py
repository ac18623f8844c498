"""The primitive of independent stages, which may share kernels.

To transform it, each stage is transformed on its own, and the stages that come of that are merged again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.interpreters import ad, batching, partial_eval
from jax.tree_util import Partial

from jaxgemm._core.sequences import grouped
from jaxgemm._fused import linear, lowering, planning
from jaxgemm._fused.merging import merged
from jaxgemm._fused.primitive import fused
from jaxgemm._fused.stage import Stage
from jaxgemm._product import composite
from jaxgemm._product import lowering as product_lowering
from jaxgemm._product.lowering import Target
from jaxgemm._product.primitive import gradients

T = TypeVar("T")


def together(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, whose independent dense products may then run in one launch."""
    return merged(grouped_p, function, *args)


def _by_stage(stages: Sequence[Stage], flat: Sequence[T]) -> list[list[T]]:
    return grouped(flat, [len(stage.labels.flat) for stage in stages])


def members_of(stages: Sequence[Stage], flat: Sequence[Any]) -> list[planning.Member]:
    return list(map(planning.Member, stages, _by_stage(stages, flat)))


def _each(stages: Sequence[Stage], arrays: Sequence[T], results: Sequence[Any]) -> Iterator[Any]:
    """Each stage, with something about its arrays and something about its results."""
    return zip(stages, _by_stage(stages, arrays), grouped(results, [len(own.results) for own in stages]), strict=True)


def _apart(*arrays: jax.Array, stages: Sequence[Stage]) -> list[jax.Array]:
    return [x for stage, own in members_of(stages, arrays) for x in fused([stage], *own)]


def _abstract_eval(*avals: Any, stages: Sequence[Stage]) -> list[Any]:
    return [x for stage, own in members_of(stages, avals) for x in stage.result_avals(own)]


def _linearize(stages: Sequence[Stage], arrays: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, Partial]:
    def forward(members: Sequence[Any]) -> list[Any]:
        each = zip(stages, members, _by_stage(stages, wanted), strict=True)
        return [linear.linearize([stage], own, flags) for stage, own, flags in each]

    def backward(pulls: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return [
            x
            for pull, (_, flags, own) in zip(pulls, _each(stages, wanted, cotangents), strict=True)
            for x in (pull(own) if any(flags) and any(ct is not None for ct in own) else [None] * len(flags))
        ]

    results, pulls = zip(*together(forward, _by_stage(stages, arrays)), strict=True)
    return [x for own in results for x in own], Partial(functools.partial(together, backward), pulls)


def _transpose(cotangents: Sequence[Any], *arrays: Any, stages: Sequence[Stage]) -> list[Any]:
    """Only `jax.linear_transpose` comes here."""

    def of_stage(stage: Stage, own: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        if not any(map(ad.is_undefined_primal, own)):
            return [None] * len(own)
        if stage.operands or not planning.is_bare(stage):
            raise NotImplementedError("only products with no epilogue can be transposed")
        return gradients(cotangents[0], *own, spec=stage.spec, options=planning.bare_options(stage))

    return together(lambda: [x for own in _each(stages, arrays, cotangents) for x in of_stage(*own)])


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[int | None], *, stages: Sequence[Stage]) -> Any:
    own_dims = _by_stage(stages, dims)
    places = [0 if any(dim is not None for dim in own) else None for own in own_dims]
    out_dims = [place for stage, place in zip(stages, places, strict=True) for _ in stage.results]
    mapped = jax.vmap(lambda *xs: tuple(_apart(*xs, stages=stages)), tuple(dims), tuple(out_dims), axis_size=axis.size)
    return together(mapped, *arrays), out_dims


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation, stages, read = rest[-1], [], list[bool]()
    for stage, arrays, flags in _each(equation.params["stages"], equation.invars, used):
        read += [any(flags)] * len(arrays)
        if any(flags):
            stages.append(stage if all(flags) else stage.keeping([i for i, flag in enumerate(flags) if flag]))
    invars = [var for var, flag in zip(equation.invars, read, strict=True) if flag]
    outvars = [var for var, flag in zip(equation.outvars, used, strict=True) if flag]
    return read, equation.replace(invars=invars, outvars=outvars, params={"stages": tuple(stages)}) if stages else None


def _lower(platform: str, ctx: Any, *operands: Any, stages: Sequence[Stage]) -> Any:
    def compute(target: Target, *flat: jax.Array) -> list[Any]:
        members = members_of(stages, flat)
        results: dict[int, Any] = {}
        for indices, plan in planning.launches(members, target):
            results |= dict(
                zip(indices, lowering.run_together([members[i] for i in indices], plan, target), strict=True)
            )
        return [
            results[i] if i in results else lowering.run(stage, frozenset(), target, *arrays)
            for i, (stage, arrays) in enumerate(members)
        ]

    return product_lowering.lower(platform, ctx, operands, stages[0].options.backend, compute)


grouped_p = composite.composite("jaxgemm_grouped", _apart)
grouped_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[grouped_p] = functools.partial(linear.jvp, _linearize)
ad.primitive_transposes[grouped_p] = _transpose
batching.fancy_primitive_batchers[grouped_p] = _batch
partial_eval.dce_rules[grouped_p] = _drop_unused
product_lowering.register(grouped_p, _lower, params=("stages",))
