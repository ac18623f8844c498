"""Rewrites a traced function so that its independent dense products become one equation."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Primitive

from jaxgemm._fused.primitive import fused_p
from jaxgemm._fused.stage import Stage
from jaxgemm._product.lowering import is_symbolic
from jaxgemm._product.primitive import product_p
from jaxgemm._product.spec import GATE


def merged(primitive: Primitive, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with one `primitive` for each round of stages, which takes their arrays in turn.

    A stage is in the first round after all those that it depends on. One inside a jitted function is not seen.
    """
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    ready: dict[Any, int] = {}  # The rounds that must end before each variable exists.
    rounds = collections.defaultdict[int, tuple[list[Any], list[Any]]](lambda: ([], []))
    for equation in closed.jaxpr.eqns:
        number = max((ready.get(var, 0) for var in equation.invars if not isinstance(var, Literal)), default=0)
        is_stage = _stage(equation) is not None
        rounds[number][is_stage].append(equation)
        ready |= dict.fromkeys(equation.outvars, number + is_stage)

    equations = []
    for _, (others, stages) in sorted(rounds.items()):
        equations += others + ([_joined(primitive, stages)] if len(stages) > 1 else stages)
    results = jax.core.eval_jaxpr(closed.jaxpr.replace(eqns=equations), closed.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _stage(equation: Any) -> Stage | None:
    """What an equation computes, if it may join others."""
    if equation.primitive is product_p:
        stage = Stage.bare(equation.params["spec"], equation.params["options"])
    elif equation.primitive is fused_p and len(equation.params["stages"]) == 1:
        (stage,) = equation.params["stages"]
    else:
        return None
    avals = [var.aval for var in equation.invars]
    is_local = not (is_symbolic(avals) or any(aval.sharding.mesh.explicit_axes for aval in avals))
    return stage if is_local and not (stage.spec.indices or stage.products > 1 or GATE in stage.spec.out) else None


def _joined(primitive: Primitive, equations: Sequence[Any]) -> Any:
    return equations[0].replace(
        primitive=primitive,
        invars=[var for equation in equations for var in equation.invars],
        outvars=[var for equation in equations for var in equation.outvars],
        params={"stages": tuple(map(_stage, equations))},
    )
