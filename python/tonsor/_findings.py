"""What the library has to say, as exceptions, warnings and log records."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from . import _library as c
from ._keywords import in_keywords


class Finding(NamedTuple):
    severity: str  # "note", "warning" or "error"
    code: str  # stable; listed in docs/messages.md
    path: str  # the file concerned, or ""
    message: str
    fix: str  # the step that mends it, or ""

    def __str__(self) -> str:
        said = f"{self.path}: {self.message}" if self.path else self.message
        return f"{said}\n  fix: {self.fix}" if self.fix else said


class Error(Exception):
    """The work could not be done. `findings` holds every error, and `code` is the first one's."""

    __module__ = "tonsor"  # for tracebacks

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = list(findings)
        self.code = findings[0].code

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class TonsorWarning(UserWarning):
    """The work goes on, but its result may not be what was meant."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
        self.code = finding.code


def finding_at(address: int) -> Finding:
    found = c.Finding.from_address(address)
    message, fix = (in_keywords(text.decode()) for text in (found.message, found.fix))
    severity = c.SEVERITIES[found.severity]
    return Finding(severity, found.code.decode(), found.path.decode(), message, fix)


def announce(finding: Finding) -> None:
    """Warnings are issued and notes logged. Errors wait for the end of the call."""
    if finding.severity == "warning":
        warnings.warn(TonsorWarning(finding), stacklevel=_level_of_caller())
    elif finding.severity == "note":
        logging.getLogger("tonsor").info("%s", finding)


def _level_of_caller() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    return level
