"""Calling the library.

Python handles Ctrl-C only between its own instructions, and ctypes swallows whatever a callback
raises. So a job runs on a thread of its own and hands each callback to the calling thread, which
has nothing else to do. Whatever is raised there cancels the job.
"""

from __future__ import annotations

import itertools
import json
import sys
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from . import _library as c
from ._findings import Error, Finding, announce, finding_at
from ._library import lib

Report = dict[str, Any]
Progress = Callable[[str, int, int], object]

PROGRESS_SECONDS = 0.1


class Context:
    """A tsr_context, for one call."""

    def __init__(self, threads: int | None = None) -> None:
        self._as_parameter_ = lib.tsr_context_new()
        if not self._as_parameter_:
            raise MemoryError
        weakref.finalize(self, lib.tsr_context_free, self._as_parameter_).atexit = False
        lib.tsr_context_set_threads(self, threads or 0)

    def findings(self) -> list[Finding]:
        addresses = (lib.tsr_context_finding(self, index) for index in itertools.count())
        return [finding_at(address) for address in itertools.takewhile(bool, addresses)]

    def check(self, status: int) -> None:
        if status == c.FAILED:
            raise Error([each for each in self.findings() if each.severity == "error"])


class Job(Context):
    """A call that may take long."""

    def __init__(self, threads: int | None, progress: Progress | bool | None) -> None:
        super().__init__(threads)
        self._progress = progress
        self._requests: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # None: the end
        self._replies: SimpleQueue[None] = SimpleQueue()
        self._cancelled = False
        self._next_progress = 0.0

    def relay(self, callback: Callable[..., object], *arguments: object) -> None:
        """Has the calling thread run it, and waits. The library makes one callback at a time."""
        if not self._cancelled:
            self._requests.put(lambda: callback(*arguments))
            self._replies.get()

    def run(self, call: Callable[[], int], *, announces: bool = True) -> Report:
        """`call` must own all that the library borrows, since it may outlive this frame."""
        bar = Bar()
        progress = bar if self._progress is True else self._progress
        on_finding = c.FindingFn(lambda _, address: self.relay(announce, finding_at(address)))
        on_progress = c.ProgressFn(lambda _, *state: self._relay_progress(progress, *state))
        outcome: list[int | BaseException] = []

        def work() -> None:
            try:
                if announces:
                    lib.tsr_context_on_finding(self, on_finding, None)
                if progress:
                    lib.tsr_context_on_progress(self, on_progress, None)
                outcome.append(call())
            except BaseException as error:
                outcome.append(error)
            self._requests.put(None)

        try:
            self._serve(threading.Thread(target=work, name="tonsor", daemon=False))
        finally:
            bar.clear()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        self.check(outcome[0])
        report: Report = json.loads(lib.tsr_context_report(self))
        return report

    def _serve(self, worker: threading.Thread) -> None:
        try:
            worker.start()
            while request := self._requests.get():
                request()
                self._replies.put(None)
        except BaseException:
            self._cancelled = True
            lib.tsr_context_cancel(self)
            self._replies.put(None)
            raise
        finally:
            if worker.is_alive():  # A second Ctrl-C leaves it to tidy up by itself.
                worker.join()

    def _relay_progress(self, progress: Any, task: bytes, done: int, total: int) -> None:
        now = time.monotonic()
        if done in (0, total) or now >= self._next_progress:
            self.relay(progress, task.decode(), done, total)
            self._next_progress = time.monotonic() + PROGRESS_SECONDS


class Bar:
    """What `progress=True` shows: one line on stderr."""

    CELLS = 30

    def __init__(self) -> None:
        self._line = ""

    def __call__(self, task: str, done: int, total: int) -> None:
        share = min(done / total, 1) if total else 0
        self._draw(f"{task} [{'#' * int(share * self.CELLS):{self.CELLS}}] {share:4.0%}")

    def clear(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if line != self._line:
            print(line.ljust(len(self._line)), end="\r", file=sys.stderr, flush=True)
            self._line = line
