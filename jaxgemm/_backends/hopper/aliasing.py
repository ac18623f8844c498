"""Which of a kernel's results may share memory with its operands.

XLA lets a kernel read and write slices of larger arrays where they are, as of a scan's stacks. In JAX 0.11 it then
loses track of what overlaps, in three ways that are each guarded against here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper.mosaic import Ref

_MAX_RANK = 5  # TMA's.


def call(
    body: Callable[..., None],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    overwrites: Mapping[int, int],
    read: Any = None,
    written: Any = None,
    *,
    overlaps_only_whole: bool = False,
    **options: Any,
) -> tuple[list[jax.Array], Any]:
    """Runs `body(operands, results, read, written, *scratch)` as a kernel. Returns the results, and `written`.

    `overwrites` offers some results an operand's memory each. XLA copies an operand that has other readers. Where
    either is a slice, it leaves the two apart, so each has its own pointer. Arrays in `written` have one pointer, and
    must not be slices before the call or after it.

    With `overlaps_only_whole`, a result can be a slice of the same array as an input only if the two are of one size.
    The others may then go straight into a scan's stack.
    """
    # Beside a slice, XLA would miss that the kernel also reads an overwritten array as another operand.
    # With axes of length 1 that no other has, it is a different one to XLA.
    fitting = [i for i, own in overwrites.items() if operands[own].shape == results[i].shape]
    numbered = enumerate([] if options.get("interpret") else fitting, 1)
    more_out = {i: count for count, i in numbered if results[i].ndim + count <= _MAX_RANK}
    more_in = {overwrites[i]: count for i, count in more_out.items()}

    def plain(refs: Sequence[Ref], more: Mapping[int, int]) -> list[Ref]:
        return [ref.at[(0,) * more[i]] if i in more else ref for i, ref in enumerate(refs)]

    def plain_body(operands: Sequence[Ref], read: Any, written: Any, results: Sequence[Ref], *scratch: Any) -> None:
        body(plain(operands, more_in), plain(results, more_out), read, written, *scratch)

    out_type = [jax.ShapeDtypeStruct((1,) * more_out.get(i, 0) + x.shape, x.dtype) for i, x in enumerate(results)]
    kernel: Any = plgpu.kernel(plain_body, out_type=(out_type,), **options)

    @jax.jit
    def run(operands: Sequence[jax.Array], read: Any, written: Any) -> tuple[list[jax.Array], Any]:
        arguments = operands, read, jax.tree.map(jax.new_ref, written)
        closed = jax.make_jaxpr(kernel.fun)(*arguments)  # Without its vmap wrapper, it is one equation.
        (equation,) = closed.jaxpr.eqns
        aliases = type(equation.params["input_output_aliases"])({overwrites[i]: i for i in more_out})
        jaxpr = closed.jaxpr.replace(
            eqns=[equation.replace(params=equation.params | {"input_output_aliases": aliases})]
        )
        found = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return found, jax.tree.map(jax.ref.freeze, arguments[2])

    found, written = run([x[(None,) * more_in.get(i, 0)] for i, x in enumerate(operands)], read, written)
    inputs = {(x.size, x.dtype) for x in jax.tree.leaves((operands, read))}
    found = [x if overlaps_only_whole and (x.size, x.dtype) not in inputs else kept_apart(x) for x in found]
    return [x.reshape(like.shape) for x, like in zip(found, results, strict=True)], written


def kept_apart(result: jax.Array) -> jax.Array:
    """In `x.at[i].set(kernel(x[i]))`, XLA would let the kernel write the slice that it is still reading."""
    return lax.optimization_barrier(result)
