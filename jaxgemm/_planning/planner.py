"""Chooses a back end and a config, from the problem and the device alone."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Literal

from jaxgemm._backends.hopper import limits
from jaxgemm._backends.hopper.geometry import Geometry
from jaxgemm._backends.hopper.traits import is_tf32, needs_rescaling, operand_dtype
from jaxgemm._core.config import Config
from jaxgemm._core.device import Device
from jaxgemm._core.epilogue import Program
from jaxgemm._core.integers import cdiv
from jaxgemm._core.problem import Problem, Side
from jaxgemm._planning import cost
from jaxgemm._planning.candidates import alone, candidates
from jaxgemm._schedules.tile import BLOCK_K

Backend = Literal["hopper", "xla"]

_IDLE_GROUPS = "the kernel would copy the weights of every group for a few rows"


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one product runs.

    Attributes:
      problem: The product's structure, sizes, layouts and dtypes, and its epilogue if the kernel applies that.
      backend: `"hopper"` or `"xla"`.
      config: The kernel's tiling, or `None` where no kernel runs.
      origin: `"caller"` if the caller's arguments settled everything, `"model"` if the cost
        model chose, and `"rule"` if there was no choice to weigh.
      reason: Why this back end.
    """

    problem: Problem
    backend: Backend
    config: Config | None
    origin: Literal["caller", "model", "rule"]
    reason: str

    @property
    def name(self) -> str:
        return f"{self.backend}_{self.config.name}" if self.config else self.backend

    def __str__(self) -> str:
        return f"{self.problem}: {self.name} ({self.reason})"


def check_hopper(problem: Problem, config: Config | None) -> None:
    """Raises if no Hopper GPU could run `problem` as asked."""
    if why := limits.why_not_problem(problem):
        raise TypeError(f"backend='hopper' cannot run {problem}: {why}")
    if config and (why := limits.why_not_config(problem, config)):
        raise ValueError(f"config {config.name} cannot run {problem}: {why}")


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, device: Device, backend: Backend | None, config: Config | None, partitioned: bool) -> Plan:
    """Plans a product. `partitioned` says that XLA is to split it over several devices."""
    if backend == "xla":
        return Plan(problem, "xla", None, "caller", "backend='xla' was asked for")
    if why := why_no_kernel(problem, device, partitioned):
        if backend == "hopper":
            raise ValueError(f"backend='hopper' cannot run {problem}: {why}")
        return Plan(problem, "xla", None, "rule", why)
    if problem.is_empty:
        return Plan(problem, backend or "xla", None, "rule", "there is nothing to multiply")
    if config:
        return Plan(problem, "hopper", config, "caller", "this config was asked for")

    is_open_dense = backend is None and problem.structure == "dense"
    if is_open_dense and (cost.is_aligned(problem) or is_tf32(problem)):
        return Plan(problem, "xla", None, "rule", "cuBLAS is as fast on an aligned or float32 dense product")
    if backend is None and cost.copies_idle_groups(problem):
        return Plan(problem, "xla", None, "rule", _IDLE_GROUPS)
    best = fastest(problem, device, candidates(problem, device))
    if backend == "hopper":
        return Plan(problem, "hopper", best, "model", "backend='hopper' was asked for")
    if not is_open_dense:
        return Plan(problem, "hopper", best, "model", "the kernel gathers no weights for a ragged product")
    if cost.hopper_microseconds(problem, best, device) < cost.unaligned_xla_microseconds(problem):
        return Plan(problem, "hopper", best, "model", "cuBLAS is slow on rows that are not multiples of 16 bytes")
    return Plan(problem, "xla", None, "model", "the product is too small to repay aligning its operands")


@functools.lru_cache(maxsize=4096)
def plan_fused(
    problem: Problem, bare: Problem, device: Device, backend: Backend | None, config: Config | None, partitioned: bool
) -> Plan:
    """Plans `problem` with its epilogue in the kernel, or else its `bare` products, for XLA to finish.

    The choices that change a result's bits ignore which arrays the epilogue writes, since it writes
    more when it saves something for a gradient.
    """

    def apart(why: str, backend: Backend | None = backend) -> Plan:
        unfused = plan(bare, device, backend, config, partitioned)
        return dataclasses.replace(unfused, reason=f"XLA applies the epilogue, because {why}")

    if backend == "xla" or problem.is_empty or why_no_kernel(bare, device, partitioned):
        return plan(bare, device, backend, config, partitioned)
    if why := limits.why_not_epilogue(problem):
        return apart(why)
    if config:
        if config.split_k > 1:
            return apart("K is split")
        check_hopper(problem, config)
        return Plan(problem, "hopper", config, "caller", "this config was asked for")

    if backend is None and cost.copies_idle_groups(problem):
        return apart(_IDLE_GROUPS, "xla")
    plain = without_epilogue(problem)
    best = fastest(plain, device, candidates(plain, device))
    if backend is None and problem.structure == "dense" and not cost.repays_copies(plain, best, device):
        return apart("the product is too small to repay copying its operands", "xla")
    if best.split_k > 1:
        return apart("K is split", "hopper")
    fitting = list(candidates(problem, device))
    if not fitting:
        return apart("its arrays do not fit in shared memory")
    best = fastest(problem, device, _in_fixed_order(problem, device, fitting, problem))
    return Plan(problem, "hopper", best, "model", "the kernel applies the epilogue")


@functools.lru_cache(maxsize=4096)
def plan_gather(copying: Plan, side: Side, device: Device) -> Plan:
    """Improves on the plan for a copy of gathered rows, where the kernel had better pick them itself."""
    problem, config = dataclasses.replace(copying.problem, gathered=side), copying.config
    if config is None or not limits.can_gather(problem):
        return copying
    if copying.origin == "caller":
        return copying if limits.why_not_config(problem, config) else dataclasses.replace(copying, problem=problem)
    configs = [own for own in candidates(problem, device) if own.split_k == config.split_k]  # For equal bits.
    if not configs:
        return copying
    best = fastest(problem, device, configs)
    with_copy = cost.hopper_microseconds(copying.problem, config, device) + cost.gather_microseconds(problem)
    if with_copy < 0.99 * cost.hopper_microseconds(problem, best, device):  # A tie is not worth the memory.
        return dataclasses.replace(copying, reason=f"{copying.reason}, and copying the gathered rows first is faster")
    return dataclasses.replace(copying, problem=problem, config=best)


@functools.lru_cache(maxsize=4096)
def plan_sum(term: Problem, device: Device, backend: Backend | None, partitioned: bool) -> Plan | None:
    """Plans two products like `term` as one, unless they had better run apart."""
    problem = dataclasses.replace(term, k=2 * cdiv(term.k, BLOCK_K) * BLOCK_K, terms=2)
    if backend == "xla" or term.is_empty or why_no_kernel(problem, device, partitioned) or needs_rescaling(term):
        return None
    if backend is None and cost.copies_idle_groups(term):
        return None
    best = fastest(problem, device, candidates(problem, device))
    if backend is None and term.structure == "dense" and not cost.repays_copies(term, best, device):
        return None
    return Plan(problem, "hopper", best, "model", "the kernel sums two products in one pass")


def plan_group(problem: Problem, whole: Problem, device: Device, config: Config | None) -> Plan | None:
    """Plans some members of the `whole` as one launch, unless its epilogue's arrays do not fit."""
    if config:
        check_hopper(problem, config)
        return Plan(problem, "hopper", config, "caller", "this config was asked for")
    if not (fitting := list(candidates(problem, device))):
        return None
    best = fastest(problem, device, _in_fixed_order(problem, device, fitting, whole))
    return Plan(problem, "hopper", best, "model", "these products share a launch")


def without_epilogue(problem: Problem) -> Problem:
    return dataclasses.replace(problem, epilogue=None, out_dtype=operand_dtype(problem))


def with_only_sums(problem: Problem) -> Problem:
    """Without the results that a gradient may add to its epilogue, or the arithmetic for them."""
    if not problem.epilogue:
        return problem
    sums = tuple(port for port in problem.epilogue.results if port.reduction == "sum")
    epilogue = dataclasses.replace(problem.epilogue, program=Program.identity(), results=sums)
    return dataclasses.replace(problem, epilogue=epilogue, members=tuple(map(with_only_sums, problem.members)))


def _in_fixed_order(problem: Problem, device: Device, configs: list[Config], like: Problem) -> list[Config]:
    """The configs that add up an epilogue's sums as would be best for `like`, if that wrote nothing else."""
    least = with_only_sums(like)
    if not (least.epilogue and least.epilogue.results):
        return configs
    order = Geometry(least, fastest(least, device, candidates(least, device))).summing_order
    return [config for config in configs if Geometry(problem, config).summing_order == order] or configs


@functools.lru_cache(maxsize=4096)
def plan_alone(problem: Problem, device: Device, backend: Backend | None, partitioned: bool) -> Plan | None:
    """Plans an epilogue with no product, if that both writes and reduces. XLA would make two passes of it."""
    assert problem.epilogue
    config, results = config_alone(problem, device, backend, partitioned), problem.epilogue.results
    is_worthwhile = backend == "hopper" or (math.prod(problem.out_shape) >= 2**20 and problem.n % 8 == 0)
    if config and is_worthwhile and 0 < sum(bool(port.reduction) for port in results) < len(results):
        return Plan(problem, "hopper", config, "rule", "it reduces what it writes")
    return None


def config_alone(problem: Problem, device: Device, backend: Backend | None, partitioned: bool) -> Config | None:
    """For an epilogue with no product, if the kernel can run it."""
    assert problem.epilogue
    if backend == "xla" or partitioned or not device.is_hopper or problem.is_empty:
        return None
    config = alone(swap=any(port.has_n for port in problem.epilogue.results if port.reduction))
    return None if limits.why_not_epilogue(problem) or limits.why_not_config(problem, config) else config


def fastest(problem: Problem, device: Device, configs: Iterable[Config]) -> Config:
    return min(configs, key=lambda config: cost.hopper_microseconds(problem, config, device))


def why_no_kernel(problem: Problem, device: Device, partitioned: bool) -> str | None:
    if not device.is_hopper:
        hint = ", and jaxgemm.interpret() is not active" if device.is_cpu else ""
        return f"the kernels need a Hopper GPU, but the target is {device.kind}{hint}"
    if partitioned:
        return "the kernels run on one device's arrays, so on several devices they need jax.shard_map"
    return limits.why_not_problem(problem)
