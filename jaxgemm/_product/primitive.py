"""The bilinear primitive, and its rules for differentiation and batching."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgemm._product import lowering
from jaxgemm._product.options import Options
from jaxgemm._product.sharding import Split, vary_together
from jaxgemm._product.spec import ROW, Spec

# Its operands are lhs, rhs and, if ragged, the group bounds.
product_p = Primitive("jaxgemm_product")


def product(spec: Spec, options: Options, *operands: jax.Array, out_sharding: Any = None) -> jax.Array:
    """Binds the primitive, on operands whose shardings have been made to agree."""
    placed = Split.of(spec, [jax.typeof(x) for x in operands]).place(operands)
    out = product_p.bind(*vary_together(placed), spec=spec, options=options)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def _abstract_eval(*avals: Any, spec: Spec, options: Options) -> Any:
    lowering.check_request(spec, options, avals)
    sizes = spec.sizes([aval.shape for aval in avals])
    shape = tuple(sizes[label] for label in spec.out)
    return avals[0].update(shape=shape, dtype=options.out_dtype, weak_type=False, sharding=Split.of(spec, avals).out)


@functools.partial(jax.jit, static_argnames=("spec", "options"))
def _compiled(*operands: jax.Array, spec: Spec, options: Options) -> jax.Array:
    return product_p.bind(*operands, spec=spec, options=options)


def _impl(*operands: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
    out = product_p.bind(*primals, **params)
    terms = [
        product_p.bind(*primals[:i], tangent, *primals[i + 1 :], **params)
        for i, tangent in enumerate(tangents[:2])
        if type(tangent) is not ad.Zero
    ]
    return out, functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *bounds: Any, spec: Spec, options: Options) -> list[Any]:
    """The cotangent takes the unknown operand's place. The new product is planned for itself."""
    cotangents: list[Any] = [None] * (2 + len(bounds))
    if type(cotangent) is ad.Zero:
        return cotangents
    dtypes = [(x.aval if ad.is_undefined_primal(x) else jax.typeof(x)).dtype for x in (lhs, rhs)]
    if ad.is_undefined_primal(lhs):
        index, operands = 0, (cotangent, rhs)
        spec = dataclasses.replace(spec, lhs=spec.out, out=spec.lhs)
    else:
        index, operands = 1, (lhs, cotangent)
        spec = dataclasses.replace(spec, rhs=spec.out, out=spec.rhs)
    may_round = options.may_round or jax.typeof(cotangent).dtype != dtypes[0] == dtypes[1]
    options = dataclasses.replace(options, out_dtype=dtypes[index], config=None, may_round=may_round)
    cotangents[index] = product(spec, options, *operands, *bounds)
    return cotangents


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, spec: Spec, options: Options) -> Any:
    """Gives the mapped axis a label. An operand that is not mapped stays shared."""
    if all(dim is None for dim in dims):
        return product_p.bind(*operands, spec=spec, options=options), None
    operands, new = list(operands), spec.unused_label
    labels = [spec.lhs, spec.rhs, spec.bounds]
    for i, dim in enumerate(dims):
        if dim is None and ROW in labels[i] and dims[2] is not None:  # Rows go with their bounds.
            operands[i], dim = jnp.broadcast_to(operands[i], (axis.size, *operands[i].shape)), 0
        if dim is not None:
            if i == 2:
                operands[i], dim = jnp.moveaxis(operands[i], dim, 0), 0
            labels[i] = (*labels[i][:dim], new, *labels[i][dim:])
    return product(Spec(labels[0], labels[1], (new, *spec.out), labels[2]), options, *operands), 0


def _lower(platform: str, ctx: Any, *operands: Any, spec: Spec, options: Options) -> Any:
    split = Split.of(spec, ctx.avals_in)
    if not split.mesh.explicit_axes:
        return lowering.lower(platform, ctx, *operands, spec=spec, options=options)
    with jax.sharding.use_abstract_mesh(split.mesh):
        on_shards = split.on_shards(functools.partial(product_p.bind, spec=spec, options=options))
        return mlir.lower_fun(on_shards, multiple_results=False)(ctx, *operands)


product_p.def_abstract_eval(_abstract_eval)
product_p.def_impl(_impl)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
mlir.register_lowering(product_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(product_p, functools.partial(_lower, _platform), platform=_platform)
