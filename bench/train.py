"""Times `tonsor train` against PyTorch with fused AdamW, and prints a Markdown table.

Both train every weight of one model on the same windows of random tokens, in the same precision,
on every core. A rate is of the steps alone: all of Tonsor's, and all but PyTorch's first, in which
it allocates. Peak memory is the whole process's.
"""

import argparse
import json
import math
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import Words, ask, remove
from run import describe_machine, print_table

PEER: Words = [sys.executable, Path(__file__).with_name("train_peer.py")]
RATE = "1e-4"
FIRST_TOKENS = 16384  # Tonsor takes at least so many in order, before any that it holds out.


def race(tonsor: Path, scratch: Path, given: argparse.Namespace) -> Iterator[list[str]]:
    vocab = ask([tonsor, "inspect", given.model, "--json"])[0]["config"]["vocab_size"]
    ids = random.Random(0).choices(range(vocab), k=2 * FIRST_TOKENS)
    (data := scratch / "ids.json").write_text(json.dumps({"input_ids": ids}))
    batch = given.windows * given.seq_len
    options = f"--tokens {given.steps * batch} --batch-tokens {batch} --seq-len {given.seq_len}"
    options += f" --lr {RATE} --warmup 0 --schedule constant --precision {given.precision}"
    options += f" --no-shuffle --eval-tokens {given.seq_len} --save-interval {given.steps}"
    train: Words = [tonsor, "train", given.model, scratch / "out", "--data", data, "--json"]

    sizes = map(str, (given.steps, given.windows, given.seq_len))
    theirs, their_mib = ask([*PEER, given.model, data, given.precision, RATE, *sizes])

    def row(name: str, rate: float, peak_mib: float) -> list[str]:
        lead = rate / theirs["tokens_per_second"]
        return [
            name,
            f"{rate:.1f}",
            f"{lead:.2f}",
            f"{peak_mib:.0f}",
            f"{peak_mib / their_mib:.2f}",
        ]

    yield row("PyTorch, fused AdamW", theirs["tokens_per_second"], their_mib)
    for name, memory in (
        ("Tonsor", []),
        (f"`--memory {given.memory}`", ["--memory", given.memory]),
    ):
        ours, peak_mib = ask([*train, *options.split(), *memory])
        remove(scratch / "out")
        losses, tolerance = ours["curve"]["losses"], 1e-3 if given.precision == "f32" else 2e-2
        for found, wanted in zip(losses, theirs["losses"], strict=True):
            if not math.isclose(found, wanted, rel_tol=tolerance):
                sys.exit(f"Tonsor's losses are {losses}, and PyTorch's {theirs['losses']}")
        yield row(name, ours["tokens_per_second"], peak_mib)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--windows", type=int, default=2, help="in a step")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--memory", default="512MB", help="for the last row")
    parser.add_argument("--scratch", type=Path, help="needs 4 GB; default: beside the program")
    given = parser.parse_args()
    if given.steps < 2 or given.steps * given.windows * given.seq_len > FIRST_TOKENS:
        parser.error(f"it takes two steps or more, and {FIRST_TOKENS} tokens at most")
    return given


def main() -> None:
    given = parse_arguments()
    tonsor = Path(os.environ.get("TONSOR", "build/tonsor")).resolve()
    with tempfile.TemporaryDirectory(dir=given.scratch or tonsor.parent) as scratch:
        print(describe_machine(tonsor, Path(scratch)))
        title = f"{given.steps} steps of {given.windows} x {given.seq_len} in {given.precision}"
        print_table(
            [title, "Tokens/s", "Of PyTorch's", "Peak MiB", "Of PyTorch's"],
            race(tonsor, Path(scratch), given),
        )


if __name__ == "__main__":
    main()
