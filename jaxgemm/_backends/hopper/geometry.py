"""How a problem and a config map onto the hardware: registers and shared memory."""

import dataclasses
import functools
import math

import numpy as np

from jaxgemm._backends.hopper import instructions
from jaxgemm._backends.hopper.instructions import wide_dtype
from jaxgemm._backends.hopper.traits import (
    F32,
    PANEL_BYTES,
    SLAB,
    has_groups_inside,
    is_addressable,
)
from jaxgemm._core.config import Config
from jaxgemm._core.epilogue import Epilogue, Port, Program
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem

GATHERED_ROWS = 16  # Of a panel, which a warpgroup copies with one instruction.
CONSUMERS = 2
MAX_CLUSTER = 2
MAX_STAGES = 16  # An array of barriers holds 32, and ping-pong takes two per stage.
EXCHANGE_LENGTH = 512  # Values that a consumer's warps can hand each other at once.

_SHARED_BYTES = 226 * 1024  # Of 227 KiB. The rest holds the barriers of the stages, and of two operands' slots.
_MAX_LOAD_SLOTS = 4
_UNROLLED_INSTRUCTIONS = 2800


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A tile in wgmma's terms: `a` is the operand taken in slabs, and `b` the other."""

    problem: Problem
    config: Config

    @property
    def a_extent(self) -> int:
        return self.config.block_n if self.config.swap else self.config.block_m

    @property
    def b_extent(self) -> int:
        return self.config.block_m if self.config.swap else self.config.block_n

    @property
    def sharers(self) -> int:
        """Consumer warpgroups that work on one tile."""
        return 1 if self.config.pingpong else CONSUMERS

    @property
    def acc_shape(self) -> tuple[int, int]:
        return self.a_extent // self.sharers, self.b_extent

    @property
    def load_heights(self) -> list[int]:
        """The row counts that lhs is loaded in. Each needs a TMA descriptor, which is slow to compile."""
        block_m, step = self.config.block_m, max(self.config.heights[0], 64)
        return [min(height, block_m) for height in range(step, block_m + step, step)]

    @property
    def consumer_registers(self) -> int:
        """Per thread, of 504 for the three warpgroups. The more a producer must work out, the more it needs."""
        if not self.problem.is_ragged and self.problem.epilogue:
            return 240
        return 224 if self.problem.structure == "ragged_k" or self.problem.gathered else 232

    @property
    def producer_registers(self) -> int:
        return 504 - CONSUMERS * self.consumer_registers

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        """The problem's, with the ports that the kernel has. For a bare product it only stores."""
        p, e = self.problem, self.problem.epilogue
        if e is None:
            return Epilogue(Program.identity(F32), (), (Port(F32 if self.config.split_k > 1 else p.out_dtype),))
        operands = [kernel_ports(p, port) for port in e.operands]
        results = [
            dataclasses.replace(own, overwrites=sum(map(len, operands[: port.overwrites])) + i)
            if port.overwrites is not None
            else own
            for port in e.results
            for i, own in enumerate(kernel_ports(p, port))
        ]
        return dataclasses.replace(e, operands=sum(operands, ()), results=tuple(results))

    @property
    def part_shape(self) -> tuple[int, int]:
        """A consumer's part of the output, along the accumulator's axes."""
        (a, b), sums = self.acc_shape, 1 + self.epilogue.gated
        return (a // sums, b) if self.config.swap else (a, b // sums)

    @functools.cached_property
    def stream_dtypes(self) -> list[np.dtype]:
        """One for each set of slots that chunks pass through."""
        ports = (*self.epilogue.operands, *self.epilogue.results)
        return [dtype for port in ports if port.is_matrix for dtype in self.streams(port)]

    def streams(self, port: Port) -> list[np.dtype]:
        return [np.dtype(np.uint32)] if self.is_in_words(port) else [port.dtype] * (1 + port.packed)

    def is_in_words(self, port: Port) -> bool:
        """Whether interleaved pairs of 16-bit values travel as one."""
        return port.packed and self.epilogue.packing == "interleaved"

    def is_staged(self, port: Port) -> bool:
        """Whether it is a vector along the accumulator's columns, which passes through shared memory."""
        return port.has_m != port.has_n and port.has_m == self.config.swap

    @property
    def staged_length(self) -> int:
        return cdiv(self.part_shape[1], 128) * 128

    def reduced_axis(self, port: Port) -> int:
        """The accumulator's axis that a result is reduced over. Axis 0 crosses warps, so is the dearer one."""
        return 0 if self.is_staged(port) else 1

    @property
    def crossings(self) -> int:
        return sum(self.reduced_axis(port) == 0 for port in self.epilogue.results)

    @property
    def summing_order(self) -> tuple[object, ...]:
        """What decides which terms of a reduction share a chunk."""
        return self.config.swap, self.chunk_width, self.problem.structure == "ragged_m" and self.config.heights

    @property
    def chunk_width(self) -> int:
        """A slab of the output is stored this many of its columns at a time."""
        return math.gcd(self.part_shape[1], self._nominal_width)

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return SLAB, self.chunk_width

    @property
    def turns_output(self) -> bool:
        """Whether the output, and each operand like it, is laid out [n, stack, m]."""
        return has_groups_inside(self.problem, "ragged_k")

    @property
    def transposes_chunks(self) -> bool:
        """Whether the accumulator's rows run along the output's minor axis."""
        return self.config.swap != self.turns_output

    @property
    def chunks(self) -> int:
        return math.prod(self.part_shape) // (SLAB * self.chunk_width)

    @property
    def unrolled_chunks(self) -> int:
        """Chunks per turn of the epilogue's loop. Long code misses the instruction cache, and compiles slowly."""
        if self.problem.members:  # Each chunk has code for every member.
            return 1
        each = (instructions.count(self.epilogue) + len(self.stream_dtypes)) * self.chunk_width / 2
        # Looping takes moves between registers, which show after a short K, or with no partner to hide them.
        is_exposed = self.problem.k <= 1024 or (self.problem.structure == "ragged_m" and not self.config.pingpong)
        if self.chunks * each <= _UNROLLED_INSTRUCTIONS * (1.4 if is_exposed else 1):
            return self.chunks
        divisors = (n for n in range(2, self.chunks) if self.chunks % n == 0)
        return max((n for n in divisors if 2 * n * each <= _UNROLLED_INSTRUCTIONS), default=1)

    @property
    def stage_bytes(self) -> int:
        return (self.a_extent + self.b_extent) * PANEL_BYTES

    @property
    def store_slots(self) -> int:
        """Chunks of each stream and consumer that fit in the shared memory left by the stages."""
        spare = self._shared_bytes - self.config.stages * self.stage_bytes
        fitting = spare // self._slot_bytes if self._slot_bytes else 1
        return min(self.chunks, fitting, _MAX_LOAD_SLOTS if self._loads else self.chunks)

    @property
    def max_stages(self) -> int:
        """The most stages that leave each a slot."""
        return min(MAX_STAGES, (self._shared_bytes - self._slot_bytes) // self.stage_bytes)

    @property
    def _loads(self) -> int:
        return sum(port.is_matrix for port in self.epilogue.operands)

    @property
    def _nominal_width(self) -> int:
        """A panel of 32-bit values if all are such. A sum's order, though, must not depend on the other results.

        Only an expert layer gathers, and its forward pass has no sums. Narrow chunks buy it another stage.
        """
        if self.problem.gathered and len(self.stream_dtypes) > 2 and self.config.swap:
            return 32
        sums = any(port.reduction == "sum" for port in self.epilogue.results)
        return 32 if {dtype.itemsize for dtype in self.stream_dtypes} == {4} and not sums else 64

    @property
    def _slot_bytes(self) -> int:
        return CONSUMERS * SLAB * self.chunk_width * sum(dtype.itemsize for dtype in self.stream_dtypes)

    @property
    def _shared_bytes(self) -> int:
        """What is left by the epilogue's vectors, its further barriers, and a ragged schedule's tile numbers."""
        staged = sum(map(self.is_staged, self.epilogue.operands)) * self.staged_length
        vectors = 4 * (staged + self.crossings * EXCHANGE_LENGTH)
        barriers = 8 * max(self._loads - 2, 0) * _MAX_LOAD_SLOTS
        queue = 1024 * self.problem.is_ragged
        return _SHARED_BYTES - CONSUMERS * (vectors + barriers) - queue


def kernel_ports(problem: Problem, port: Port) -> tuple[Port, ...]:
    """The arrays that the kernel has in place of `port`. XLA converts and unpacks what it cannot."""
    assert problem.epilogue
    dtype = np.dtype(np.int8) if port.dtype.kind == "b" else port.dtype
    if dtype.itemsize == 1 and not port.is_matrix:
        dtype = wide_dtype(dtype)
    if problem.epilogue.packing == "halves":
        can_stay_packed = dtype.itemsize > 1 and is_addressable(problem.out_n, dtype)
    else:
        can_stay_packed = dtype.itemsize == 2
    if port.packed and not (port.is_matrix and can_stay_packed):
        return (dataclasses.replace(port, dtype=dtype, packed=False),) * 2
    return (dataclasses.replace(port, dtype=dtype),)
