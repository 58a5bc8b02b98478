"""One function for each command. `tonsor COMMAND --help` explains the options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _library as c
from ._context import Report
from ._library import lib
from ._memory_tensors import Tensors, memory_tensors
from ._options import (
    ConvertOptions,
    CutOptions,
    DataOptions,
    EngineOptions,
    FileOptions,
    JobOptions,
    Layers,
    Options,
    Path,
    ReadOptions,
    Source,
    TrainOptions,
    amount,
    device_name,
    duration,
    json_text,
    layer_list,
    named_files,
    named_numbers,
    other_source,
    required,
    size_or_share,
    text,
    texts,
    whole,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _run(function: Any, given: Options, paths: list[Any], *structs: object) -> Report:
    """The first of the paths is the source."""
    job, encoded = given.job(), [given.source(paths[0]), *map(required, paths[1:])]
    return job.run(partial(function, job, *encoded, given.read(), *structs))


def inspect(
    source: Source, *, tensors: bool = False, sparsity: bool = False, **options: Unpack[ReadOptions]
) -> Report:
    """Says what a checkpoint is. Without `sparsity`, it reads headers only."""
    own = c.Inspect(tensors=tensors, sparsity=sparsity)
    return _run(lib.tsr_inspect, Options(options, ReadOptions), [source], own)


def doctor(source: Source, *, deep: bool = False, **options: Unpack[ReadOptions]) -> Report:
    """Lists all that is wrong in the report's `findings`, without raising or warning of it."""
    given = Options(options, ReadOptions)
    job = given.job()
    call = partial(lib.tsr_doctor, job, given.source(source), given.read(), c.Doctor(deep=deep))
    return job.run(call, announces=False)


def convert(source: Source, destination: Path, **options: Unpack[ConvertOptions]) -> Report:
    """Writes a checkpoint in another layout, dtype, shard size or rank count."""
    given = Options(options, ConvertOptions)
    return _run(lib.tsr_convert, given, [source, destination], given.write())


def diff(
    a: Source,
    b: Source,
    *,
    atol: float = 0,
    rtol: float = 0,
    logits: bool = False,
    save_update: Path | None = None,
    force: bool = False,
    **options: Unpack[DataOptions],
) -> Report:
    """Says in the report's `equal` whether two checkpoints hold the same model, in any layouts."""
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"atol and rtol must be 0 or more, not {atol} and {rtol}")
    given = Options(options, DataOptions)
    own = c.Diff(
        atol=atol,
        rtol=rtol,
        logits=logits,
        save_update=text(save_update),
        force=force,
        engine=given.engine(),
    )
    return _run(lib.tsr_diff, given, [other_source(a, "a"), other_source(b, "b")], own)


def patch(
    source: Source,
    destination: Path,
    update: Tensors | Path | Sequence[Path] | None = None,
    *,
    config: Mapping[str, object] | None = None,
    **options: Unpack[ConvertOptions],
) -> Report:
    """Replaces tensors by those of a dict or an update file, or merges an adapter.

    A list of files and adapters is applied in order.
    A dict's tensors are not copied unless they are on another device, and must not change during
    the call; None removes one. `config` holds the keys that change with them. With it, the tensors
    of a known family may be new or of new shapes.
    """
    given = Options(options, ConvertOptions)
    own = c.Patch(config=None if config is None else json_text(dict(config)).encode())
    if isinstance(update, Mapping):
        own.tensors = memory_tensors(update)
    elif isinstance(update, Sequence) and not isinstance(update, (str, bytes)):
        own.updates = texts(update)
    else:
        own.update = text(update)
    return _run(lib.tsr_patch, given, [source, destination], given.write(), own)


def save_update(destination: Path, tensors: Tensors, **options: Unpack[FileOptions]) -> Report:
    """Writes just these tensors, as an update for `patch`.

    The file is safetensors if `destination` ends so, and otherwise as torch.save writes it. In a
    folder, it is update_state_dict.pt.
    """
    given = Options(options, FileOptions)
    job = given.job()
    return job.run(
        partial(
            lib.tsr_save_update, job, required(destination), given.write(), memory_tensors(tensors)
        )
    )


def eval(
    source: Source,
    *,
    against: Source | None = None,
    task: Mapping[str, Path] | str | Iterable[str] = (),
    shots: int = 0,
    shots_from: Mapping[str, Path] | str | Iterable[str] = (),
    limit: int | None = None,
    save_items: Path | None = None,
    force: bool = False,
    **options: Unpack[DataOptions],
) -> Report:
    """Measures perplexity on `data` and accuracy on each `task`, alone or `against` a base.

    Tasks are a dict of names and files: {"piqa": "piqa.jsonl"}.
    """
    given = Options(options, DataOptions)
    own = c.Eval(
        against=other_source(against, "against"),
        tasks=named_files(task),
        shot_files=named_files(shots_from),
        shots=whole(shots, "shots", range(2**31)),
        limit=whole(limit, "limit"),
        save_items=text(save_items),
        force=force,
    )
    return _run(lib.tsr_eval, given, [source], given.engine(), own)


def generate(
    source: Source,
    prompt: str = "",
    *,
    chat: bool = False,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float = 0,
    on_text: Callable[[str], object] | None = None,
    **options: Unpack[EngineOptions],
) -> Report:
    """Continues a prompt or, with `chat`, replies to it.

    `on_text` gets each piece of the report's `text` as it comes.
    """
    given = Options(options, EngineOptions)
    job = given.job()
    own = c.Generate(
        prompt=text(prompt),
        max_tokens=whole(max_tokens, "max_tokens"),
        temperature=temperature,
        chat=chat,
        system=text(system),
    )
    if on_text:
        own.on_text = c.TextFn(lambda _, piece: job.relay(on_text, piece.decode()))
    return _run(lib.tsr_generate, given, [source], given.engine(), own)


def score(source: Source, **options: Unpack[DataOptions]) -> Report:
    """Measures how little each block, attention and MLP changes the residual stream."""
    given = Options(options, DataOptions)
    return _run(lib.tsr_score, given, [source], given.engine())


def drop(
    source: Source,
    destination: Path,
    *,
    blocks: Layers | None = None,
    attn: Layers | None = None,
    mlp: Layers | None = None,
    reserved: Path | None = None,
    count: int | str | None = None,
    target: str | None = None,
    method: str | None = None,
    scores: Report | Path | None = None,
    compact: bool = False,
    **options: Unpack[CutOptions],
) -> Report:
    """Removes blocks, or their attention or MLP: those listed, or a `count` that Tonsor chooses."""
    given = Options(options, CutOptions)
    own = c.Drop(
        blocks=layer_list(blocks),
        attn=layer_list(attn),
        mlp=layer_list(mlp),
        reserved=text(reserved),
        count=amount(count),
        target=text(target),
        method=text(method),
        compact=compact,
        calibration=given.calibration(),
    )
    if isinstance(scores, Mapping):  # without the times, which would differ in every run
        kept = {
            key: scores[key] for key in ("scores_version", "model", "similarity") if key in scores
        }
        own.scores_report = json_text(kept).encode()
    else:
        own.scores = text(scores)
    return _run(lib.tsr_drop, given, [source, destination], given.write(), own)


def prune(
    source: Source,
    destination: Path,
    sparsity: float | str,
    *,
    method: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    save_update: Path | None = None,
    **options: Unpack[CutOptions],
) -> Report:
    """Makes the blocks' matrices sparse: 0.5, "50%" or "2:4"."""
    given = Options(options, CutOptions)
    own = c.Prune(
        sparsity=amount(sparsity),
        method=text(method),
        include=texts(include),
        exclude=texts(exclude),
        save_update=text(save_update),
        calibration=given.calibration(),
    )
    return _run(lib.tsr_prune, given, [source, destination], given.write(), own)


def quantize(
    source: Source,
    destination: Path,
    type: str | None = None,
    *,
    bits: float | None = None,
    method: str | None = None,
    save_imatrix: Path | None = None,
    **options: Unpack[CutOptions],
) -> Report:
    """Stores the matrices in few bits, calibrated on text: "q4_k_m", "w4a16" or "fp8". With
    `bits` in place of a type, it chooses types that average no more for each weight."""
    given = Options(options, CutOptions)
    own = c.Quantize(
        type=text(type),
        bits=bits or 0,
        method=text(method),
        save_imatrix=text(save_imatrix),
        calibration=given.calibration(),
    )
    return _run(lib.tsr_quantize, given, [source, destination], given.write(), own)


def shrink(
    source: Source,
    destination: Path,
    size: float | str,
    *,
    time: float | str | timedelta | None = None,
    task: Mapping[str, Path] | str | Iterable[str] = (),
    shots: int = 0,
    shots_from: Mapping[str, Path] | str | Iterable[str] = (),
    limit: int | None = None,
    **options: Unpack[CutOptions],
) -> Report:
    """Makes the best model that fits a `size`: "4GB", or a share of the source such as "25%".
    With a `time` for the whole job, what is left of it goes to distilling."""
    given = Options(options, CutOptions)
    max_bytes, share = size_or_share(size)
    own = c.Shrink(
        max_bytes=max_bytes,
        share=share,
        time=duration(time),
        calibration=given.calibration(),
        tasks=named_files(task),
        shot_files=named_files(shots_from),
        shots=whole(shots, "shots", range(2**31)),
        limit=whole(limit, "limit"),
    )
    return _run(lib.tsr_shrink, given, [source, destination], given.write(), own)


def _rate(lr: float | None) -> float:
    if lr is not None and not lr > 0:
        raise ValueError(f"lr must be above 0, not {lr}")
    return lr or 0


def shear(
    source: Source,
    destination: Path,
    *,
    keep: float | str | None = None,
    parameters: int | str | None = None,
    layers: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    ffn: int | None = None,
    hidden: int | None = None,
    experts: float | str | None = None,
    masks: bool = False,
    upstream_export: bool = False,
    learn_masks: bool = False,
    tokens: float | str | None = None,
    time: float | str | timedelta | None = None,
    method: str | None = None,
    lr: float | None = None,
    batch_tokens: int | str | None = None,
    reference_loss: Mapping[str, float] | str | Iterable[str] = (),
    **options: Unpack[CutOptions],
) -> Report:
    """Cuts a model to a smaller shape: chosen, given, or by an LLM-Shearing run's `masks`. With
    `learn_masks`, what stays is chosen by training for so many `tokens`, or for a `time`."""
    given = Options(options, CutOptions)
    own = c.Shear(
        keep=amount(keep),
        parameters=amount(parameters),
        layers=whole(layers, "layers"),
        heads=whole(heads, "heads"),
        kv_heads=whole(kv_heads, "kv_heads"),
        ffn=whole(ffn, "ffn"),
        hidden=whole(hidden, "hidden"),
        experts=amount(experts),
        masks=masks,
        upstream_export=upstream_export,
        learn_masks=learn_masks,
        tokens=amount(tokens),
        time=duration(time),
        method=text(method),
        learning_rate=_rate(lr),
        batch_tokens=amount(batch_tokens),
        reference_losses=named_numbers(reference_loss),
        calibration=given.calibration(),
    )
    return _run(lib.tsr_shear, given, [source, destination], given.write(), own)


def train(
    source: Source,
    destination: Path,
    *,
    tokens: float | str | None = None,
    time: float | str | timedelta | None = None,
    teacher: Source | None = None,
    batch_tokens: int | str | None = None,
    lr: float | None = None,
    warmup: int | str | None = None,
    schedule: str | None = None,
    final_lr: float | str | None = None,
    weight_decay: float = 0,
    clip: float | None = None,
    betas: Sequence[float] | str | None = None,
    reference_loss: Mapping[str, float] | str | Iterable[str] = (),
    fixed_mix: bool = False,
    eval_interval: int | None = None,
    eval_tokens: int | str | None = None,
    save_interval: int | None = None,
    **options: Unpack[TrainOptions],
) -> Report:
    """Goes on training, on `data` or from a `teacher`: for so many `tokens`, such as "10M", or for
    a `time`, such as "30min" or a number of seconds."""
    given = Options(options, TrainOptions)
    own = c.Train(
        tokens=amount(tokens),
        time=duration(time),
        teacher=other_source(teacher, "teacher"),
        batch_tokens=amount(batch_tokens),
        learning_rate=_rate(lr),
        warmup=amount(warmup),
        schedule=text(schedule),
        final_lr=amount(final_lr),
        weight_decay=weight_decay,
        clip=amount(clip),
        betas=text(betas if betas is None or isinstance(betas, str) else ",".join(map(str, betas))),
        reference_losses=named_numbers(reference_loss),
        fixed_mix=fixed_mix,
        eval_interval=whole(eval_interval, "eval_interval"),
        eval_tokens=amount(eval_tokens),
        save_interval=whole(save_interval, "save_interval"),
        engine=given.engine(),
    )
    return _run(lib.tsr_train, given, [source, destination], given.write(), own)


def devices(*, check: bool = False, device: object = None, **options: Unpack[JobOptions]) -> Report:
    """Lists what can run a model. With `check`, the report says whether they `passed`."""
    job = Options(options, JobOptions).job()
    own = c.Devices(check=check, device=device_name(device))
    return job.run(partial(lib.tsr_devices, job, own))
