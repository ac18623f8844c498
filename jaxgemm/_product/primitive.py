"""The bilinear primitive, and its rules for differentiation and batching."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxgemm._product import lowering, sharding
from jaxgemm._product.options import Options
from jaxgemm._product.spec import ROW, Spec

# Its operands are lhs, rhs and, if ragged, the group bounds.
product_p = Primitive("jaxgemm_product")


def product(spec: Spec, options: Options, *operands: jax.Array, out_sharding: Any = None) -> jax.Array:
    """Binds the primitive, on each device's own shards if the operands' types are sharded."""

    def bind(*local: jax.Array) -> jax.Array:
        return product_p.bind(*sharding.vary_together(local), spec=spec, options=options)

    return sharding.on_shards(bind, spec, operands, out_sharding)


def _abstract_eval(*avals: Any, spec: Spec, options: Options) -> Any:
    lowering.check_request(spec, options, avals)
    sizes = spec.sizes([aval.shape for aval in avals])
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    return like.update(
        shape=tuple(sizes[label] for label in spec.out),
        dtype=options.out_dtype,
        weak_type=False,
        sharding=like.sharding.update(spec=PartitionSpec(*[None] * len(spec.out))),
    )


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
    if ad.is_undefined_primal(lhs):
        index, aval, operands = 0, lhs.aval, (cotangent, rhs)
        spec = dataclasses.replace(spec, lhs=spec.out, out=spec.lhs)
    else:
        index, aval, operands = 1, rhs.aval, (lhs, cotangent)
        spec = dataclasses.replace(spec, rhs=spec.out, out=spec.rhs)
    cotangents[index] = product(
        spec, dataclasses.replace(options, out_dtype=aval.dtype, config=None), *operands, *bounds
    )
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


product_p.def_abstract_eval(_abstract_eval)
product_p.def_impl(_impl)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
mlir.register_lowering(product_p, functools.partial(lowering.lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(product_p, functools.partial(lowering.lower, _platform), platform=_platform)
