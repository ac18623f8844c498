"""Primitives that stand for a JAX function, and transform as that does unless given a rule of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxgemm._core.sequences import replaced

Meaning = Callable[..., Sequence[jax.Array]]

MEANINGS: dict[Primitive, Meaning] = {}


def composite(name: str, meaning: Meaning) -> Primitive:
    """`meaning` takes the primitive's operands and parameters. The caller says how it runs."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    MEANINGS[primitive] = meaning

    @primitive.def_abstract_eval
    def _(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(functools.partial(meaning, **params))(*avals).out_avals

    ad.primitive_jvps[primitive] = functools.partial(_jvp, meaning)
    batching.fancy_primitive_batchers[primitive] = functools.partial(batch, primitive)
    return primitive


def varied(tangents: Sequence[Any]) -> list[bool]:
    return [type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0 for t in tangents]


def _jvp(meaning: Meaning, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    indices = [i for i, flag in enumerate(varied(tangents)) if flag]

    def of_varied(*some: Any) -> Sequence[jax.Array]:
        return meaning(*replaced(operands, indices, some), **params)

    results, changes = jax.jvp(of_varied, [operands[i] for i in indices], [tangents[i] for i in indices])
    pairs = zip(results, changes, varied(changes), strict=True)
    return results, [t if flag else ad.Zero(jax.typeof(x).to_tangent_aval()) for x, t, flag in pairs]


def batch(primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)
    results = jax.vmap(functools.partial(MEANINGS[primitive], **params), tuple(dims))(*operands)
    return results, [0] * len(results)
