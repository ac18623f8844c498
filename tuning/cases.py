"""The products that the benchmark times."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Case:
    """`[m, k] x [k, n]` in bfloat16, or with `groups`, `[m, k] x [groups, k, n]`."""

    m: int
    n: int
    k: int
    groups: int | None = None
    label: str = ""
    gradients: bool = False

    @classmethod
    def parse(cls, text: str) -> "Case":
        """Reads `MxNxK` or `MxNxKxGROUPS`, with `+grad` after it for both gradients too."""
        sizes = text.lower().removesuffix("+grad").split("x")
        if len(sizes) not in (3, 4) or not all(size.strip().isdecimal() and int(size) for size in sizes):
            raise ValueError(f"expected MxNxK or MxNxKxGROUPS in positive integers, got {text!r}")
        m, n, k, *groups = map(int, sizes)
        return cls(m, n, k, groups[0] if groups else None, gradients=text.lower().endswith("+grad"))

    @property
    def name(self) -> str:
        shape = "x".join(str(size) for size in (self.m, self.n, self.k, self.groups) if size)
        return f"{self.label} {shape}{'+grad' * self.gradients}".strip()

    @property
    def group_sizes(self) -> np.ndarray:
        """Uneven routing: rows fall on experts whose popularity is drawn from Dirichlet(4)."""
        rng = np.random.default_rng(0)
        return rng.multinomial(self.m, rng.dirichlet(np.full(self.groups or 1, 4.0))).astype(np.int32)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (3 if self.gradients else 1)

    @property
    def least_bytes(self) -> int:
        """Each product reads its operands and writes its result once, and skips empty groups."""
        weights = int(np.count_nonzero(self.group_sizes)) * self.k * self.n
        return 2 * (self.m * (self.k + self.n) + weights) * (3 if self.gradients else 1)


_EXPERTS = [
    Case(65536, 1536, 2048, 128, "Qwen3-30B up"),
    Case(65536, 2048, 768, 128, "Qwen3-30B down"),
    Case(16384, 14336, 4096, 8, "Mixtral up"),
    Case(32768, 4096, 7168, 32, "DeepSeek-V3 shard"),
    Case(32768, 5760, 2880, 32, "gpt-oss-20b up"),
]

GPU_SUITES = {
    "ragged": [*_EXPERTS, Case(512, 1536, 2048, 128, "Qwen3-30B decode")],
    "ragged-gradients": [dataclasses.replace(case, gradients=True) for case in _EXPERTS],
    "dense": [
        Case(8192, 8192, 8192),
        Case(4096, 4096, 4096),
        Case(8192, 14336, 4096),
        Case(8192, 4096, 14336),
        Case(16384, 3072, 768),
        Case(2048, 2048, 2048),
        Case(1024, 1024, 1024),
        Case(16, 14336, 4096),
        Case(128, 4096, 14336),
        Case(256, 256, 65536),
    ],
    "unaligned": [Case(4097, 4097, 4097), Case(8192, 50257, 768, label="GPT-2 head")],
}
CPU_SUITES = {"cpu": [Case(8192, 256, 256, 128), Case(8192, 256, 256, 128, gradients=True)]}
