"""Cuts real models by the published methods and with healing, prints Markdown tables of the damage,
and redraws docs/quality.svg.

Damage is ln(perplexity / dense perplexity). Each cut runs on one core, so that other work on the
machine does not count. The cut models and their figures are kept beside the program, so a run can
be stopped and taken up again, or given more tasks; --afresh forgets them.
"""

import argparse
import json
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import ask
from quality_plot import Point, draw
from run import print_table

WINDOW_TOKENS, JUDGED_WINDOWS = "256", "64"
MODELS = {  # and three quarters of their MLP
    "openai-community/gpt2": 2304,
    "HuggingFaceTB/SmolLM2-135M": 1152,
}
HEADING = ["Damage", "Of published", "KL", "Top-1", "Core-seconds", "Peak MiB"]


@dataclass(frozen=True)
class Cut:
    name: str
    words: str
    published: str  # the flags that give the published method


CUTS = [
    Cut("50% sparse", "prune --sparsity 0.5", "--method sparsegpt"),
    Cut("2:4", "prune --sparsity 2:4", "--method sparsegpt"),
    Cut("1/5 of blocks", "drop --count 20%", "--method similarity"),
    Cut("1/4 of MLP", "shear --ffn {ffn}", "--no-heal"),
]
SHAPED = "HuggingFaceTB/SmolLM2-135M"  # GPT-2 can lose neither heads nor hidden size
SHAPES = [
    Cut("9 heads to 6", "shear --heads 6", "--no-heal"),
    Cut("Hidden size 576 to 432", "shear --hidden 432", "--no-heal"),
    Cut("75% of parameters", "shear --keep 75%", "--no-heal"),
]


def core_seconds() -> float:
    return os.times().children_user + os.times().children_system


class Laboratory:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.tonsor = Path(os.environ.get("TONSOR", "build/tonsor")).resolve()
        self.arguments, self.notes = arguments, self.tonsor.with_name("quality")
        if arguments.afresh:
            shutil.rmtree(self.notes, ignore_errors=True)
        self.notes.mkdir(exist_ok=True)

    def run(self, name: str, *words: str | Path) -> dict[str, Any]:
        """A command's report, with what it cost."""
        note = self.notes / f"{name}.json"
        if not note.exists():
            start = core_seconds()
            report, peak_mib = ask([self.tonsor, *words, "--threads", "1", "--json"])
            cost = {"core_seconds": core_seconds() - start, "peak_mib": peak_mib}
            note.write_text(json.dumps(report | cost))
        return dict(json.loads(note.read_text()))

    def accuracies(self, name: str, model: str | Path) -> list[str]:
        cells = []
        for task, path in (each.split("=", 1) for each in self.arguments.task):
            flags = ["--task", f"{task}={path}", "--limit", str(self.arguments.limit)]
            report = self.run(f"{name} {task} {self.arguments.limit}", "eval", model, *flags)
            cells.append(f"{report['tasks'][task]['acc']:.1%}")
        return cells

    def measure(self, model: str, words: str) -> dict[str, Any]:
        command, *flags = words.format(ffn=MODELS[model]).split()
        name = " ".join([Path(model).name, command, *flags])
        out, windows = self.notes / name, ["--seq-len", WINDOW_TOKENS, "--data"]
        flags += ["--no-sync", "--force", *windows, self.arguments.calibration]
        cut = self.run(name, command, model, out, *flags)
        flags = ["--against", model, "--samples", JUDGED_WINDOWS, *windows, self.arguments.judged]
        judged = self.run(f"{name} judged", "eval", out, *flags)
        return judged | {"cut": cut, "accuracies": self.accuracies(name, out)}


def damage(result: dict[str, Any]) -> float:
    return math.log(result["perplexity"] / result["base_perplexity"])


def row(name: str, result: dict[str, Any], published: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{result['perplexity']:.2f}",
        *result["accuracies"],
        f"{damage(result):.3f}",
        f"{damage(result) / damage(published):.2f}",
        f"{result['kl_divergence']:.3f}",
        f"{result['top1_agreement']:.1%}",
        f"{result['cut']['core_seconds']:.0f}",
        f"{result['cut']['peak_mib']:.0f}",
    ]


def rows(lab: Laboratory, model: str, cuts: list[Cut], points: list[Point]) -> Iterator[list[str]]:
    for cut in cuts:
        if cut.name in lab.arguments.without:
            continue
        published = lab.measure(model, f"{cut.words} {cut.published}")
        if not points:
            perplexity = published["base_perplexity"]
            points.append(Point("dense", 1, perplexity, perplexity))
            accuracies = lab.accuracies(Path(model).name, model)
            yield ["Dense", f"{perplexity:.2f}", *accuracies, *[""] * len(HEADING)]
        yield row(f"{cut.name}, `{cut.published}`", published, published)
        healed = lab.measure(model, cut.words)
        yield row(f"**{cut.name}, default**", healed, published)
        report = healed["cut"]
        size = (report["parameters"] - report.get("zeros", 0)) / report["parameters_before"]
        points.append(Point(cut.name, size, published["perplexity"], healed["perplexity"]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that a Laboratory reads."""
    parser.add_argument("calibration", help="documents of C4, as JSON or JSON Lines")
    parser.add_argument("judged", help="WikiText-2's test split, as text")
    parser.add_argument("--afresh", action="store_true")
    parser.add_argument("--task", action="append", default=[], metavar="NAME=FILE")
    parser.add_argument("--limit", type=int, default=500, help="items of each task")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    names = [cut.name for cut in CUTS + SHAPES]
    parser.add_argument("--without", action="append", default=[], choices=names)
    lab, panels = Laboratory(parser.parse_args()), dict[str, list[Point]]()
    heading = ["Perplexity", *(each.split("=")[0] for each in lab.arguments.task), *HEADING]
    for model in MODELS:
        points = panels[Path(model).name] = []
        print_table([Path(model).name, *heading], rows(lab, model, CUTS, points))
    Path(__file__).parents[1].joinpath("docs/quality.svg").write_text(draw(panels))
    heading = [column.replace("published", "unhealed") for column in heading]
    print_table([Path(SHAPED).name, *heading], rows(lab, SHAPED, SHAPES, []))


if __name__ == "__main__":
    main()
