"""Times `tonsor eval` against sgemm, transformers and llama.cpp, and prints Markdown tables.

The models are random and stored in bf16; all contenders compute in float32 on every core. Tonsor's
time includes reading and widening the weights, and the others' does not. llama-bench takes only
a window's last token through the last MLP and the head, so its GFLOP/s leave those out. Attention
is counted as causal, at half the square.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import gguf
import numpy as np

from harness.text import write_random_text
from measure import Words, ask, remove
from models import QWEN3_30B_A3B, SMALL_DEEPSEEK_V3, SMOLLM2, TINYLLAMA, Model, shapes
from run import describe_machine, print_table

LENGTH = 512
ROUNDS = 3
CORES = len(os.sched_getaffinity(0))
PEER: Words = [sys.executable, Path(__file__).with_name("engine_peer.py")]


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    windows: int


CASES = {"135m": Case(SMOLLM2, 16), "1.1b": Case(TINYLLAMA, 4)}
CASES |= {"qwen3_moe": Case(QWEN3_30B_A3B, 16), "deepseek_v3": Case(SMALL_DEEPSEEK_V3, 16)}


def share_used(config: dict[str, Any], name: str) -> float:
    """Of the tokens, those that pass through a matrix."""
    if ".experts." not in name:
        return "_proj" in name or name.endswith(".gate.weight")
    experts = config.get("num_experts") or config["n_routed_experts"]
    return float(config["num_experts_per_tok"] / experts)


def flops_per_token(config: dict[str, Any], whole: bool) -> int:
    """Unless `whole`, without the last MLP and the head."""
    hidden, sizes = config["hidden_size"], shapes(config)
    weights = sum(share_used(config, name) * math.prod(sizes[name]) for name in sizes)
    weights += hidden * (config["vocab_size"] if whole else -3 * config["intermediate_size"])
    attended = sizes["model.layers.0.self_attn.o_proj.weight"][1]
    return int(2 * weights + 2 * config["num_hidden_layers"] * attended * LENGTH)


def write_gguf(path: Path, config: dict[str, Any]) -> None:
    """The same shapes in f32, with no vocabulary."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    largest = max(map(math.prod, shapes(config).values()))
    noise = 0.02 * np.random.default_rng(0).standard_normal(largest, np.float32)
    for name, shape in shapes(config).items():
        values = noise[: math.prod(shape)] if len(shape) == 2 else np.ones(shape, np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.reshape(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def sgemm_rate(library: str) -> float:
    return float(ask([*PEER, "sgemm", library])[0]["flops"])


def race(model: Model, windows: int, blas: str, llama_bench: Path | None) -> Iterator[list[str]]:
    folder = model.runnable()
    text = write_random_text(model.folder / "text.txt", windows * LENGTH)

    # A shared host's speed drifts, so sgemm is timed before and after each of Tonsor's runs.
    sgemms, rates = [sgemm_rate(blas)], []
    for _ in range(ROUNDS):
        ours, peak_mib = ask([model.tonsor, "eval", folder, "--data", text, "--json"])
        rates.append(ours["tokens_per_second"])
        sgemms.append(sgemm_rate(blas))
    sgemm, our_rate = mean(sgemms), mean(rates)
    yield [f"sgemm ({blas})", "", f"{sgemm / 1e9:.0f}", "100%", "", ""]

    def row(name: str, rate: float, peak_mib: float, whole: bool = True) -> list[str]:
        flops = rate * flops_per_token(model.config, whole)
        figures = [f"{rate:.1f}", f"{flops / 1e9:.0f}", f"{flops / sgemm:.0%}", f"{peak_mib:.0f}"]
        return [name, *figures, f"{our_rate / rate:.2f}"]

    yield row("Tonsor", our_rate, peak_mib)
    theirs, peak_mib = ask([*PEER, "transformers", folder, text, str(LENGTH)])
    if abs(ours["loss"] - theirs["loss"]) > 1e-4:  # a fast wrong answer is worth nothing
        sys.exit(f"Tonsor's loss is {ours['loss']}, and transformers' {theirs['loss']}")
    yield row("transformers", theirs["tokens_per_second"], peak_mib)
    remove(folder)
    if llama_bench and model.config["model_type"] == "llama":
        write_gguf(file := model.folder / "model.gguf", model.config)
        options = f"-p {LENGTH} -n 0 -r {windows // 2} -t {CORES} -fa 1 -o json"
        (theirs,), peak_mib = ask([llama_bench, "-m", file, *options.split()])
        yield row("llama.cpp, flash attention", theirs["avg_ts"], peak_mib, whole=False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's, built for this machine")
    parser.add_argument("--layers", type=int, help="shrink the models, for a quick try")
    parser.add_argument("--scratch", type=Path, help="needs 5 GB; default: beside the program")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(CASES)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tonsor = Path(os.environ.get("TONSOR", "build/tonsor")).resolve()
    depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    with tempfile.TemporaryDirectory(dir=arguments.scratch or tonsor.parent) as scratch:
        print(describe_machine(tonsor, Path(scratch)))
        blas = max(("torch", "numpy"), key=sgemm_rate)
        for name in arguments.names or CASES:
            case = CASES[name]
            model = Model(tonsor, Path(scratch, name), case.config | depth)
            title = f"{name.upper()}, {case.windows} windows of {LENGTH}"
            print_table(
                [title, "Tokens/s", "GFLOP/s", "Of sgemm", "Peak MiB", "Tonsor's lead"],
                race(model, case.windows, blas, arguments.llama_bench),
            )
            remove(model.folder)


if __name__ == "__main__":
    main()
