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
from jaxgemm._ops.dense import matmul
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
    in_place: bool = False,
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
    asked = [fusing.request(epilogue, x, in_place, residual_name, f"operands[{i}]") for i, x in enumerate(own)]
    static = arguments.static_options(precision, out_dtype, backend, config)
    keywords = {"trans_a": bool(trans_a), "trans_b": bool(trans_b), **static._asdict()}
    if epilogue is not None:
        keywords |= {"epilogue": epilogue, "in_place": in_place, "residual_name": residual_name}
    run = _cached if epilogue is None else _grouped
    return run(tuple(keywords.items()), lhs, rhs, [x.operands if x else () for x in asked])


def _listed(name: str, given: Any, like: Any) -> Sequence[Any]:
    if not isinstance(given, tuple | list):
        raise TypeError(f"{name} must be a list with an item for each product, got {type(given).__name__}")
    if len(given) != len(like):
        raise ValueError(f"{name} must have an item for each of the {len(like)} in lhs_list, got {len(given)}")
    return given


def _grouped(keywords: Any, *lists: Sequence[Any]) -> list[Any]:
    def one(index: int, a: jax.Array, b: jax.Array, operands: Sequence[jax.Array]) -> Any:
        try:
            return matmul(a, b, operands=operands, **dict(keywords))
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):
                raise
            raise type(error)(f"for lhs_list[{index}] and rhs_list[{index}]: {error}") from error

    return together(lambda *lists: [one(i, *own) for i, own in enumerate(zip(*lists, strict=True))], *lists)


_cached = jax.jit(_grouped, static_argnums=0, inline=True)
