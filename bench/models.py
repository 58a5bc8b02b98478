"""The models that the benchmarks read. Each form is made when it is first asked for."""

import json
import math
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.families import FAMILIES, NEWER
from harness.llama import CONFIG
from harness.tensors import (
    Tensor,
    read_safetensors_header,
    safetensors_header,
    write_sparse_safetensors,
)
from harness.text import write_byte_tokenizer
from harness.trainer_forms import TRAINERS, write_as

TINYLLAMA: dict[str, Any] = CONFIG | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "torch_dtype": "bfloat16",
}
SMOLLM2: dict[str, Any] = TINYLLAMA | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
# Both wider and deeper, so that memory can follow neither the size nor the number of tensors.
TEN_TIMES: dict[str, Any] = TINYLLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 11264,
    "num_hidden_layers": 61,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
LLAMA_3_8B: dict[str, Any] = TINYLLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
# Two blocks of each, and a vocabulary that gives the head the share that it has in the whole.
QWEN3_30B_A3B: dict[str, Any] = TINYLLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 2,
    "vocab_size": 6144,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}
SMALL_DEEPSEEK_V3: dict[str, Any] = TINYLLAMA | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "vocab_size": 7680,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
BF16_ONE = b"\x80\x3f"
NOISE_VALUES = 1_000_003  # a prime, so that no two heads or tensors come out equal


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    families: dict[str, Any] = FAMILIES | NEWER
    layout_of, _ = families[config["model_type"]]
    return dict(layout_of(config))


def name_for(stem: str, layout: str) -> str:
    return stem + {"composer": ".pt", "torch": ".pt", "gguf": ".gguf"}.get(layout, "")


def bytes_under(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def write_random(path: Path, layout: dict[str, tuple[str, tuple[int, ...]]]) -> None:
    header, size = safetensors_header(layout, {"format": "pt"})
    noise = Tensor.random(random.Random(0), (NOISE_VALUES,), "bf16", deviation=0.02).data
    with path.open("wb") as file:
        file.write(header)
        for start in range(0, size, len(noise)):
            file.write(noise[: size - start])


def set_gains_to_one(path: Path) -> None:
    """Gains as small as the other weights would give every token the same loss."""
    header, offset = read_safetensors_header(path)
    with path.open("r+b") as file:
        for name, entry in header.items():
            if "norm" in name:
                file.seek(offset + entry["data_offsets"][0])
                file.write(BF16_ONE * entry["shape"][0])


@dataclass
class Model:
    """In bf16. A sparse one is zeros that take no room on disk."""

    tonsor: Path
    folder: Path
    config: dict[str, Any]
    sparse: bool = False
    tokenizer: Path | None = None  # which GGUF files then hold

    @property
    def size(self) -> int:
        return sum(2 * math.prod(shape) for shape in shapes(self.config).values())

    def flags_for(self, layout: str) -> list[str]:
        flags = ["--to", layout, "--no-sync", *(["--mp", "2"] if layout == "meta" else [])]
        return flags + ["--tokenizer", str(self.tokenizer)] * bool(
            self.tokenizer and layout == "gguf"
        )

    def stored_as(self, layout: str) -> Path:
        path = self.folder / name_for(layout, layout)
        if path.exists():
            return path
        if layout == "hf":
            self.generate(path)
            return path
        if layout in TRAINERS:
            write_as(layout, self.stored_as("hf"), path)
            return path
        command = ["convert", self.stored_as("hf"), path, *self.flags_for(layout), "--quiet"]
        subprocess.run([self.tonsor, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
        for file in (path, *path.rglob("*")):
            if self.sparse and file.is_file():
                subprocess.run(["fallocate", "--dig-holes", file], check=True)
        return path

    def runnable(self) -> Path:
        """With a tokenizer whose tokens are bytes."""
        folder = write_byte_tokenizer(self.stored_as("hf"))
        set_gains_to_one(folder / "model.safetensors")
        return folder

    def generate(self, path: Path) -> None:
        path.mkdir(parents=True)
        (path / "config.json").write_text(json.dumps(self.config, indent=2))
        layout = {name: ("bf16", shape) for name, shape in shapes(self.config).items()}
        if self.sparse:
            write_sparse_safetensors(path / "model.safetensors", layout)
        else:
            write_random(path / "model.safetensors", layout)
