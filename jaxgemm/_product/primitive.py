"""The bilinear primitive, and its rules for differentiation and batching."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxgemm._product import lowering
from jaxgemm._product.options import Options
from jaxgemm._product.sharding import Split, vary_together
from jaxgemm._product.spec import BLOCK, ROW, Spec, within

# Its operands are lhs, rhs and any group bounds or block-sparse pattern.
product_p = Primitive("jaxgemm_product")


def product(spec: Spec, options: Options, *operands: jax.Array, out_sharding: Any = None) -> jax.Array:
    """Binds the primitive, on operands whose shardings have been made to agree."""
    placed = Split.of(spec.operands, [jax.typeof(x) for x in operands], spec.out).place(operands, spec.operands)
    out = product_p.bind(*vary_together(placed), spec=spec, options=options)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def _abstract_eval(*avals: Any, spec: Spec, options: Options) -> Any:
    lowering.check_request(spec, options, avals)
    sharding = Split.of(spec.operands, avals, spec.out).sharding(spec.out)
    sizes = spec.sizes([aval.shape for aval in avals])
    shape = tuple(sizes[label] for label in spec.out)
    return avals[0].update(shape=shape, dtype=options.out_dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
    out = product_p.bind(*primals, **params)
    terms = [
        product_p.bind(*primals[:i], tangent, *primals[i + 1 :], **params)
        for i, tangent in enumerate(tangents[:2])
        if type(tangent) is not ad.Zero
    ]
    return out, functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())


def transposed(
    spec: Spec, options: Options, index: int, dtypes: Sequence[np.dtype], cotangent: np.dtype
) -> tuple[Spec, Options]:
    """The product that gives operand `index` its gradient, with the cotangent in that operand's place."""
    lhs, rhs = (spec.out, spec.rhs) if index == 0 else (spec.lhs, spec.out)
    may_round = options.may_round or (cotangent != dtypes[0] == dtypes[1] and dtypes[0].itemsize == 2)
    options = dataclasses.replace(options, out_dtype=dtypes[index], config=None, may_round=may_round)
    return dataclasses.replace(spec, lhs=lhs, rhs=rhs, out=spec.operands[index]), options


def gradients(cotangent: Any, *operands: Any, spec: Spec, options: Options) -> list[Any]:
    cotangents: list[Any] = [None] * len(operands)
    if type(cotangent) is not ad.Zero:
        dtypes = [(x.aval if ad.is_undefined_primal(x) else jax.typeof(x)).dtype for x in operands]
        index = 0 if ad.is_undefined_primal(operands[0]) else 1
        backward = transposed(spec, options, index, dtypes, jax.typeof(cotangent).dtype)
        cotangents[index] = product(*backward, *operands[:index], cotangent, *operands[index + 1 :])
    return cotangents


def batched(
    spec: Spec, operands: Sequence[Any], dims: Sequence[int | None], size: int, new: int
) -> tuple[Spec, list[Any]]:
    """Gives the mapped axis the label `new`, first in the output. An operand that is not mapped stays shared."""
    operands, labels = list(operands), [spec.lhs, spec.rhs, spec.bounds]
    for i, dim in enumerate(dims):
        if dim is None and within(labels[i], (ROW, BLOCK)) and dims[2] is not None:  # They go with their indices.
            operands[i], dim = jnp.broadcast_to(operands[i], (size, *operands[i].shape)), 0
        if dim is not None:
            if i == 2:
                operands[i], dim = jnp.moveaxis(operands[i], dim, 0), 0
            labels[i] = (*labels[i][:dim], new, *labels[i][dim:])
    return Spec(labels[0], labels[1], (new, *spec.out), labels[2], spec.sparse), operands


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, spec: Spec, options: Options) -> Any:
    if all(dim is None for dim in dims):
        return product_p.bind(*operands, spec=spec, options=options), None
    spec, operands = batched(spec, operands, dims, axis.size, spec.unused_label)
    return product(spec, options, *operands), 0


def _lower(platform: str, ctx: Any, *operands: Any, spec: Spec, options: Options) -> Any:
    split = Split.of(spec.operands, ctx.avals_in, spec.out)
    if not split.mesh.explicit_axes:
        return lowering.lower(platform, ctx, operands, options.backend, functools.partial(lowering.run, spec, options))

    def local(*shards: jax.Array) -> list[jax.Array]:
        return [lax.psum(product_p.bind(*shards, spec=spec, options=options), split.summed)]

    return lowering.lower_whole(ctx, operands, split.on_shards(local, spec.operands, [spec.out]))


product_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = gradients
batching.fancy_primitive_batchers[product_p] = _batch
lowering.register(product_p, _lower, params=("spec", "options"))
