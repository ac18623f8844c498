"""Turns those of a case's contenders that can run here into calls."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgemm._core.device import as_device
from tuning import data
from tuning.cases import Case
from tuning.compiler import Compiler, Pending
from tuning.workload import Contender, Function

NAMES = ("jaxgemm", "jaxgemm-hopper", "jaxgemm-xla", "jaxgemm-unfused", "jax", "torch", "tokamax", "bare")

# It waits for its results: the outputs, then any gradients.
Call = Callable[[], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Entrant:
    """One of `NAMES`. `bind` takes the case's arguments. `program` and `function` are set if it is one JAX program."""

    name: str
    variant: str
    bind: Callable[[data.Arrays], Call]
    program: Pending | None = None
    function: Function | None = None


def entrants(case: Case, names: Sequence[str], compiler: Compiler) -> list[Entrant]:
    found = [
        Entrant(c.name, c.variant, functools.partial(_torch_call, case, c))
        if c.name == "torch"
        else _jax_entrant(case, c, compiler)
        for c in sorted(case.workload.contenders, key=lambda c: NAMES.index(c.name))
        if c.name in names and _available(c.name)
    ]
    return [*found, _bare_entrant(case, compiler)] if "bare" in names and case.workload.bare else found


def _available(name: str) -> bool:
    device = as_device(jax.devices()[0])
    if name in ("torch", "tokamax") and not importlib.util.find_spec(name):
        return False
    if name in ("jaxgemm-hopper", "jaxgemm-xla", "tokamax"):
        return device.is_hopper
    return name != "torch" or not device.is_cpu


def _jax_entrant(case: Case, contender: Contender, compiler: Compiler) -> Entrant:
    computation = case.workload.computation(contender.function, case.gradients)
    structs = [x.struct for x in data.arguments(case)]
    program = compiler.submit((case, contender.name, contender.variant), computation, structs, timed=True)

    def bind(arguments: data.Arrays) -> Call:
        compiled = program.result().compiled
        return lambda: jax.block_until_ready(compiled(*arguments))

    return Entrant(contender.name, contender.variant, bind, program, contender.function)


def _bare_entrant(case: Case, compiler: Compiler) -> Entrant:
    """XLA's products one after another. In one program it would merge them, or add their gradients."""
    parts = {}
    for sizes in case.workload.bare:
        product = Case("", sizes, case.gradients)
        parts[sizes] = entrants(product, ["jax"], compiler)[0], data.generator(product, compiler)

    def bind(_: data.Arrays) -> Call:
        calls = {sizes: entrant.bind(generate()) for sizes, (entrant, generate) in parts.items()}
        return lambda: [calls[sizes]() for sizes in case.workload.bare]

    return Entrant("bare", "", bind)


def _torch_call(case: Case, contender: Contender, arguments: data.Arrays) -> Call:
    import torch

    tensors, count = [torch.from_dlpack(x) for x in arguments], len(case.workload.operands)
    operands, cotangents = tensors[:count], tensors[count:]
    varied = [x.requires_grad_() for x in operands if case.gradients and x.is_floating_point()]

    def call() -> Sequence[Any]:
        out = jax.tree.leaves(contender.function(*operands))
        gradients = torch.autograd.grad(out, varied, cotangents) if case.gradients else ()
        torch.cuda.synchronize()
        return *(x.detach() for x in out), *gradients

    return call
