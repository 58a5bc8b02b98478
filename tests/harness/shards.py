"""Training shards as torch.distributed.checkpoint and DeepSpeed lay them out.

tests/interop has the real libraries write theirs; these can be bent and broken, and need neither.
"""

import io
import itertools
from collections import defaultdict

from harness.tensors import DTYPES, Tensor
from harness.torchfile import Call, Global, View, pickle_of, row_major, write_torch


class Instance(Call):
    """An object of one of the checkpoint's classes, which may serve as a key."""

    def __init__(self, kind, module="metadata", **fields):
        super().__init__(Global(f"torch.distributed.checkpoint.{module}", kind), (), fields or None)

    def __hash__(self):
        return id(self)


def size(shape):
    return Call(Global("torch", "Size"), (tuple(shape),))


def grid(*ways):
    """Cuts the first axes as torch.chunk does, into (corner, shape); late parts may be empty."""

    def cut(shape):
        axes = []
        for length, parts in zip(shape, itertools.chain(ways, itertools.repeat(1))):
            step = -(-length // parts)
            starts = [min(part * step, length) for part in range(parts)]
            axes.append([(start, min(step, length - start)) for start in starts])
        return [([a for a, _ in box], [b for _, b in box]) for box in itertools.product(*axes)]

    return cut


def _flattened(value, keys=()):
    if not isinstance(value, dict):
        return [(keys, value)]
    return [leaf for key, item in value.items() for leaf in _flattened(item, (*keys, key))]


class Dcp:
    """Box n of each tensor goes to rank n. `storage` may be changed before saving."""

    def __init__(self, state, cut=None):
        self.descriptions, self.keys, self.storage = {}, {}, []
        self.files = defaultdict(bytes)
        for keys, value in _flattened(state):
            name = ".".join(keys)
            self.keys[name] = keys
            if isinstance(value, Tensor):
                self._add_tensor(name, value, (cut or grid(2))(value.shape))
            else:
                self.descriptions[name] = Instance("BytesStorageMetadata")
                self.store(0, value, fqn=name)

    def _add_tensor(self, name, tensor, boxes):
        properties = Instance("TensorProperties")
        properties.state = (Global("torch", DTYPES[tensor.dtype].torch), None, False, None, False)
        chunks = [
            Instance("ChunkStorageMetadata", offsets=size(a), sizes=size(b)) for a, b in boxes
        ]
        self.descriptions[name] = Instance(
            "TensorStorageMetadata", properties=properties, size=size(tensor.shape), chunks=chunks
        )
        strides = row_major(tensor.shape)
        for rank, (corner, shape) in enumerate(boxes):
            start = sum(place * stride for place, stride in zip(corner, strides))
            chunk = View(tensor, start, tuple(shape), strides).contiguous()
            self.store(rank, chunk, fqn=name, offset=size(corner))

    def store(self, rank, value, **index):
        file, data = f"__{rank}_0.distcp", write_torch(io.BytesIO(), value).getvalue()
        place = {"relative_path": file, "offset": len(self.files[file]), "length": len(data)}
        self.storage.append((rank, index, place))
        self.files[file] += data

    def metadata(self, only_rank=None):
        storage = {
            Instance("MetadataIndex", **index): Instance("_StorageInfo", "filesystem", **place)
            for rank, index, place in self.storage
            if only_rank in (None, rank)
        }
        fields = {"state_dict_metadata": self.descriptions, "planner_data": self.keys}
        return pickle_of(Instance("Metadata", **fields, storage_data=storage), protocol=4)

    def save(self, folder, per_rank=False):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        for rank in range(len(self.files)) if per_rank else [None]:
            name = f"__{rank}.metadata" if per_rank else ".metadata"
            (folder / name).write_bytes(self.metadata(rank))
        return folder


def _vector(data):
    return Tensor("f32", (len(data) // 4,), data)


def _shares(data, ranks, multiple):
    """Cuts f32 values, padded to a multiple of so many, into equal shares."""
    data += bytes(-len(data) % (4 * multiple))
    step = len(data) // ranks
    return [data[rank * step : (rank + 1) * step] for rank in range(ranks)]


class Zero:
    """Matrices and vectors make two groups. `files` maps names to what will be saved in them."""

    def __init__(self, tensors, stage, ranks=3, frozen=(), shared=None):
        shared = shared or {}
        trained = {name: t for name, t in tensors.items() if name not in (*frozen, *shared)}
        groups = [{k: t for k, t in trained.items() if len(t.shape) == n} for n in (2, 1)]
        self.files = {}
        for rank in range(ranks):
            self.files[f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"] = {
                "optimizer_state_dict": self._optimizer(groups, stage, ranks, rank)
            }
        for rank in range(ranks if stage == 3 else 1):
            if stage == 3:
                module = dict.fromkeys(tensors, Tensor("bf16", (0,), b""))
                fragments = {
                    name: _vector(_shares(tensors[name].data, ranks, ranks)[rank])
                    for name in frozen
                }
            else:
                module = {k: t if k in frozen else t.to("bf16") for k, t in tensors.items()}
                fragments = {name: tensors[name] for name in frozen}
            prefix = f"zero_pp_rank_{rank}_" if stage == 3 else ""
            self.files[f"{prefix}mp_rank_00_model_states.pt"] = {
                "module": module,
                "buffer_names": [],
                "param_shapes": [{k: size(t.shape) for k, t in group.items()} for group in groups],
                "frozen_param_shapes": {name: size(tensors[name].shape) for name in frozen},
                "frozen_param_fragments": fragments,
                "shared_params": shared,
                "mp_world_size": 1,
            }

    @staticmethod
    def _optimizer(groups, stage, ranks, rank):
        groups = [[tensor.data for tensor in group.values()] for group in groups]
        if stage == 3:
            flat = [b"".join(_shares(data, ranks, ranks)[rank] for data in g) for g in groups]
            return {"partition_count": ranks, "fp32_flat_groups": [*map(_vector, flat)]}
        flat = [_shares(b"".join(group), ranks, 2 * ranks)[rank] for group in groups]
        return {
            "partition_count": [ranks] * len(groups),
            "single_partition_of_fp32_groups": [*map(_vector, flat)],
        }

    def save(self, folder, tag="global_step7", write=write_torch):
        """Returns the step's folder."""
        (folder / tag).mkdir(parents=True)
        (folder / "latest").write_text(tag)
        for name, states in self.files.items():
            write(folder / tag / name, states)
        return folder / tag
