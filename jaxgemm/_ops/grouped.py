"""`grouped_matmul`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._core.config import Config
from jaxgemm._fused.grouped import together
from jaxgemm._fused.stage import RESIDUAL_NAME
from jaxgemm._ops import arguments, fusing
from jaxgemm._ops.dense import multiply
from jaxgemm._ops.fusing import Epilogue
from jaxgemm._planning.planner import Backend


def grouped_matmul(
    lhs_list: Sequence[ArrayLike],
    rhs_list: Sequence[ArrayLike],
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[Sequence[ArrayLike]] | None = None,
    residual_name: str = RESIDUAL_NAME,
    precision: lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend | None = None,
    config: Config | None = None,
) -> list[Any]:
    """Computes `matmul(lhs_list[i], rhs_list[i], operands=operands[i], ...)` for every `i`, in few launches.

    Each product has its own sizes and batch axes, and may be empty. Those that are faster alone run alone.
    The sizes are shapes, so new ones compile anew: for sizes that live on the device, use `ragged_dot`.

    Args:
      lhs_list: Each product's `[..., M, K]`.
      rhs_list: Each product's `[..., K, N]`.
      epilogue: One function for all products, as in `matmul`, like the other keywords.
      operands: For each product, a tuple of more arguments of `epilogue`, such as its own alpha and beta.

    Returns:
      A list of each product's result, or of what `epilogue` returns for it.

    >>> xs, ws = [jnp.ones((1, 2)), jnp.ones((2, 3))], [jnp.ones((2, 2)), jnp.ones((3, 1))]
    >>> [y.tolist() for y in jaxgemm.grouped_matmul(xs, ws, epilogue=jnp.multiply, operands=[(10,), (0.5,)])]
    [[[20.0, 20.0]], [[1.5], [1.5]]]
    """
    lhs = [arguments.as_array(f"lhs_list[{i}]", x) for i, x in enumerate(_listed("lhs_list", lhs_list, lhs_list))]
    rhs = [arguments.as_array(f"rhs_list[{i}]", x) for i, x in enumerate(_listed("rhs_list", rhs_list, lhs))]
    own = [()] * len(lhs) if operands is None else _listed("operands", operands, lhs)
    asked = [fusing.request(epilogue, x, False, residual_name, f"operands[{i}]") for i, x in enumerate(own)]
    static = arguments.static_options(precision, out_dtype, backend, config)
    run = _cached if epilogue is None else _grouped
    return run(lhs, rhs, asked, (bool(trans_a), bool(trans_b)), static)


def _listed(name: str, given: Any, like: Any) -> Sequence[Any]:
    if not isinstance(given, tuple | list):
        raise TypeError(f"{name} must be a list with an item for each product, got {type(given).__name__}")
    if len(given) != len(like):
        raise ValueError(f"{name} must have an item for each of the {len(like)} in lhs_list, got {len(given)}")
    return given


def _grouped(
    lhs: Sequence[Any],
    rhs: Sequence[Any],
    asked: Sequence[fusing.Request | None],
    transposes: Sequence[bool],
    static: arguments.StaticOptions,
) -> list[Any]:
    def one(i: int, a: jax.Array, b: jax.Array, operands: Sequence[jax.Array]) -> Any:
        own = asked[i]
        try:
            return multiply(a, b, transposes, static, own and own._replace(operands=operands))
        except (TypeError, ValueError) as error:
            error.args = (f"for lhs_list[{i}] and rhs_list[{i}]: {error}",)
            raise

    # As arguments, even Python numbers are operands, and the products then have the same epilogue.
    members = [(a, b, own.operands if own else ()) for a, b, own in zip(lhs, rhs, asked, strict=True)]
    return together(lambda members: [one(i, *own) for i, own in enumerate(members)], members)


_cached = jax.jit(_grouped, static_argnums=(3, 4), inline=True)
