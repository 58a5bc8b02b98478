"""Runs each of docs/guides/ as it is written, with the real llama.cpp, PyTorch and transformers.

A tiny model, in a folder of the same name, stands in for each one on the hub. So the sizes and
lengths that a guide gives are overridden: the last of an option counts.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from harness.llama import Llama
from harness.manual import FENCED, GUIDES, ROOT
from harness.text import write_byte_tokenizer
from llama_cpp import PREFIX

SIZES = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
OVERRIDES = """
tonsor() {
    case "$*" in
    *--size\\ 90MB*) set -- "$@" --size 40% --seq-len 32 --samples 8 ;;
    shrink*) set -- "$@" --seq-len 32 --samples 8 ;;
    shear*) set -- "$@" --layers 4 --ffn 64 --tokens 1k --samples 8 ;;
    train*) set -- "$@" --tokens 1k ;;
    *--recover*) set -- "$@" --recover 1k --samples 8 ;;
    esac
    command tonsor "$@"
}
"""


def stand_in(folder):
    """It writes only ASCII, since llama-cli stops at bytes that are not UTF-8."""
    weights = Llama("bf16", tied=True, **SIZES).save(folder) / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.embed_tokens.weight"][128:] *= 0.01
    save_file(tensors, weights, {"format": "pt"})
    (write_byte_tokenizer(folder) / "chat_template.jinja").write_text(TEMPLATE)


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_the_guide_can_be_followed(tonsor, guide, tmp_path):
    for name in ("docs", "src", "LICENSE"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        stand_in(tmp_path / "HuggingFaceTB" / name)
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    env["PATH"] = f"{tonsor.path.parent}:{env['PATH']}:{PREFIX / 'bin'}"
    env["PYTHONPATH"] = str(Path(sys.prefix, "compressed-tensors"))
    blocks = FENCED.findall(guide.read_text())
    assert len(blocks) >= 3
    for language, block in blocks:
        words = {"sh": ["sh", "-ec", OVERRIDES + block], "python": [sys.executable, "-c", block]}
        done = subprocess.run(
            words[language],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        assert done.returncode == 0, block + done.stdout[-3000:]
