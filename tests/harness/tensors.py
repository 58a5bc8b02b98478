"""Tensors as plain bytes, and the safetensors format."""

import json
import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Dtype(NamedTuple):
    size: int
    packed_as: str  # for the struct module; 8-bit floats are handled as their codes
    torch: str
    storage: str = ""  # torch's typed storage class, where there is one


# By Tonsor's name, which is safetensors' in lower case.
DTYPES = {
    "bool": Dtype(1, "?", "bool", "BoolStorage"),
    "u8": Dtype(1, "B", "uint8", "ByteStorage"),
    "i8": Dtype(1, "b", "int8", "CharStorage"),
    "u16": Dtype(2, "H", "uint16"),
    "i16": Dtype(2, "h", "int16", "ShortStorage"),
    "u32": Dtype(4, "I", "uint32"),
    "i32": Dtype(4, "i", "int32", "IntStorage"),
    "u64": Dtype(8, "Q", "uint64"),
    "i64": Dtype(8, "q", "int64", "LongStorage"),
    "f8_e4m3": Dtype(1, "B", "float8_e4m3fn"),
    "f8_e5m2": Dtype(1, "B", "float8_e5m2"),
    "f8_e4m3fnuz": Dtype(1, "B", "float8_e4m3fnuz"),
    "f8_e5m2fnuz": Dtype(1, "B", "float8_e5m2fnuz"),
    "f8_e8m0": Dtype(1, "B", "float8_e8m0fnu"),
    "f16": Dtype(2, "e", "float16", "HalfStorage"),
    "bf16": Dtype(2, "H", "bfloat16", "BFloat16Storage"),
    "f32": Dtype(4, "f", "float32", "FloatStorage"),
    "f64": Dtype(8, "d", "float64", "DoubleStorage"),
    "c64": Dtype(8, "Q", "complex64", "ComplexFloatStorage"),
}


def _bf16_codes(values):
    words = struct.unpack(f"<{len(values)}I", struct.pack(f"<{len(values)}f", *values))
    return [(bits + 0x7FFF + (bits >> 16 & 1)) >> 16 for bits in words]


@dataclass(frozen=True)
class Tensor:
    """Row-major and contiguous. Two are equal when they are so bit for bit."""

    dtype: str
    shape: tuple
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, values, dtype="f32", shape=None):
        values = _bf16_codes(list(values)) if dtype == "bf16" else list(values)
        data = struct.pack(f"<{len(values)}{DTYPES[dtype].packed_as}", *values)
        return cls(dtype, (len(values),) if shape is None else tuple(shape), data)

    @classmethod
    def random(cls, rng, shape, dtype="f32", mean=0.0, deviation=0.2) -> "Tensor":
        """Normal values for the usual floats; for any other dtype, random codes."""
        count = math.prod(shape)
        if dtype in ("f16", "bf16", "f32", "f64"):
            return cls.of([rng.gauss(mean, deviation) for _ in range(count)], dtype, shape)
        limit = 2 if dtype == "bool" else 256
        data = bytes(rng.randrange(limit) for _ in range(count * DTYPES[dtype].size))
        return cls(dtype, tuple(shape), data)

    @property
    def count(self):
        return math.prod(self.shape)

    @property
    def values(self):
        values = struct.unpack(f"<{self.count}{DTYPES[self.dtype].packed_as}", self.data)
        if self.dtype == "bf16":
            return Tensor(
                "f32", self.shape, Tensor.of([v << 16 for v in values], "u32").data
            ).values
        return list(values)

    def to(self, dtype):
        return Tensor.of(self.values, dtype, self.shape)

    def with_value(self, index, value):
        """A copy in which one element, counted in row-major order, is replaced."""
        values = self.values
        values[index] = value
        return Tensor.of(values, self.dtype, self.shape)

    def rows(self, indices):
        size = len(self.data) // self.shape[0]
        rows = [self.data[index * size : (index + 1) * size] for index in indices]
        return Tensor(self.dtype, (len(rows), *self.shape[1:]), b"".join(rows))


def safetensors_header(layout, metadata=None) -> tuple[bytes, int]:
    """The bytes before the data, and the data's size. `layout` maps names to (dtype, shape)."""
    header = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in layout.items():
        start, end = end, end + math.prod(shape) * DTYPES[dtype].size
        header[name] = {"dtype": dtype.upper(), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text, end


def write_safetensors(path, tensors, metadata=None):
    """Leaves the data unaligned, which readers must accept."""
    header, _ = safetensors_header({k: (v.dtype, v.shape) for k, v in tensors.items()}, metadata)
    path.write_bytes(header + b"".join(tensor.data for tensor in tensors.values()))
    return path


def write_sparse_safetensors(path, layout) -> Path:
    """Zeros of any size that take no room on disk."""
    header, size = safetensors_header(layout)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    return path


def read_safetensors_header(path) -> tuple[dict, int]:
    """The header, and the offset of the data."""
    with Path(path).open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(size)), 8 + size


def read_safetensors(path):
    """As strict as the reference reader: the tensors must tile the data exactly."""
    header, offset = read_safetensors_header(path)
    header.pop("__metadata__", None)
    data = Path(path).read_bytes()[offset:]
    tensors, position = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = entry["data_offsets"]
        tensor = Tensor(entry["dtype"].lower(), tuple(entry["shape"]), data[start:end])
        assert (start, end) == (position, position + tensor.count * DTYPES[tensor.dtype].size)
        tensors[name], position = tensor, end
    assert position == len(data)
    return tensors
