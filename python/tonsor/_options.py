"""From keywords, which are spelt as the command's options, to the library's structs.

ctypes would cut a string at a NUL and wrap an integer around, so each value is checked on its way.
"""

from __future__ import annotations

import ctypes
import json
import operator
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, SupportsIndex, TypedDict, Union

from . import _library as c
from ._context import Job, Progress
from ._data import Data, data_sources

Path = Union[str, os.PathLike[str]]
Layers = Union[str, SupportsIndex, Iterable[SupportsIndex]]  # "3,5,20-23", 3 or [3, 5]


class Opened(ABC):
    """A checkpoint that is open already, and can stand for its source."""

    @abstractmethod
    def _reopening(self) -> tuple[Path, dict[str, Any]]:
        """The source, and the keywords that read it as it now stands."""


Source = Union[Path, Opened]

# ---- The options that commands share ------------------------------------------------------------


class JobOptions(TypedDict, total=False):
    threads: int | None
    progress: Progress | bool | None  # True, or a function of (task, done, total)


class ReadOptions(JobOptions, total=False):
    from_: str | None
    like: Source | None
    set: Mapping[str, object] | None  # config keys that the source lacks
    tokenizer: Source | None


class FileOptions(JobOptions, total=False):
    dry_run: bool
    force: bool
    no_sync: bool


class WriteOptions(FileOptions, total=False):
    to: str | None
    dtype: object  # "bf16", torch.bfloat16, numpy.float16, ...
    max_shard_size: int | str | None  # bytes, or such as "5GB"
    mp: int | None
    checklist: bool
    instruct: bool
    chat_template: Path | None
    format: str | None
    group_size: int | None
    imatrix: Path | None
    pure: bool


class EngineOptions(ReadOptions, total=False):
    seed: int | None
    memory: int | str | None
    scratch: Path | None
    precision: object  # "f32", "bf16", torch.bfloat16, ...
    device: object  # "cpu", "cuda", "cuda:1" or a torch.device
    device_memory: int | str | None


class DataOptions(EngineOptions, total=False):
    data: Data | None  # a file, several, a dict of them and their weights, or any iterable
    text_field: str | None
    shuffle: bool | None  # None: as the command does by default
    seq_len: int | None
    samples: int | None


class ConvertOptions(ReadOptions, WriteOptions, total=False):
    text_only: bool  # write only the decoder of a multimodal model


class TrainOptions(DataOptions, WriteOptions, total=False):
    pass


class CutOptions(DataOptions, WriteOptions, total=False):
    heal: bool | None  # None: if Tonsor chooses both the cut and the method
    recover: int | str | None  # tokens to distil on, or a time such as "30min"


class Options:
    """A call's keywords, which must be among those that the TypedDict `known` lists."""

    def __init__(self, given: Mapping[str, object], known: type) -> None:
        for key in given:
            if key not in known.__annotations__:
                raise TypeError(f"unexpected keyword argument {key!r}")
        self._given: dict[str, Any] = dict(given)
        self._get = self._given.get
        self._job = Job(whole(self._get("threads"), "threads"), self._get("progress"))

    def job(self) -> Job:
        return self._job

    def source(self, source: Source) -> bytes:
        """Comes before `read`, since an open checkpoint brings the keywords that opened it."""
        if not isinstance(source, Opened):
            return required(source)
        path, keywords = source._reopening()
        settings = {**keywords.pop("set", {}), **(self._get("set") or {})}
        for key, value in keywords.items():
            if self._get(key) is None:
                self._given[key] = value
        self._given["set"] = settings
        return required(path)

    def read(self) -> Any:
        settings = self._get("set") or {}
        return c.Read(
            layout=text(self._get("from_")),
            like=other_source(self._get("like"), "like"),
            tokenizer=other_source(self._get("tokenizer"), "tokenizer"),
            settings=texts([f"{key}={json_text(value)}" for key, value in settings.items()]),
        )

    def write(self) -> Any:
        dtype = self._get("dtype")
        return c.Write(
            layout=text(self._get("to")),
            dtype=None if dtype is None else text(dtype_name(dtype)),
            max_shard_bytes=size(self._get("max_shard_size"), "max_shard_size"),
            dry_run=self._get("dry_run"),
            force=self._get("force"),
            no_sync=self._get("no_sync"),
            checklist=self._get("checklist"),
            instruct=self._get("instruct"),
            chat_template=text(self._get("chat_template")),
            ranks=whole(self._get("mp"), "mp"),
            format=text(self._get("format")),
            group_size=whole(self._get("group_size"), "group_size", range(-1, 2**31)),
            imatrix=text(self._get("imatrix")),
            pure=self._get("pure"),
            text_only=self._get("text_only"),
        )

    def engine(self) -> Any:
        data, shuffle = self._get("data"), self._get("shuffle")
        engine = c.Engine(
            sources=None if data is None else data_sources(data, self._job),
            text_field=text(self._get("text_field")),
            shuffle=shuffle,
            no_shuffle=shuffle is not None and not shuffle,
            window_tokens=whole(self._get("seq_len"), "seq_len"),
            samples=whole(self._get("samples"), "samples"),
            seed=whole(self._get("seed"), "seed", range(2**64)),
            memory_bytes=size(self._get("memory"), "memory"),
            scratch=text(self._get("scratch")),
            precision=precision_name(self._get("precision")),
            device=device_name(self._get("device")),
            device_memory_bytes=size(self._get("device_memory"), "device_memory"),
        )
        return ctypes.pointer(engine)

    def calibration(self) -> Any:
        heal = self._get("heal")
        no_heal = heal is not None and not heal
        recover = self._get("recover")
        calibration = c.Calibration(heal=heal, no_heal=no_heal, engine=self.engine())
        calibration.recover = None if recover is None else text(str(recover))
        return ctypes.pointer(calibration)


# ---- Values. None stays None, which the library takes for the default. --------------------------


def required(value: Path) -> bytes:
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError(f"embedded null byte in {value!r}")
    return encoded


def text(value: Path | None) -> bytes | None:
    return None if value is None else required(value)


def other_source(value: Source | None, name: str) -> bytes | None:
    """A second model, which the library reads as it finds it."""
    if not isinstance(value, Opened):
        return text(value)
    path, keywords = value._reopening()
    if keywords:
        raise ValueError(
            f"{name} cannot be a checkpoint that was opened with {', '.join(keywords)}, or whose "
            "config was changed; save it first"
        )
    return required(path)


def named_files(files: Mapping[str, Path] | str | Iterable[str]) -> Any:
    """From a dict, or from "NAME=FILE" as the command takes it."""
    if isinstance(files, Mapping):
        return texts(f"{name}={os.fspath(path)}" for name, path in files.items())
    return texts(files)


def texts(values: str | Iterable[Path]) -> Any:
    items = [required(value) for value in ([values] if isinstance(values, str) else values)]
    return (ctypes.c_char_p * (len(items) + 1))(*items)


def json_text(value: object) -> str:
    """Numbers that were worked out with NumPy or PyTorch count as numbers."""

    def plain(other: Any) -> object:
        return other.tolist() if hasattr(other, "tolist") else json.JSONEncoder().default(other)

    return json.dumps(value, default=plain)


def amount(value: float | str | None) -> bytes | None:
    """What the library parses by itself: 0.5, "50%", "2:4", "1.3B"."""
    return None if value is None else required(str(value))


def duration(value: float | str | timedelta | None) -> bytes | None:
    """A number counts seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return amount(value if value is None or isinstance(value, str) else f"{value}s")


def named_numbers(numbers: Mapping[str, float] | str | Iterable[str]) -> Any:
    """From a dict, or from "NAME=X" as the command takes it."""
    if isinstance(numbers, Mapping):
        return texts(f"{name}={float(number)}" for name, number in numbers.items())
    return texts(numbers)


def whole(value: SupportsIndex | None, name: str, allowed: range = range(1, 2**31)) -> int | None:
    if value is None:
        return None
    if operator.index(value) not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {value}")
    return operator.index(value)


def size(value: int | str | None, name: str) -> int | None:
    """As in transformers, "5GB" is decimal and "5GiB" binary."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(I?))?B?", value.upper())
        if not match:
            raise ValueError(f"{name} must be a size such as 500MB or 2GiB, not {value!r}")
        number, prefix, binary = match.groups()
        power = " KMGT".index(prefix or " ")
        value = int(float(number) * (1024 if binary else 1000) ** power)
    return whole(value, name, range(1, 2**63))


def size_or_share(value: float | str) -> tuple[int | None, float]:
    """Bytes, as in "4GB" or 4e9; or else a share, as in "25%" or 0.25."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(%?)", value)
        if match and match[2]:
            return None, float(match[1]) / 100
        if not match:
            return size(value, "size"), 0
        value = float(value)
    return (None, value) if 0 < value < 1 else (size(int(value), "size"), 0)


def layer_list(value: Layers | None) -> bytes | None:
    if value is None or isinstance(value, str):
        return text(value)
    numbers = value if isinstance(value, Iterable) else [value]
    return text(",".join(str(operator.index(number)) for number in numbers) or None)


def dtype_name(dtype: object) -> str:
    """Of a string, a torch.dtype, a numpy.dtype or one of NumPy's scalar types."""
    if dtype is float:  # which the library would take for C's
        return "float64"
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def precision_name(precision: object) -> bytes | None:
    if precision is None:
        return None
    name = dtype_name(precision)
    return text({"float32": "f32", "bfloat16": "bf16"}.get(name, name))


def device_name(device: object) -> bytes | None:
    return None if device is None else text(str(device))
