"""The workloads and shapes that the benchmark times, and their names on its command line."""

import dataclasses
import functools
import itertools
import re
import textwrap

from tuning import experts, fused, grouped, products, sparse, streaming
from tuning.workload import Workload


def _listed(names: dict) -> str:
    return textwrap.fill(", ".join(names), 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


SYNTAX = f"""\
MxNxK[xGROUPS][+grad]: a dense or ragged product, and with +grad its gradients too.
NAME:MxNxK[+grad]: a fused operation, where an MLP has hidden size K and inner width N. NAME is one of
{_listed(fused.WORKLOADS)}
NAME:TOKENSxHIDDENxINNERxEXPERTSxTOPK[+grad]: a whole mixture-of-experts layer. NAME is one of
{_listed(experts.WORKLOADS)}
NAME:MxNxKxBLOCKxPERCENT[+grad]: a product with a block-sparse [M, K] matrix of that density. NAME is one of
{_listed(sparse.WORKLOADS)}
NAME:COUNTxMxNxK[+grad]: that many products, of up to 7 M, 5 N and 3 K. NAME is one of
{_listed(grouped.WORKLOADS)}
NAME:[BATCHx]MxN[:f32]: an operation of jaxgemm.blas. NAME is one of
{_listed(streaming.WORKLOADS)}"""


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload at one shape. `kind` is its NAME in `SYNTAX`, and empty for a bare product."""

    kind: str
    sizes: tuple[int, ...]
    gradients: bool = False
    dtype: str = "bfloat16"
    label: str = ""

    @classmethod
    def parse(cls, text: str, label: str = "") -> "Case":
        """Reads what `SYNTAX` describes."""
        match = re.fullmatch(r"(?:([a-z_-]+):)?(\d+(?:x\d+)*)(:f32)?(\+grad)?", text.lower().replace(" ", ""))
        if not match:
            raise ValueError(f"expected a suite or a shape, got {text!r}")
        kind, shape, f32, gradients = match.groups("")
        sizes = tuple(map(int, shape.split("x")))
        if kind in streaming.WORKLOADS:
            form, fits = f"{kind}:[BATCHx]MxN[:f32]", len(sizes) in (2, 3) and not gradients
        elif kind in fused.WORKLOADS:
            form, fits = f"{kind}:MxNxK[+grad]", len(sizes) == 3 and not f32
        elif kind in experts.WORKLOADS:
            form, fits = f"{kind}:TOKENSxHIDDENxINNERxEXPERTSxTOPK[+grad]", len(sizes) == 5 and not f32
            if fits and sizes[4] > (choices := sizes[3] * experts.WORKLOADS[kind].shards):
                raise ValueError(f"expected a TOPK of at most {choices}, the number of experts, got {text!r}")
        elif kind in sparse.WORKLOADS:
            form, fits = f"{kind}:MxNxKxBLOCKxPERCENT[+grad]", len(sizes) == 5 and not f32
            if fits and all(sizes) and (sizes[0] % sizes[3] or sizes[2] % sizes[3] or sizes[4] > 100):
                raise ValueError(f"expected a BLOCK that divides M and K, and a PERCENT of at most 100, got {text!r}")
        elif kind in grouped.WORKLOADS:
            form, fits = f"{kind}:COUNTxMxNxK[+grad]", len(sizes) == 4 and not f32
        elif not kind:
            form, fits = "MxNxK[xGROUPS][+grad]", len(sizes) in (3, 4) and not f32
        else:
            raise ValueError(f"expected the name of a workload before the colon, got {text!r}")
        if not (fits and all(sizes)):
            raise ValueError(f"expected {form} in positive integers, got {text!r}")
        return cls(kind, sizes, bool(gradients), "float32" if f32 else "bfloat16", label)

    @property
    def name(self) -> str:
        """The label, and what `parse` reads."""
        parts = self.kind, "x".join(map(str, self.sizes)), "f32" * (self.dtype == "float32")
        return f"{self.label} {':'.join(filter(None, parts))}{'+grad' * self.gradients}".strip()

    @property
    def is_fused(self) -> bool:
        """Fusing is meant to save memory as well as time, so these cases report both."""
        return self.kind in fused.WORKLOADS or self.kind in experts.WORKLOADS

    @functools.cached_property
    def workload(self) -> Workload:
        if self.kind in streaming.WORKLOADS:
            return streaming.workload(self.kind, self.sizes, self.dtype)
        if self.kind in experts.WORKLOADS:
            return experts.workload(self.kind, self.sizes, gradients=self.gradients)
        if self.kind in sparse.WORKLOADS:
            return sparse.workload(self.kind, self.sizes, gradients=self.gradients)
        if self.kind in grouped.WORKLOADS:
            return grouped.workload(self.kind, self.sizes)
        if self.kind:
            return fused.WORKLOADS[self.kind](*self.sizes, gradients=self.gradients)
        if len(self.sizes) == 4:
            return products.ragged(*self.sizes, gradients=self.gradients)
        return products.dense(*self.sizes)

    @property
    def flops(self) -> int:
        """The gradients of a product are two more of its size."""
        return self.workload.flops * (3 if self.gradients else 1)

    @property
    def least_bytes(self) -> int:
        return self.workload.least_bytes * (3 if self.gradients else 1)


def _cases(*texts: str) -> list[Case]:
    return [Case.parse(text) for text in texts]


def _sparse_cases(*names: str) -> list[Case]:
    settings = itertools.product(names, (128, 64, 32), (10, 25, 50))
    return _cases(*(f"{name}:8192x8192x8192x{block}x{percent}" for name, block, percent in settings))


def _at_layer_shapes(*patterns: str) -> list[Case]:
    return _cases(*(p.format(shape) for shape in ("8192x14336x4096", "16384x3072x768") for p in patterns))


_EXPERTS = [
    Case.parse("65536x1536x2048x128", "Qwen3-30B up"),
    Case.parse("65536x2048x768x128", "Qwen3-30B down"),
    Case.parse("16384x14336x4096x8", "Mixtral up"),
    Case.parse("32768x4096x7168x32", "DeepSeek-V3 shard"),
    Case.parse("32768x5760x2880x32", "gpt-oss-20b up"),
]
_MOE_LAYERS = {
    "Qwen3-30B": "moe:8192x2048x768x128x8",
    "Fine-grained 7B": "moe:24576x1536x256x128x8",
    "Mixtral": "moe:8192x4096x14336x8x2",
}

GPU_SUITES = {
    "ragged": [*_EXPERTS, Case.parse("512x1536x2048x128", "Qwen3-30B decode")],
    "ragged-gradients": [dataclasses.replace(case, gradients=True) for case in _EXPERTS],
    "dense": _cases(
        "8192x8192x8192",
        "4096x4096x4096",
        "8192x14336x4096",
        "8192x4096x14336",
        "16384x3072x768",
        "2048x2048x2048",
        "1024x1024x1024",
        "16x14336x4096",
        "128x4096x14336",
        "256x256x65536",
    ),
    "unaligned": [Case.parse("4097x4097x4097"), Case.parse("8192x50257x768", "GPT-2 head")],
    "epilogues": _at_layer_shapes(
        "gelu:{}", "gelu:{}+grad", "gate:{}", "swiglu:{}", "swiglu:{}+grad", "swiglu-halves:{}", "swiglu-interleaved:{}"
    ),
    "mlp": _at_layer_shapes(
        *(f"mlp-{block}:{{}}{grad}" for block in ("gelu", "swiglu", "swiglu-halves") for grad in ("", "+grad"))
    ),
    "moe": [Case.parse(text + grad, label) for label, text in _MOE_LAYERS.items() for grad in ("", "+grad")],
    "moe-decode": [Case.parse(f"moe:{tokens}x2048x768x128x8", "Qwen3-30B") for tokens in (1, 8, 64, 256)],
    "sparse": _sparse_cases("sparse"),
    "sparse-variants": _sparse_cases(*list(sparse.WORKLOADS)[1:]),
    "grouped": _cases(
        *(f"{name}:32x64x128x256{grad}" for name in grouped.WORKLOADS for grad in ("", "+grad")),
        "grouped:32x8x1024x1024",
        "grouped:8x512x512x1024",
    ),
    # Every shape here is 256 MiB, about five times an H100's L2 cache.
    "blas": _cases(
        *(f"{name}:16384x8192" for name in streaming.WORKLOADS),
        *(f"{name}:8192x8192:f32" for name in ("copy", "transpose", "add-transposed", "row-sum", "column-sum")),
        *(f"{name}:16383x8193" for name in ("copy", "transpose", "add-transposed", "row-sum", "column-sum")),
        *(f"{name}:32768x64x64" for name in ("copy", "transpose", "add", "add-transposed")),
        "transpose:524288x16x16",
    ),
}
CPU_SUITES = {"cpu": _cases("8192x256x256x128", "8192x256x256x128+grad")}
