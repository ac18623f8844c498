"""Sums of picked rows, 16 bytes per thread at a time. XLA copies rows at under half this rate."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._backends.hopper import arithmetic, warps
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.warps import THREADS
from jaxgemm._core.integers import cdiv, div

_PIECE_BYTES = 16
_LOADS = 8  # In flight for each thread, at least.

# $4 or $0 numbers a piece, and is negative for none.
_LOAD = """{
  .reg .pred inside; .reg .u64 address;
  setp.ge.s32 inside, $4, 0;
  mad.wide.u32 address, $4, 16, $5;
  mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
  @inside ld.global.nc.v4.b32 {$0, $1, $2, $3}, [address];
}"""
# Streaming stores leave the cache to rows that are read again.
_STORE = """{
  .reg .pred inside; .reg .u64 address;
  setp.ge.s32 inside, $0, 0;
  mad.wide.u32 address, $0, 16, $5;
  @inside st.global.cs.v4.b32 [address], {$1, $2, $3, $4};
}"""


def sum_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """Like `xla.sum_rows`, for what `limits.can_sum_rows` allows."""
    (count, terms), (height, width), dtype = index.shape, x.shape, x.dtype
    across, rounds = width * dtype.itemsize // _PIECE_BYTES, cdiv(_LOADS, terms)

    def add(*words: jax.Array) -> jax.Array:
        if dtype.itemsize == 4:
            values = (lax.bitcast_convert_type(word, dtype) for word in words)
            return lax.bitcast_convert_type(functools.reduce(operator.add, values), jnp.uint32)
        halves = zip(*(arithmetic.unpack(word, dtype) for word in words), strict=True)
        return arithmetic.pack(
            *(functools.reduce(operator.add, map(arithmetic.widen, x)).astype(dtype) for x in halves)
        )

    def body(arrays: Sequence[Ref], results: Sequence[Ref], *_: Ref) -> None:
        piece = warps.numbered(rounds)
        row = div(piece, across)
        sources = [warps.gather(arrays[1], row * terms + j) for j in range(terms)]
        sources = [jnp.where((own >= 0) & (own < height), (own - row) * across + piece, -1) for own in sources]
        loaded = [warps.each(_LOAD, own, array=arrays[0], results=[jnp.uint32] * 4) for own in sources]
        words = loaded[0] if terms == 1 else list(map(add, *loaded))
        warps.each(_STORE, jnp.where(row < count, piece, -1), *words, array=results[0])

    blocks = cdiv(count * across, rounds * THREADS)
    return warps.call("sum_rows", body, blocks, 1, (x, index), [(count * width, dtype)])[0].reshape(count, width)
