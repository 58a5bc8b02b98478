"""Cuts real models by the published methods and with healing, prints Markdown tables of the damage,
and redraws docs/quality.svg.

Damage is ln(perplexity / dense perplexity). Each cut runs on one core, so that other work on the
machine does not count. Finished rows are kept beside the program, and a run can be stopped and
taken up again; --afresh forgets them.
"""

import argparse
import json
import math
import os
import tempfile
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
HEADING = [
    "Perplexity",
    "Damage",
    "Of published",
    "KL",
    "Top-1",
    "On C4",
    "Core-seconds",
    "Peak MiB",
]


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
        self.notes.mkdir(exist_ok=True)
        for note in self.notes.glob("*.json") if arguments.afresh else ():
            note.unlink()

    def measure(self, model: str, words: str) -> dict[str, Any]:
        command, *flags = words.format(ffn=MODELS[model]).split()
        note = self.notes / f"{' '.join([Path(model).name, command, *flags])}.json"
        if not note.exists():
            common = ["--seq-len", WINDOW_TOKENS, "--threads", "1", "--json", "--data"]
            with tempfile.TemporaryDirectory(dir=self.notes) as out:
                start = core_seconds()
                flags += ["--no-sync", *common, self.arguments.calibration]
                cut, peak_mib = ask([self.tonsor, command, model, out, *flags])
                cost = {"core_seconds": core_seconds() - start, "peak_mib": peak_mib}
                flags = ["--against", model, "--samples", JUDGED_WINDOWS, *common]
                judged, _ = ask([self.tonsor, "eval", out, *flags, self.arguments.judged])
            note.write_text(json.dumps(judged | cost | {"cut": cut}))
        return dict(json.loads(note.read_text()))


def damage(result: dict[str, Any]) -> float:
    return math.log(result["perplexity"] / result["base_perplexity"])


def row(name: str, result: dict[str, Any], published: dict[str, Any]) -> list[str]:
    cut = result["cut"]
    return [
        name,
        f"{result['perplexity']:.2f}",
        f"{damage(result):.3f}",
        f"{damage(result) / damage(published):.2f}",
        f"{result['kl_divergence']:.3f}",
        f"{result['top1_agreement']:.1%}",
        f"{math.log(cut['perplexity_after'] / cut['perplexity_before']):.3f}",
        f"{result['core_seconds']:.0f}",
        f"{result['peak_mib']:.0f}",
    ]


def rows(lab: Laboratory, model: str, cuts: list[Cut], points: list[Point]) -> Iterator[list[str]]:
    for cut in cuts:
        if cut.name in lab.arguments.without:
            continue
        published = lab.measure(model, f"{cut.words} {cut.published}")
        if not points:
            points.append(Point("dense", 1, *[published["base_perplexity"]] * 2))
            yield ["Dense", f"{published['base_perplexity']:.2f}", *[""] * (len(HEADING) - 1)]
        yield row(f"{cut.name}, `{cut.published}`", published, published)
        healed = lab.measure(model, cut.words)
        yield row(f"**{cut.name}, default**", healed, published)
        report = healed["cut"]
        size = (report["parameters"] - report.get("zeros", 0)) / report["parameters_before"]
        points.append(Point(cut.name, size, published["perplexity"], healed["perplexity"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="documents of C4, as JSON or JSON Lines")
    parser.add_argument("judged", help="WikiText-2's test split, as text")
    parser.add_argument("--afresh", action="store_true")
    names = [cut.name for cut in CUTS + SHAPES]
    parser.add_argument("--without", action="append", default=[], choices=names)
    lab, panels = Laboratory(parser.parse_args()), dict[str, list[Point]]()
    for model in MODELS:
        points = panels[Path(model).name] = []
        print_table([Path(model).name, *HEADING], rows(lab, model, CUTS, points))
    Path(__file__).parents[1].joinpath("docs/quality.svg").write_text(draw(panels))
    heading = [column.replace("published", "unhealed") for column in HEADING]
    print_table([Path(SHAPED).name, *heading], rows(lab, SHAPED, SHAPES, []))


if __name__ == "__main__":
    main()
