"""Running other people's tools, and asking the program what it offers."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*words, status=0, **variables):
    """Returns what the command printed, on both streams."""
    done = subprocess.run(
        [str(word) for word in words],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=900,
        check=False,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def library_folder(prefix):
    (link,) = prefix.rglob("libtonsor.so")
    return link.parent


def commands_in_help(tonsor):
    text = tonsor("--help").stdout
    names = re.findall(r"^(?:  |       tonsor )(?!tonsor)([a-z]+)", text, re.MULTILINE)
    assert {"inspect", "shear", "manpage"} <= set(names)
    return names


def options_in_help(tonsor, command):
    """Name -> what it does."""
    text = tonsor(command, "--help").stdout
    options = dict(re.findall(r"^  (--[a-z-]+)(?: [A-Z]\S*)? +(.*)", text, re.MULTILINE))
    assert "--help" in options
    return options
