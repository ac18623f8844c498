"""Rows that are picked from an array, and need not be copied."""

import dataclasses
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered:
    """Stands for `source[..., tokens, :]`, where a negative index picks zeros, as does one past the end in no group.

    `positions[t]` lists the rows that are copies of token `t`, which makes the gradient a gather too. It is
    None for rows that are never copied.
    """

    source: Any
    tokens: Any
    positions: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.source.shape[:-2], *self.tokens.shape, self.source.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype


def source_of(x: Any) -> Any:
    return x.source if isinstance(x, Gathered) else x


def type_of(x: Any) -> Any:
    """`jax.typeof`, for gathered rows too."""
    return jax.typeof(source_of(x)).update(shape=x.shape)
