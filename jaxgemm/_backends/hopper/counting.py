"""A stable counting sort by expert, in one kernel if the choices fit one block, and otherwise in two.

Each warp takes a run of choices, 32 at a time, and numbers those of each expert. A choice's row is
then its number, plus the counts of lower experts, of earlier blocks and of earlier warps.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxgemm._backends.hopper import threads, warps
from jaxgemm._backends.hopper.mosaic import Ref
from jaxgemm._backends.hopper.warps import LANES, THREADS, WARPS, gather, scatter
from jaxgemm._core.integers import Int, cdiv, div

_LONE_ROUNDS = 8  # Past these, one block is slower than two kernels.
_MAX_ROUNDS = 16
_BLOCKS = 64  # Each reads the counts of all, so more are used only when their rounds are full.
_LOADS = 32  # Of those counts, in flight for each thread.

_VOTE = "{.reg .pred set; setp.ne.u32 set, $1, 0; vote.sync.ballot.b32 $0, set, -1;}"


def sort(experts: int, ids: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    """Returns the bounds, each row's token, each choice's row, and any weights by row in float32."""
    (count, top_k), size = ids.shape, ids.size
    rounds = cdiv(size, THREADS)
    plan = _Plan(count, top_k, experts, rounds if rounds <= _LONE_ROUNDS else min(cdiv(rounds, _BLOCKS), _MAX_ROUNDS))
    results = [(experts + 1, jnp.int32), *[(size, jnp.int32)] * 2, *[(size, jnp.float32)] * len(weights)]
    counts = plan.call(plan.count, [(plan.blocks * plan.width, jnp.int32)], ids) if plan.blocks > 1 else [None]
    bounds, tokens, positions, *moved = plan.call(plan.place, results, ids, *counts, *weights)
    return [bounds, tokens, positions.reshape(ids.shape), *moved]


@dataclasses.dataclass(frozen=True)
class _Plan:
    tokens: int
    top_k: int
    experts: int
    rounds: int

    @property
    def size(self) -> int:
        return self.tokens * self.top_k

    @property
    def blocks(self) -> int:
        return cdiv(self.size, self.rounds * THREADS)

    @property
    def width(self) -> int:
        """The experts, rounded up to one for each thread."""
        return cdiv(self.experts, THREADS) * THREADS

    def call(self, body: Callable[..., None], results: Sequence[Any], *arrays: Any) -> list[jax.Array]:
        return warps.call(f"sort_{body.__name__}", body, self.blocks, WARPS * self.width, arrays, results)

    def count(self, arrays: Sequence[Ref], results: Sequence[Ref], counters: Ref, _: Ref) -> None:
        self._number(self._keys(arrays[0]), counters)

        @pl.loop(0, self.width, step=THREADS)
        def store(first: Int) -> None:
            expert = first + warps.thread()
            total = sum(self._by_warp(counters, expert), warps.zeros())
            scatter(results[0], lax.axis_index("block") * self.width + expert, total)

    def place(self, arrays: Sequence[Ref], results: Sequence[Ref], counters: Ref, exchange: Ref) -> None:
        (ids, counts, *weights), (bounds, tokens, positions, *moved) = arrays, results
        slots, keys = warps.numbered(self.rounds), self._keys(ids)
        values = [div(slots, self.top_k), *(gather(x, slots).astype(jnp.float32) for x in weights)]
        numbers = self._number(keys, counters)

        def start_experts(i: Int, lower: jax.Array) -> jax.Array:
            expert = i * THREADS + warps.thread()
            by_warp = self._by_warp(counters, expert)
            earlier, total = (
                (warps.zeros(), sum(by_warp, warps.zeros())) if counts is None else self._sum_blocks(counts, expert)
            )
            start, all_of_them = warps.scan(total, exchange)
            scatter(bounds, jnp.where(lax.axis_index("block") == 0, expert + 1, -1), lower + start + total)
            for warp in range(WARPS):
                scatter(counters, warp * self.width + expert, lower + start + earlier + sum(by_warp[:warp]))
            return lower + all_of_them

        live = lax.fori_loop(0, self.width // THREADS, start_experts, warps.zeros())
        scatter(bounds, jnp.where(lax.axis_index("block") + warps.thread() == 0, 0, -1), warps.zeros())
        threads.meet()

        @_each_round
        def store(slot: jax.Array, key: jax.Array, number: jax.Array, *own: jax.Array) -> None:
            row = jnp.where(key < self.experts, gather(counters, self._counter(key)) + number, self.size)
            scatter(positions, slot, row)
            for array, value, filling in zip((tokens, *moved), own, (self.tokens, 0), strict=False):
                scatter(array, row, value)
                scatter(array, jnp.where(slot >= live, slot, -1), (warps.zeros() + filling).astype(value.dtype))

        store(slots, keys, numbers, *values)

    def _keys(self, ids: Ref) -> jax.Array:
        slots = warps.numbered(self.rounds)
        found = gather(ids, slots)
        return jnp.where((slots < self.size) & (found >= 0) & (found < self.experts), found, self.experts)

    def _counter(self, key: jax.Array) -> jax.Array:
        return jnp.where(key < self.experts, warps.warp() * self.width + key, -1)

    def _by_warp(self, counters: Ref, expert: jax.Array) -> list[jax.Array]:
        return [gather(counters, warp * self.width + expert) for warp in range(WARPS)]

    def _number(self, keys: jax.Array, counters: Ref) -> list[jax.Array]:
        """For each round, how many equal keys came earlier in the warp's run. Leaves the totals in `counters`."""
        pl.loop(0, WARPS * self.width, step=THREADS)(
            lambda first: scatter(counters, first + warps.thread(), warps.zeros())
        )
        threads.meet()
        differing = keys & 0
        for shift in range(self.experts.bit_length()):
            bit = keys >> shift & 1
            differing |= warps.compute(_VOTE, bit) ^ -bit

        @_each_round
        def number(key: jax.Array, peers: jax.Array) -> jax.Array:
            before = gather(counters, self._counter(key))
            threads.run("bar.warp.sync -1;")
            scatter(counters, self._counter(key), before + _count_bits(peers))
            threads.run("bar.warp.sync -1;")
            return before + _count_bits(peers & ((1 << warps.lane()) - 1))

        numbers = number(keys, differing ^ -1)
        threads.meet()
        return numbers

    def _sum_blocks(self, counts: Ref, expert: jax.Array) -> Sequence[jax.Array]:
        """An expert's count in the blocks before this one, and in all."""
        loads = cdiv(self.blocks, cdiv(self.blocks, _LOADS))

        def add(i: Int, sums: Sequence[jax.Array]) -> Sequence[jax.Array]:
            limits = lax.axis_index("block"), self.blocks
            for block in (i * loads + j for j in range(loads)):
                found = gather(counts, block * self.width + expert)
                sums = [x + jnp.where(block < limit, found, 0) for x, limit in zip(sums, limits, strict=True)]
            return sums

        return lax.fori_loop(0, cdiv(self.blocks, loads), add, [warps.zeros()] * 2)


def _each_round(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Maps a function of one value per thread over arrays, or lists, with one per round."""

    def rounds(x: Any) -> list[jax.Array]:
        return x if isinstance(x, list) else [x[:, i : i + LANES] for i in range(0, x.shape[1], LANES)]

    return lambda *arrays: list(map(function, *map(rounds, arrays)))


def _count_bits(x: jax.Array) -> jax.Array:
    return warps.compute("popc.b32 $0, $1;", x)
