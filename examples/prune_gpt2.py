"""Prunes a layer of GPT-2 by the magnitude of its blocks, checks it against the masked layer, and plots the pattern.

python examples/prune_gpt2.py                        # downloads distilgpt2
python examples/prune_gpt2.py folder --density 0.25  # a folder with model.safetensors
"""

import argparse
import pathlib
import sys
from collections.abc import Sequence

import huggingface_hub
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import safetensors

import jaxgemm


def load(model: str) -> list[jax.Array]:
    """The first block's `mlp.c_fc` weight and bias, and the embeddings of 512 tokens as its input."""
    path: pathlib.Path | str = pathlib.Path(model, "model.safetensors")
    if not pathlib.Path(model).is_dir():
        path = huggingface_hub.hf_hub_download(model, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        names = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118
        w, bias, x = (
            file.get_tensor(names[name]) for name in ("h.0.mlp.c_fc.weight", "h.0.mlp.c_fc.bias", "wte.weight")
        )
    return [jnp.asarray(own, jnp.bfloat16) for own in (w, bias, jax.nn.standardize(x[:512]))]


def block_norms(w: jax.Array, block: int) -> np.ndarray:
    return np.linalg.norm(np.asarray(w, np.float32).reshape(len(w) // block, block, -1, block), axis=(1, 3))


def plot(norms: np.ndarray, mask: np.ndarray, block: int, path: pathlib.Path) -> None:
    figure = matplotlib.figure.Figure((10, 3.2), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(np.ma.array(norms, mask=~mask), extent=(0, mask.shape[1] * block, len(mask) * block, 0))
    axes.set(title=f"{mask.sum()} of {mask.size} blocks kept", xlabel="output feature", ylabel="input feature")
    figure.colorbar(image, label="norm of the block")
    figure.savefig(path)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--block", type=int, default=64)
    parser.add_argument("--density", type=float, default=0.5)
    parser.add_argument("--plot", type=pathlib.Path, default=pathlib.Path("pattern.png"))
    args = parser.parse_args(argv)
    if not 0 < args.density <= 1:
        parser.error(f"--density must be above 0 and at most 1, got {args.density}")
    try:
        w, bias, x = load(args.model)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        parser.error(f"cannot read GPT-2's weights from {args.model}: {error!r}")
    if args.block < 1 or any(size % args.block for size in w.shape):
        parser.error(f"--block must divide the layer's shape {w.shape}, got {args.block}")

    norms = block_norms(w, args.block)
    mask = norms >= np.quantile(norms, 1 - args.density)
    pruned = jaxgemm.BlockSparse.from_mask(w, mask)
    y = jaxgemm.gemm(x, pruned, bias=bias, activation="gelu")

    def distance(w: jax.Array) -> float:
        want = jax.nn.gelu(jnp.matmul(x, w, preferred_element_type=jnp.float32) + bias)
        return float(jnp.linalg.norm(y - want) / jnp.linalg.norm(want))

    masked = distance(w * mask.repeat(args.block, 0).repeat(args.block, 1))
    print(f"{pruned} differs from the masked layer by {masked:.2%}, and from the whole one by {distance(w):.0%}")
    if not masked < 2**-8:
        sys.exit("that is more than rounding to bfloat16 explains")
    plot(norms, mask, args.block, args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main(sys.argv[1:])
