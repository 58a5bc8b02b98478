"""Timing commands that write files."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

Words = Sequence[str | Path]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def timed(words: Words) -> float:
    start = time.perf_counter()
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stderr}{done.stdout}")
    return seconds


def ask(words: Words) -> tuple[Any, float]:
    """The JSON that a command prints, and its peak memory in MiB."""
    # These would keep OpenBLAS from choosing its best kernel.
    unset = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    os.sync()
    with tempfile.NamedTemporaryFile("r") as log:
        timed: Words = ["time", "-f", "%M", "-o", log.name, *words]
        done = subprocess.run(timed, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stderr}{done.stdout}")
        return json.loads(done.stdout), int(log.read()) / 1024


@dataclass
class Contender:
    """A command, and what its runs have cost so far."""

    words: Words
    output: Path | None = None
    seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0.0

    def run(self, keep: bool = False) -> None:
        os.sync()  # so that no run pays for the one before
        # GNU time measures the memory, since a child of this process would inherit its peak.
        with tempfile.NamedTemporaryFile("r") as log:
            self.seconds.append(timed(["time", "-f", "%M", "-o", log.name, *self.words]))
            self.peak_mib = max(self.peak_mib, int(log.read()) / 1024)
        if self.output and not keep:
            remove(self.output)

    @property
    def median(self) -> float:
        return median(self.seconds)


def alternate(contenders: Sequence[Contender], rounds: int) -> None:
    """Runs them in turn, so that a slow spell hits all alike. A first round warms the cache."""
    for contender in contenders:
        contender.run()
        contender.seconds.clear()
    for _ in range(rounds):
        for contender in contenders:
            contender.run()
