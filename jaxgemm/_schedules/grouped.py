"""The schedule of independent dense products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._core.integers import Int
from jaxgemm._schedules.dense import Dense
from jaxgemm._schedules.tile import Schedule, Table


class Grouped(Schedule):
    """Each member's own tiles, in a table that is a constant. The longest come first, so the workers end together."""

    @functools.cached_property
    def members(self) -> list[Dense]:
        return [Dense(member, self.config) for member in self.problem.members]

    @property
    def max_count(self) -> int:
        return sum(member.max_count for member in self.members)

    def table(self, bounds: None) -> jax.Array:
        order = sorted(enumerate(self.members), key=lambda own: -own[1].problem.k)
        tiles = [own.tile(None, index)._replace(member=i) for i, own in order for index in range(own.max_count)]
        return jnp.asarray(np.array(tiles, np.int32))

    def count(self, table: Table) -> Int:
        return self.max_count
