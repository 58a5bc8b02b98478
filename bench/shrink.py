"""Shrinks real models to the sizes of llama.cpp's mixes, prints Markdown tables of the KL
divergence and the accuracy of both, and redraws docs/shrink.svg.

Below the smallest mix there is no peer, so there `shrink` stands beside each single means that
Tonsor has. Calibration, judging and the keeping of finished rows are as in quantize_quality.py.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from measure import Words, ask
from quality import core_seconds
from quantize_plot import Point, draw
from quantize_quality import WINDOW_TOKENS, WINDOWS, Laboratory
from run import print_table

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"]
MIXES = ["Q4_K_M", "Q3_K_M", "Q2_K"]
BELOW = 0.7  # of the last mix's size
SMALLEST_TYPES = ["--dtype", "q2_k", "--pure"]
WIDTH_STEP = 256
HEADING = ["MB", "The peer's KL", "`shrink`'s", "Of the peer's", "The peer's accuracy"]
HEADING += ["`shrink`'s", "Core-seconds"]

Maker = Callable[[Path], Any]


@dataclass(frozen=True)
class Row:
    size: int
    divergence: float
    accuracy: float | None
    core_seconds: float
    shape: str


class Shrinking(Laboratory):
    def words(self, command: str, out: Path, *flags: str | int) -> Words:
        sizes = f"--seq-len {WINDOW_TOKENS} --samples {WINDOWS} --shuffle --threads 1 --no-sync"
        words: Words = [self.tonsor, command, self.model, out, *map(str, flags), *sizes.split()]
        return [*words, "--data", self.arguments.calibration, "--json"]

    def cut(self, out: Path, command: str, flags: list[str | int]) -> Any:
        return ask(self.words(command, out, *flags))[0]

    def planned(self, command: str, flags: list[str | int]) -> Any:
        """The report of a dry run, which has no `bytes` if it is refused."""
        words = self.words(command, self.kept / "planned.gguf", *flags, "--dry-run")
        return json.loads(subprocess.run(words, capture_output=True, check=False).stdout)

    def accuracy(self, model: str | Path) -> float | None:
        """Over the items of all the tasks."""
        flags = [word for task in self.arguments.task for word in ("--task", task)]
        if not flags:
            return None
        flags += ["--limit", self.arguments.limit, "--threads", "1", "--json"]
        tasks = ask([self.tonsor, "eval", model, *flags])[0]["tasks"].values()
        return float(sum(t["acc"] * t["items"] for t in tasks) / sum(t["items"] for t in tasks))

    def row(self, name: str, make: Maker, has_tasks: bool = True) -> Row:
        note = self.kept / f"{name}.json"
        if not note.exists():
            with tempfile.TemporaryDirectory(dir=self.kept) as scratch:
                out, start = Path(scratch, "out.gguf"), core_seconds()
                report = make(out)
                cost = core_seconds() - start
                shape = shape_text(report) if isinstance(report, dict) else ""
                divergence = self.judge_gguf(out, self.arguments.judged)
                accuracy = self.accuracy(out) if has_tasks else None
                note.write_text(json.dumps([out.stat().st_size, divergence, accuracy, cost, shape]))
        return Row(*json.loads(note.read_text()))

    def original(self) -> Row:
        return self.row("size of f16", lambda out: out.symlink_to(self.source().resolve()))

    def peer(self, mix: str) -> Row:
        return self.row(f"size of {mix} peer", partial(self.by_peer, mix))

    def own(self, command: str, flags: list[str | int], has_tasks: bool = True) -> Row:
        name = " ".join(["size by tonsor", command, *map(str, flags)])
        return self.row(name, partial(self.cut, command=command, flags=flags), has_tasks)


def shape_text(report: dict[str, Any]) -> str:
    before, after = report.get("shape_before", {}), report.get("shape", {})
    names = {"layers": "blocks", "ffn": "MLP channels"}
    parts = [
        f"{after[k]} of {before[k]} {names[k]}" for k in names if after.get(k) != before.get(k)
    ]
    return ", ".join(parts) or "uncut"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def beside_mixes(lab: Shrinking, points: list[Point]) -> Iterator[list[str]]:
    whole = lab.original()
    yield ["F16", f"{whole.size / 1e6:.2f}", "", "", "", percent(whole.accuracy), "", ""]
    for mix in MIXES:
        peer = lab.peer(mix)
        own = lab.own("shrink", ["--size", peer.size])
        points.append(Point(mix, peer.size / 1e6, peer.divergence, own.divergence))
        figures = f"{peer.size / 1e6:.2f} {peer.divergence:.4f} {own.divergence:.4f}"
        figures += f" **{own.divergence / peer.divergence:.2f}**"
        accuracies = [percent(peer.accuracy), percent(own.accuracy)]
        yield [mix, *figures.split(), *accuracies, f"{own.core_seconds:.0f}"]


def single_means(lab: Shrinking, size: int) -> Iterator[tuple[str, list[str | int]]]:
    """Quantising alone; and the least of each cut that fits, with the smallest named type."""
    plan = lab.planned("shrink", ["--size", size])
    whole, room = plan["shape_before"], size - (plan["bytes"] - plan["weight_bytes"])
    bits = 8000 * room // plan["parameters_before"] / 1000
    widths = range(whole["ffn"] - WIDTH_STEP, 0, -WIDTH_STEP)
    choices: list[tuple[str, list[list[str | int]]]] = [
        ("quantize", [["--bits", str(bits)]]),
        ("drop", [["--count", count, *SMALLEST_TYPES] for count in range(1, whole["layers"])]),
        ("shear", [["--ffn", width, *SMALLEST_TYPES] for width in widths]),
    ]
    for command, all_flags in choices:
        fitting = (f for f in all_flags if lab.planned(command, f).get("bytes", size + 1) <= size)
        if flags := next(fitting, None):
            yield command, flags


def below_mixes(lab: Shrinking) -> Iterator[list[str]]:
    size = int(BELOW * lab.peer(MIXES[-1]).size)
    own = lab.own("shrink", ["--size", size], has_tasks=False)
    yield [f"**`shrink`**: {own.shape}", f"{own.size / 1e6:.2f}", f"{own.divergence:.3f}", "1.00"]
    for command, flags in single_means(lab, size):
        row = lab.own(command, flags, has_tasks=False)
        figures = f"{row.size / 1e6:.2f} {row.divergence:.3f} {row.divergence / own.divergence:.2f}"
        yield [f"`{command} {' '.join(map(str, flags))}`", *figures.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="documents of C4, as JSON or JSON Lines")
    parser.add_argument("judged", type=Path, help="WikiText-2's test split, as text")
    parser.add_argument("--task", action="append", default=[], metavar="NAME=FILE")
    parser.add_argument("--limit", default="100", help="the items of each task")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--below", nargs="*", default=MODELS[::2], help="the models to take lower")
    parser.add_argument("--keep", type=Path, help="the folder for finished rows")
    parser.add_argument("--afresh", action="store_true", help="forget Tonsor's rows")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/shrink.svg")
    arguments, panels = parser.parse_args(), dict[str, list[Point]]()
    for model in arguments.models:
        lab, name = Shrinking(model, arguments), Path(model).name
        print_table([name, *HEADING], beside_mixes(lab, panels.setdefault(name, [])))
        if model in arguments.below:
            print_table([name, "MB", "KL", "Of `shrink`'s"], below_mixes(lab))
    arguments.plot.write_text(draw(panels, "llama-quantize", "tonsor shrink", "File, MB"))


if __name__ == "__main__":
    main()
