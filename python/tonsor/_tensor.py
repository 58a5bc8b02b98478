"""A tensor that is still on disk."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex

from ._options import dtype_name

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor as TorchTensor

# Tonsor's names, and those that PyTorch, NumPy and ml_dtypes agree on.
DTYPES = {
    "bool": "bool",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e4m3fnuz": "float8_e4m3fnuz",
    "f8_e5m2": "float8_e5m2",
    "f8_e5m2fnuz": "float8_e5m2fnuz",
    "f8_e8m0": "float8_e8m0fnu",
    "f4_e2m1_x2": "float4_e2m1fn_x2",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
OWN_NAMES = {theirs: ours for ours, theirs in DTYPES.items()} | {"fp16": "f16", "fp32": "f32"}
CAST_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "f64": 8}


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """Each of `torch`, `numpy` and `read` reads it anew, straight into the memory that it returns.

    They take a float `dtype` to cast to on the way, which also applies the scales of FP8 weights.
    An index or a slice of the first axis gives another Tensor, and reads nothing.
    """

    name: str
    dtype: str  # "f32", "bf16", "f8_e4m3", "i64", ...
    shape: tuple[int, ...]
    nbytes: int
    # Takes a name, a dtype, the first element, their count and the address to put them at.
    _fill: Callable[[str, str, int, int, int], None] = dataclasses.field(repr=False)
    _first: int = dataclasses.field(default=0, repr=False)

    def torch(self, dtype: object = None) -> TorchTensor:
        """As a PyTorch tensor on the CPU."""
        import torch

        name = self._choose(dtype)
        kind = getattr(torch, DTYPES.get(name, ""), None)
        if kind is None:
            raise TypeError(self._lacking("this PyTorch", name))
        tensor = torch.empty(self.shape, dtype=kind, device="cpu")
        self._read_into(tensor.data_ptr(), name)
        return tensor

    def numpy(self, dtype: object = None) -> NDArray[Any]:
        """As a NumPy array. NumPy has bf16 and FP8 only where ml_dtypes is installed."""
        import numpy

        name = self._choose(dtype)
        try:
            if name.startswith(("bf16", "f8_")):
                import ml_dtypes  # noqa: F401 - it teaches NumPy these names
            kind = numpy.dtype(DTYPES[name])
        except (ImportError, KeyError, TypeError):
            raise TypeError(self._lacking("NumPy without ml_dtypes", name)) from None
        array = numpy.empty(self.shape, kind)
        self._read_into(array.ctypes.data, name)
        return array

    def read(self, dtype: object = None) -> bytearray:
        """As bytes, row-major and little-endian."""
        name = self._choose(dtype)
        count = math.prod(self.shape)
        buffer = bytearray(self.nbytes if name == self.dtype else count * CAST_BYTES[name])
        self._read_into(address_of(buffer), name)
        return buffer

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        is_ours = dtype is not None and OWN_NAMES.get(dtype_name(dtype)) in CAST_BYTES
        is_float = self.dtype.startswith(("f", "bf"))
        return self.numpy(dtype if is_ours and is_float else None)  # NumPy makes other casts

    def __getitem__(self, rows: SupportsIndex | slice) -> Tensor:
        if not self.shape:
            raise IndexError(f"{self.name} has no axes")
        if not isinstance(rows, slice) and not hasattr(rows, "__index__"):
            raise IndexError(
                "only a row or a slice of rows can be read; index .torch() or .numpy()"
            )
        every, rest = range(self.shape[0]), self.shape[1:]
        if isinstance(rows, slice):
            chosen = every[rows]
            if chosen.step != 1:
                raise IndexError("only consecutive rows can be read")
            start, count, shape = chosen.start, len(chosen), (len(chosen), *rest)
        elif -len(every) <= operator.index(rows) < len(every):
            start, count, shape = every[operator.index(rows)], 1, rest
        else:
            raise IndexError(f"{self.name} has {len(every)} rows, so there is no row {rows}")
        return dataclasses.replace(
            self,
            shape=shape,
            nbytes=count and count * self.nbytes // len(every),
            _first=self._first + start * math.prod(rest),
        )

    def _choose(self, dtype: object) -> str:
        name = self.dtype if dtype is None else dtype_name(dtype)
        name = OWN_NAMES.get(name, name)
        if name != self.dtype and name not in CAST_BYTES:
            raise TypeError(f"a tensor can be cast to {', '.join(CAST_BYTES)}, but not to {name}")
        return name

    def _read_into(self, address: int, dtype: str) -> None:
        self._fill(self.name, dtype, self._first, math.prod(self.shape), address)

    def _lacking(self, library: str, dtype: str) -> str:
        return f"{library} has no {dtype} for {self.name}; pass dtype='f32', or use read()"


def address_of(buffer: bytearray) -> int:
    return ctypes.addressof((ctypes.c_char * len(buffer)).from_buffer(buffer))
