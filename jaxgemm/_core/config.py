"""The tunable parameters of a kernel."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Config:
    """How the Hopper kernel tiles a product. It steps through K by 64, or by 32 in float32.

    Attributes:
      block_m: Output rows per tile.
      block_n: Output columns per tile.
      stages: K steps held in shared memory at once.
      pingpong: Give each of the two consumer warpgroups its own tile, so that one stores
        while the other multiplies. Otherwise they cooperate on one tile.
      swap: Compute each tile transposed. The tensor core takes its first operand in slabs of
        64 and its second in multiples of 8, so this allows tiles of few or varying rows.
      row_step: For a ragged M with `swap`, let a tile's height shrink in steps of this many
        rows to fit its group. `None` keeps every tile at `block_m`.
      cluster_m: Blocks along M that share one load of `rhs`.
      cluster_n: Blocks along N that share one load of `lhs`.
      raster_width: Tiles are visited in bands of this many tile rows, for reuse in the L2 cache.
        With a block-sparse operand they are bands of tile columns.
      split_k: Parts of K that are summed apart in f32 and then added in a fixed order.
    """

    block_m: int
    block_n: int
    stages: int = 4
    pingpong: bool = False
    swap: bool = False
    row_step: int | None = None
    cluster_m: int = 1
    cluster_n: int = 1
    raster_width: int = 8
    split_k: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("pingpong", "swap"):
                if not isinstance(value, bool):
                    raise TypeError(f"Config.{name} must be a bool, got {value!r}")
            elif name == "row_step" and value is None:
                continue
            elif type(value) is not int:
                raise TypeError(f"Config.{name} must be an int, got {value!r}")
            elif value < 1:
                raise ValueError(f"Config.{name} must be at least 1, got {value}")

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def heights(self) -> range:
        """The row counts that a tile may have."""
        step = self.row_step or self.block_m
        return range(step, self.block_m + 1, step)

    @property
    def name(self) -> str:
        """A short spelling of every field, such as `128x256_s4_c2x1_r8`."""
        parts = [
            f"{self.block_m}x{self.block_n}",
            f"s{self.stages}",
            self.pingpong and "pingpong",
            self.swap and "swap",
            self.row_step and f"step{self.row_step}",
            self.cluster_size > 1 and f"c{self.cluster_m}x{self.cluster_n}",
            f"r{self.raster_width}",
            self.split_k > 1 and f"split{self.split_k}",
        ]
        return "_".join(part for part in parts if isinstance(part, str))
