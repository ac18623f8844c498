"""How a block learns which tile to take next. Its first tile is always its own number."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgemm._backends.hopper import mosaic, threads
from jaxgemm._backends.hopper.geometry import CONSUMERS
from jaxgemm._backends.hopper.mosaic import Ref, when
from jaxgemm._core.integers import Int, rem

_SLOTS = 4


@dataclasses.dataclass(frozen=True)
class RoundRobin:
    """For tiles that all take the same time, and keep the workers in step."""

    workers: int

    def scratch_types(self) -> list[Any]:
        return []

    def bind(self, counter: Ref, scratch: list[Ref]) -> "RoundRobin":
        return self

    def advance(self, turn: Int, step: Int, steps: Int) -> None:
        """The producer calls this after each of a tile's steps, and once if it has none."""

    def next_for_producer(self, turn: Int) -> Int:
        return (turn + 1) * self.workers + lax.axis_index("worker")

    def next_for_consumer(self, turn: Int) -> Int:
        return self.next_for_producer(turn)

    def close(self, turns: Int) -> None:
        """The producer calls this after its last tile."""


@dataclasses.dataclass(frozen=True)
class BackAndForth(RoundRobin):
    """For tiles that come longest first: who had the shortest of one round takes the longest of the next."""

    def next_for_producer(self, turn: Int) -> Int:
        worker = lax.axis_index("worker")
        return (turn + 2) * self.workers - 1 - worker - (turn & 1) * (self.workers - 1 - 2 * worker)


@dataclasses.dataclass(frozen=True)
class FirstCome(RoundRobin):
    """For uneven tiles: a worker that is about to be free draws a ticket from a global counter.

    Tiles then start in their order, so those that share an operand read it at about the same
    time. Dealt in a fixed order, workers drift apart and fetch operands up to three times over.
    Which worker computes a tile has no effect on its bits.
    """

    clustered: bool
    interpreted: bool
    counter: Ref = None
    tickets: Ref = None  # Written by the first block of the cluster, and read by all its producers.
    mail: Ref = None  # Written by a producer, and read by its consumers.
    drawn: Ref = None  # Only in a cluster.
    posted: Ref = None
    taken: Ref = None

    def scratch_types(self) -> list[Any]:
        return [
            plgpu.SMEM((2, _SLOTS), jnp.int32),
            plgpu.ClusterBarrier(collective_axes=("cluster",)) if self.clustered else None,
            plgpu.Barrier(num_barriers=_SLOTS),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=_SLOTS),
        ]

    def bind(self, counter: Ref, scratch: list[Ref]) -> "FirstCome":
        numbers, drawn, posted, taken = scratch
        return dataclasses.replace(
            self, counter=counter, tickets=numbers.at[0], mail=numbers.at[1], drawn=drawn, posted=posted, taken=taken
        )

    def advance(self, turn: Int, step: Int, steps: Int) -> None:
        # Each half takes about as long as the producer waits between steps. Together they would
        # hold up the loads.
        when(step == jnp.maximum(steps - 3, 0))(lambda: self._draw(turn))
        when(step == jnp.maximum(steps - 2, 0))(lambda: self._post(turn))

    def next_for_producer(self, turn: Int) -> Int:
        return self.mail[rem(turn, _SLOTS)]

    def next_for_consumer(self, turn: Int) -> Int:
        slot = rem(turn, _SLOTS)
        plgpu.barrier_wait(self.posted.at[slot])
        index = self.mail[slot]
        plgpu.barrier_arrive(self.taken.at[slot])
        return index

    def close(self, turns: Int) -> None:
        pl.loop(0, jnp.minimum(turns, _SLOTS))(lambda slot: plgpu.barrier_wait(self.taken.at[slot]))
        self._meet()  # The first block must not exit while its last ticket is being read.

    def _draw(self, turn: Int) -> None:
        if not self.interpreted:
            is_first = lax.axis_index("cluster") == 0 if self.clustered else True
            when(is_first)(lambda: mosaic.draw_ticket(self.counter, self.tickets.at[rem(turn, _SLOTS)]))

    def _post(self, turn: Int) -> None:
        slot = rem(turn, _SLOTS)
        self._meet()
        if self.interpreted:  # The interpreter has no atomics.
            index = super().next_for_producer(turn)
        else:
            ticket = self.tickets.at[slot]
            index = self.workers + (mosaic.in_first_block(ticket) if self.clustered else ticket)[...]
        when(turn >= _SLOTS)(lambda: plgpu.barrier_wait(self.taken.at[slot]))
        self.mail[slot] = index
        plgpu.barrier_arrive(self.posted.at[slot])

    def _meet(self) -> None:
        """Waits for every thread of the cluster's producers."""
        # A cluster barrier hears only one thread of the warpgroup.
        (plgpu.commit_smem if self.interpreted else threads.meet)()
        if self.clustered:
            plgpu.barrier_arrive(self.drawn)
            plgpu.barrier_wait(self.drawn)
