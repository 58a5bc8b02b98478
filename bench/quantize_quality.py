"""Quantises real models with Tonsor and with its peers, prints Markdown tables of the KL
divergence, and redraws docs/quantize.svg.

All calibrate on as many tokens from across the same documents. llama-perplexity judges GGUF files,
and transformers the others. Each job runs on one core, so that other work on the machine does not
count. Finished rows are kept beside the program, and a run can be stopped and taken up again.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from measure import Words, ask, remove, timed
from quality import core_seconds
from quantize_plot import Point, draw
from run import print_table

LLAMA_CPP = Path(sys.prefix, "llama.cpp/bin")
PEER = Path(__file__).with_name("quantize_peer.py")
WINDOW_TOKENS, WINDOWS, JUDGED_WINDOWS = "256", "96", "32"
CHARACTERS_PER_WINDOW = 1200  # a little more than it takes
MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
TYPES = ["Q4_0", "Q4_K_M", "Q3_K_M", "W4A16"]
GROUP_SIZE = "64"  # 128 does not divide SmolLM2-135M's width
HEADING = ["Weights, MB", "KL", "Of the peer's", "Core-seconds"]
CODE_HEADING = ["KL on code", "Of the peer's"]


@dataclass(frozen=True)
class Row:
    weight_bytes: int
    divergence: float
    core_seconds: float
    on_code: float | None = None


def peers_text(documents: Path) -> str:
    """Evenly spaced pieces of the documents, as Tonsor draws its windows from all of them."""
    raw = documents.read_text()
    records = json.loads(raw) if raw.lstrip().startswith("[") else map(json.loads, raw.splitlines())
    text = "\n".join(record["text"] for record in records)
    starts = range(0, len(text), len(text) // int(WINDOWS))
    return "\n".join(text[start : start + CHARACTERS_PER_WINDOW] for start in starts)


class Laboratory:
    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.tonsor = Path(os.environ.get("TONSOR", "build/tonsor")).resolve()
        self.kept = (arguments.keep or self.tonsor.with_name("quantize")) / Path(model).name
        self.kept.mkdir(parents=True, exist_ok=True)
        self.text = self.kept / "calibration.txt"
        self.text.write_text(peers_text(arguments.calibration))
        for note in self.kept.glob("* tonsor*.json") if arguments.afresh else ():
            note.unlink()

    def made(self, name: str, words: Callable[[Path], Words]) -> Path:
        """A file that all rows share. The core-seconds that it took lie beside it."""
        path = self.kept / name
        if not path.with_suffix(".seconds").exists():
            remove(path)
            command = words(path)
            start = core_seconds()
            timed(command)
            path.with_suffix(".seconds").write_text(str(core_seconds() - start))
        return path

    def source(self) -> Path:
        flags = ["--dtype", "f16", "--no-sync"]
        return self.made("f16.gguf", lambda out: [self.tonsor, "convert", self.model, out, *flags])

    def llama(self, program: str, model: Path, windows: str) -> Words:
        sizes = f"-t 1 -c {WINDOW_TOKENS} -b {WINDOW_TOKENS} --chunks {windows}"
        return [LLAMA_CPP / program, "-m", model, *sizes.split()]

    def imatrix(self) -> Path:
        words = [*self.llama("llama-imatrix", self.source(), WINDOWS), "--no-ppl", "-f", self.text]
        return self.made("imatrix.gguf", lambda out: [*words, "-o", out])

    def judge_gguf(self, model: Path, text: Path) -> float:
        words = [*self.llama("llama-perplexity", self.source(), JUDGED_WINDOWS), "-f", text]
        name = "logits.bin" if text == self.arguments.judged else "code-logits.bin"
        logits = self.made(name, lambda out: [*words, "--kl-divergence-base", out])
        words = [*self.llama("llama-perplexity", model, JUDGED_WINDOWS), "--kl-divergence"]
        words += ["--kl-divergence-base", logits]
        said = subprocess.check_output(words, text=True, stderr=subprocess.STDOUT, errors="replace")
        return float(re.findall(r"Mean +KLD: +(\S+)", said)[0])

    def judge_folder(self, model: Path, text: Path) -> float:
        sizes = [str(int(JUDGED_WINDOWS) // 2), WINDOW_TOKENS]  # llama.cpp counts half of each
        words: Words = [sys.executable, PEER, "judge", self.model, model, text]
        return float(ask([*words, *sizes])[0])

    def by_tonsor(self, kind: str, method: str, out: Path) -> float:
        words: Words = [self.tonsor, "quantize", self.model, out, "--type", kind, "--json"]
        flags = f"--seq-len {WINDOW_TOKENS} --samples {WINDOWS} --threads 1 --no-sync".split()
        flags += ["--method", method] if method else []
        flags += ["--group-size", GROUP_SIZE] if kind == "W4A16" else []
        start = core_seconds()
        report, _ = ask([*words, *flags, "--data", self.arguments.calibration])
        return (core_seconds() - start) * float(1 - report["judging_seconds"] / report["seconds"])

    def by_peer(self, kind: str, out: Path) -> float:
        if kind == "W4A16":
            words: Words = [sys.executable, PEER, "gptq", self.model, out, self.text]
            return float(ask([*words, WINDOWS, WINDOW_TOKENS, GROUP_SIZE])[0])
        imatrix = self.imatrix()
        start = core_seconds()
        timed([LLAMA_CPP / "llama-quantize", "--imatrix", imatrix, self.source(), out, kind, "1"])
        return core_seconds() - start + float(imatrix.with_suffix(".seconds").read_text())

    def measure(self, kind: str, method: str | None) -> Row:
        """No method is the peer's, and an empty one Tonsor's default."""
        note = self.kept / f"{kind} {'peer' if method is None else f'tonsor {method}'.strip()}.json"
        if not note.exists():
            with tempfile.TemporaryDirectory(dir=self.kept) as scratch:
                out = Path(scratch, "out" if kind == "W4A16" else "out.gguf")
                cost = (
                    self.by_peer(kind, out) if method is None else self.by_tonsor(kind, method, out)
                )
                tensors = ask([self.tonsor, "inspect", out, "--json"])[0]
                judge = self.judge_folder if out.is_dir() else self.judge_gguf
                row = [sum(tensors["dtypes"].values()), judge(out, self.arguments.judged), cost]
                row += [judge(out, self.arguments.code)] if self.arguments.code else []
            note.write_text(json.dumps(row))
        return Row(*json.loads(note.read_text()))


def cells(name: str, row: Row, peer: Row) -> list[str]:
    figures = f"{row.weight_bytes / 1e6:.2f} {row.divergence:.4f}"
    figures += f" {row.divergence / peer.divergence:.2f} {row.core_seconds:.0f}"
    if row.on_code and peer.on_code:
        figures += f" {row.on_code:.4f} {row.on_code / peer.on_code:.2f}"
    return [name, *figures.split()]


def rows(lab: Laboratory, points: list[Point]) -> Iterator[list[str]]:
    for kind in lab.arguments.types:
        if kind == "W4A16" and "gpt2" in lab.model:  # llm-compressor passes over its Conv1D layers
            continue
        peer = lab.measure(kind, None)
        who = "llm-compressor's GPTQ" if kind == "W4A16" else "llama-quantize with an imatrix"
        yield cells(f"{kind}, {who}", peer, peer)
        own = lab.measure(kind, "")
        for method in lab.arguments.methods or (["gptq"] if kind == "W4A16" else []):
            yield cells(f"{kind}, `--method {method}`", lab.measure(kind, method), peer)
        yield cells(f"**{kind}, default**", own, peer)
        points.append(Point(kind, own.weight_bytes / 1e6, peer.divergence, own.divergence))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="documents of C4, as JSON or JSON Lines")
    parser.add_argument("judged", type=Path, help="WikiText-2's test split, as text")
    parser.add_argument("--code", type=Path, help="source code, to judge on as well")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--types", nargs="+", default=TYPES, type=str.upper)
    parser.add_argument("--methods", nargs="+", help="Tonsor's published ones to show as well")
    parser.add_argument("--keep", type=Path, help="the folder for finished rows")
    parser.add_argument("--afresh", action="store_true", help="forget Tonsor's rows")
    parser.add_argument("--plot", type=Path, default=PEER.parents[1] / "docs/quantize.svg")
    arguments, panels = parser.parse_args(), dict[str, list[Point]]()
    for model in arguments.models:
        points = panels[Path(model).name] = []
        heading = [Path(model).name, *HEADING, *(CODE_HEADING if arguments.code else [])]
        print_table(heading, rows(Laboratory(model, arguments), points))
    arguments.plot.write_text(draw({name: points for name, points in panels.items() if points}))


if __name__ == "__main__":
    main()
