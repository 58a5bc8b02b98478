"""tonsor.h in ctypes. A test holds these structs to the header's."""

from __future__ import annotations

import ctypes
import os
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from typing import Any

FAILED = 2  # of tsr_status
SEVERITIES = ("note", "warning", "error")

Strings = POINTER(c_char_p)
FindingFn = CFUNCTYPE(None, c_void_p, c_void_p)
ProgressFn = CFUNCTYPE(None, c_void_p, c_char_p, c_uint64, c_uint64)
TextFn = CFUNCTYPE(None, c_void_p, c_char_p)
RecordFn = CFUNCTYPE(c_void_p, c_void_p)


def struct(name: str, /, **fields: Any) -> type[Any]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


class Sized(ctypes.Structure):
    """A struct that begins with its size. A field that is given None keeps its default."""

    def __init__(self, **fields: Any) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        super().__init__(size=ctypes.sizeof(self), **given)


def sized(name: str, /, **fields: Any) -> type[Any]:
    return type(name, (Sized,), {"_fields_": [("size", c_size_t), *fields.items()]})


Finding = struct(
    "tsr_finding", severity=c_int, code=c_char_p, path=c_char_p, message=c_char_p, fix=c_char_p
)
TensorInfo = struct(
    "tsr_tensor_info",
    name=c_char_p,
    dtype=c_char_p,
    rank=c_size_t,
    shape=POINTER(c_uint64),
    elements=c_uint64,
    bytes=c_uint64,
)
MemoryTensor = sized(
    "tsr_memory_tensor",
    name=c_char_p,
    dtype=c_char_p,
    rank=c_size_t,
    shape=POINTER(c_uint64),
    stride_bytes=POINTER(c_int64),
    data=c_void_p,
)
Read = sized(
    "tsr_read_options", layout=c_char_p, like=c_char_p, tokenizer=c_char_p, settings=Strings
)
Write = sized(
    "tsr_write_options",
    layout=c_char_p,
    dtype=c_char_p,
    max_shard_bytes=c_uint64,
    dry_run=c_bool,
    force=c_bool,
    no_sync=c_bool,
    checklist=c_bool,
    instruct=c_bool,
    chat_template=c_char_p,
    ranks=c_int64,
    format=c_char_p,
    group_size=c_int64,
    imatrix=c_char_p,
    pure=c_bool,
    text_only=c_bool,
)
DataSource = sized(
    "tsr_data_source", path=c_char_p, weight=c_double, next_record=RecordFn, user=c_void_p
)
Engine = sized(
    "tsr_engine_options",
    data=c_char_p,
    window_tokens=c_int64,
    samples=c_int64,
    seed=c_uint64,
    memory_bytes=c_uint64,
    scratch=c_char_p,
    precision=c_char_p,
    device=c_char_p,
    device_memory_bytes=c_uint64,
    sources=POINTER(POINTER(DataSource)),
    text_field=c_char_p,
    shuffle=c_bool,
    no_shuffle=c_bool,
)
Calibration = sized(
    "tsr_calibration_options", heal=c_bool, no_heal=c_bool, engine=POINTER(Engine), recover=c_char_p
)
Inspect = sized("tsr_inspect_options", tensors=c_bool, sparsity=c_bool)
Doctor = sized("tsr_doctor_options", deep=c_bool)
Eval = sized(
    "tsr_eval_options",
    against=c_char_p,
    tasks=Strings,
    shot_files=Strings,
    shots=c_int64,
    limit=c_int64,
    save_items=c_char_p,
    force=c_bool,
)
Generate = sized(
    "tsr_generate_options",
    prompt=c_char_p,
    max_tokens=c_int64,
    temperature=c_double,
    on_text=TextFn,
    user=c_void_p,
    chat=c_bool,
    system=c_char_p,
)
Diff = sized(
    "tsr_diff_options",
    atol=c_double,
    rtol=c_double,
    save_update=c_char_p,
    force=c_bool,
    logits=c_bool,
    engine=POINTER(Engine),
)
Patch = sized(
    "tsr_patch_options",
    update=c_char_p,
    tensors=POINTER(POINTER(MemoryTensor)),
    config=c_char_p,
    updates=POINTER(c_char_p),
)
Drop = sized(
    "tsr_drop_options",
    blocks=c_char_p,
    attn=c_char_p,
    mlp=c_char_p,
    reserved=c_char_p,
    target=c_char_p,
    compact=c_bool,
    count=c_char_p,
    method=c_char_p,
    scores=c_char_p,
    calibration=POINTER(Calibration),
    scores_report=c_char_p,
)
Prune = sized(
    "tsr_prune_options",
    sparsity=c_char_p,
    method=c_char_p,
    include=Strings,
    exclude=Strings,
    save_update=c_char_p,
    calibration=POINTER(Calibration),
)
Shear = sized(
    "tsr_shear_options",
    masks=c_bool,
    upstream_export=c_bool,
    layers=c_int64,
    heads=c_int64,
    ffn=c_int64,
    hidden=c_int64,
    kv_heads=c_int64,
    keep=c_char_p,
    parameters=c_char_p,
    calibration=POINTER(Calibration),
    learn_masks=c_bool,
    tokens=c_char_p,
    time=c_char_p,
    method=c_char_p,
    learning_rate=c_double,
    batch_tokens=c_char_p,
    reference_losses=Strings,
    experts=c_char_p,
)
Quantize = sized(
    "tsr_quantize_options",
    type=c_char_p,
    bits=c_double,
    method=c_char_p,
    save_imatrix=c_char_p,
    calibration=POINTER(Calibration),
)
Shrink = sized(
    "tsr_shrink_options",
    max_bytes=c_uint64,
    share=c_double,
    time=c_char_p,
    calibration=POINTER(Calibration),
    tasks=Strings,
    shot_files=Strings,
    shots=c_int64,
    limit=c_int64,
)
Train = sized(
    "tsr_train_options",
    tokens=c_char_p,
    time=c_char_p,
    teacher=c_char_p,
    batch_tokens=c_char_p,
    learning_rate=c_double,
    warmup=c_char_p,
    schedule=c_char_p,
    final_lr=c_char_p,
    weight_decay=c_double,
    clip=c_char_p,
    betas=c_char_p,
    reference_losses=Strings,
    fixed_mix=c_bool,
    eval_interval=c_int64,
    eval_tokens=c_char_p,
    save_interval=c_int64,
    engine=POINTER(Engine),
)
Devices = sized("tsr_devices_options", check=c_bool, device=c_char_p)

# Its symbols stay local, so the libraries that it brings cannot displace PyTorch's.
lib = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtonsor.so"), ctypes.RTLD_LOCAL)


def declare(name: str, result: Any, *parameters: Any) -> None:
    """A struct among the parameters stands for a pointer to it."""
    function = getattr(lib, name)
    function.restype = result
    function.argtypes = [POINTER(p) if issubclass(p, Sized) else p for p in parameters]


context = checkpoint = c_void_p
text = c_char_p
status = c_int

declare("tsr_version", text)
declare("tsr_context_new", context)
declare("tsr_context_free", None, context)
declare("tsr_context_set_threads", None, context, c_int)
declare("tsr_context_on_finding", None, context, FindingFn, c_void_p)
declare("tsr_context_on_progress", None, context, ProgressFn, c_void_p)
declare("tsr_context_cancel", None, context)
declare("tsr_context_finding", c_void_p, context, c_size_t)
declare("tsr_context_report", text, context)
declare("tsr_inspect", status, context, text, Read, Inspect)
declare("tsr_doctor", status, context, text, Read, Doctor)
declare("tsr_convert", status, context, text, text, Read, Write)
declare("tsr_diff", status, context, text, text, Read, Diff)
declare("tsr_patch", status, context, text, text, Read, Write, Patch)
declare("tsr_save_update", status, context, text, Write, POINTER(POINTER(MemoryTensor)))
declare("tsr_eval", status, context, text, Read, Engine, Eval)
declare("tsr_generate", status, context, text, Read, Engine, Generate)
declare("tsr_score", status, context, text, Read, Engine)
declare("tsr_drop", status, context, text, text, Read, Write, Drop)
declare("tsr_prune", status, context, text, text, Read, Write, Prune)
declare("tsr_quantize", status, context, text, text, Read, Write, Quantize)
declare("tsr_shrink", status, context, text, text, Read, Write, Shrink)
declare("tsr_shear", status, context, text, text, Read, Write, Shear)
declare("tsr_train", status, context, text, text, Read, Write, Train)
declare("tsr_devices", status, context, Devices)
declare("tsr_checkpoint_open", status, POINTER(checkpoint), context, text, Read)
declare("tsr_checkpoint_close", None, checkpoint)
declare("tsr_checkpoint_config", text, checkpoint)
declare("tsr_checkpoint_tensor", POINTER(TensorInfo), checkpoint, c_size_t)
declare(
    "tsr_checkpoint_read", status, checkpoint, context, text, text, c_uint64, c_size_t, c_void_p
)
