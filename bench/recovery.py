"""Sets cuts of real models beside the same cuts with --recover, and prints a Markdown table.

It measures as quality.py does, and shares that program's finished rows.
"""

import argparse
from collections.abc import Iterator

from quality import CUTS, HEADING, Laboratory, add_arguments, row
from run import print_table

CASES = {
    "smollm2-blocks": ("HuggingFaceTB/SmolLM2-135M", "1/5 of blocks"),
    "smollm2-2:4": ("HuggingFaceTB/SmolLM2-135M", "2:4"),
    "gpt2-2:4": ("openai-community/gpt2", "2:4"),
}


def rows(lab: Laboratory) -> Iterator[list[str]]:
    for case in lab.arguments.cases:
        model, name = CASES[case]
        (cut,) = (each for each in CUTS if each.name == name)
        recovered = lab.measure(model, f"{cut.words} --recover {lab.arguments.tokens}")
        healed, title = lab.measure(model, cut.words), f"{model.split('/')[1]}, {name}"
        yield row(f"{title}, healed", healed, healed)
        yield row(f"**{title}, recovered**", recovered, healed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", default="128k")
    lab = Laboratory(parser.parse_args())
    tasks = [each.split("=")[0] for each in lab.arguments.task]
    heading = [column.replace("published", "healed") for column in HEADING]
    print_table(["", "Perplexity", *tasks, *heading], rows(lab))


if __name__ == "__main__":
    main()
