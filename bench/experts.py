"""Trains small mixtures of experts, halves their experts by the published methods and by the
default, and prints a Markdown table of the damage.

Damage is ln(perplexity / the whole model's perplexity). The models are kept beside the program.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experts_models import SHAPES, train
from measure import ask
from run import print_table

TONSOR = Path(os.environ.get("TONSOR", "build/tonsor")).resolve()
CUTS = ["--method reap", "--method expert-drop", "--no-heal", "--method reap --heal", ""]
CUTS += ["--recover 128k"]
JUDGED, JUDGED_WINDOWS = ["wikitext.txt", "c4.txt"], "128"


def split_texts(c4: Path, wikitext: Path, folder: Path) -> list[str]:
    """The last tenth of each is for judging. Returns the rest, of which C4's is to calibrate on."""
    documents = "\n".join(each["text"] for each in json.loads(c4.read_text()))
    rest = []
    for name, text in zip(JUDGED, [wikitext.read_text(), documents], strict=True):
        end = len(text) * 9 // 10
        (folder / name).write_text(text[end:])
        rest.append(text[:end])
    (folder / "calibration.txt").write_text(rest[1])
    return rest


def run(*words: str | Path) -> Any:
    return ask([TONSOR, *words, "--threads", "1", "--json"])[0]


def judge(model: Path, text: Path, *flags: str | Path) -> Any:
    return run("eval", model, "--data", text, "--samples", JUDGED_WINDOWS, *flags)


def measure(model: Path, flags: list[str]) -> list[float]:
    """The damage and the KL divergence, on each text in turn."""
    cut, figures = model.with_name("cut"), []
    run("shear", model, cut, *flags, "--data", model.with_name("calibration.txt"), "--force")
    for name in JUDGED:
        report = judge(cut, model.with_name(name), "--against", model)
        damage = math.log(report["perplexity"] / report["base_perplexity"])
        figures += [damage, report["kl_divergence"]]
    return figures


def rows(model: Path) -> Iterator[list[str]]:
    """The last keeps all the experts, and halves their width instead."""
    reap: list[float] = []
    narrower = f"--ffn {SHAPES[model.name]['moe_intermediate_size'] // 2}"
    for cut in [*(f"--experts 50% {each}".strip() for each in CUTS), narrower]:
        figures = measure(model, cut.split())
        reap = reap or figures
        cells = [f"{a:.3f} ({a / b:.2f})" for a, b in zip(figures, reap, strict=True)]
        yield [f"`{cut}`", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("c4", type=Path, help="documents of C4, as JSON")
    parser.add_argument("wikitext", type=Path, help="WikiText-2's test split, as text")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=1500, help="of training")
    arguments, folder = parser.parse_args(), TONSOR.with_name("experts")
    folder.mkdir(exist_ok=True)
    texts = split_texts(arguments.c4, arguments.wikitext, folder)
    for name in arguments.models:
        if not (folder / name / "tokenizer.json").exists():
            train(name, texts, arguments.steps, folder / name)
        for text in JUDGED:
            print(f"Perplexity on {text}: {judge(folder / name, folder / text)['perplexity']:.1f}")
        heading = [name, "Damage, WikiText-2", "KL", "Damage, C4", "KL"]
        print_table(heading, rows(folder / name))


if __name__ == "__main__":
    main()
