"""Checks that each folder of src/ includes only itself, the public headers and those before it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    "base",
    "kernel",
    "tensor",
    "output",
    "container",
    "model",
    "quant",
    "tokenizer",
    "data",
    "hub",
    "layout",
    "doctor",
    "edit",
    "backend",
    "solve",
    "engine",
    "eval",
    "train",
    "compress",
    "job",
    "cli",
]
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def may_include(folder: str, header: str) -> bool:
    if ".." in header:
        return False
    other = header.split("/")[0]
    if other == folder or other not in LAYERS:
        return True
    # The command shows that the public interface is enough.
    return folder != "cli" and LAYERS.index(other) < LAYERS.index(folder)


def problems(sources: Path) -> Iterator[str]:
    for path in sorted(sources.rglob("*.[ch]")):
        folder = path.relative_to(sources).parts[0]
        if folder not in LAYERS:
            yield f"{path}: give {folder} its place in {Path(__file__).name}"
            continue
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if (match := INCLUDE.match(line)) and not may_include(folder, match[1]):
                yield f"{path}:{number}: {folder}/ may not include {match[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).resolve().parent.parent / "src")) or 0)
