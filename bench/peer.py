"""The leanest Python that moves the same bytes: peer.py SOURCE DESTINATION [DTYPE]

It renames nothing, repeats no KV head and writes no config, so it does less than Tonsor does.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def main(source: Path, destination: Path, dtype: str | None) -> None:
    if source.is_dir():
        source = next(file for file in source.iterdir() if file.suffix in (".safetensors", ".bin"))
    if source.suffix == ".safetensors":
        tensors = load_file(source)
    else:
        tensors = torch.load(source, weights_only=True, mmap=True)
    if dtype:
        tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    (save_file if destination.suffix == ".safetensors" else torch.save)(tensors, destination)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] if len(sys.argv) > 3 else None)
