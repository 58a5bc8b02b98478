"""What people bring from the field: checkpoints that must simply open, and broken ones, of which
doctor, inspect and convert must all give the same account."""

import bz2
import gzip
import json
import lzma
import os
import random
import shutil
import tarfile
import zipfile

import pytest

from harness.doctor import LFS_POINTER, Encoder, edit_json, finding, healthy, sentencepiece
from harness.llama import PACKED, Llama, read_config, read_weights
from harness.program import codes, findings, snapshot
from harness.tensors import Tensor, write_safetensors
from harness.torchfile import read_torch, write_legacy_torch, write_torch

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]


@pytest.fixture
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("outputs") / "out"


@pytest.fixture
def opens(tonsor, llama, out):
    """Checks that a source converts to exactly the test's Llama. Returns doctor's report."""

    def check(source, *flags):
        tonsor("inspect", source, *flags)
        tonsor("convert", source, out, "--force", *flags)
        assert read_weights(out) == llama.tensors
        return tonsor.json("doctor", source, "--deep", *flags)

    return check


@pytest.fixture
def broken(tonsor, out):
    """Checks that all three commands give one and the same error, and that nothing is written."""

    def check(source, code, *words):
        error = finding(tonsor.json("doctor", source, status=1), "error", code, *words)
        assert error in findings(tonsor.json("inspect", source, status=2), "error")
        assert error in findings(tonsor.json("convert", source, out, status=2), "error")
        assert not snapshot(out.parent)
        return error

    return check


@pytest.fixture
def sharded(llama, tmp_path):
    return llama.save(tmp_path / "sharded", shards=3)


@pytest.fixture
def meta(tonsor, llama, tmp_path):
    """Two ranks as Meta would have written them, with nothing of Tonsor's embedded."""
    source, folder = llama.save(tmp_path / "source"), tmp_path / "download/7B"
    tonsor("convert", source, folder, "--to", "meta", "--mp", 2)
    shutil.rmtree(source)
    for rank in folder.glob("*.pth"):
        write_torch(rank, read_torch(rank))
    return folder


def split_into_parts(meta):
    for rank in list(meta.glob("*.pth")):
        items = list(read_torch(rank).items())
        rank.unlink()
        rank.with_suffix("").mkdir()
        for n in (1, 2, 3):
            part = rank.with_suffix("") / f"consolidated-0000{n}-of-00003.pth"
            write_torch(part, dict(items[n - 1 :: 3]))


# ---- Ordinary checkpoints


@pytest.mark.parametrize("given", ["", "..", INDEX, SHARDS[1], "config.json", "README.md"])
def test_any_path_at_or_near_the_model(opens, sharded, given):
    (sharded / "README.md").write_text("A model.\n")
    opens(sharded / given)


def test_a_folder_with_a_files_name(opens, llama, tmp_path):
    llama.save(tmp_path / "download/model.safetensors")
    opens(tmp_path / "download/model.safetensors")
    opens(tmp_path / "download")


def test_a_file_that_is_not_there_but_its_folders_model_is(tonsor, sharded):
    error = tonsor.refuses("inspect", sharded / "pytorch_model.bin", code="not-found")
    assert error["fix"].endswith(str(sharded))


def test_metas_files_under_original(tonsor, opens, llama, meta, tmp_path, out):
    top = llama.save(tmp_path / "top")
    meta.rename(top / "original")
    assert [model["layout"] for model in opens(top)["models"]] == ["hf", "meta"]
    assert not (out / "original").exists()
    finding(tonsor.json("inspect", top), "note", "several-models", "original")
    assert tonsor.json("inspect", top, "--from", "meta")["layout"] == "meta"


@pytest.mark.parametrize("form", ["parts", "unzipped", "unzipped in place"])
def test_ranks_that_are_folders(tonsor, opens, meta, tmp_path, form):
    if form == "parts":
        split_into_parts(meta)
    for rank in list(meta.glob("*.pth")):
        with zipfile.ZipFile(rank) as archive:
            archive.extractall(tmp_path / "x")
        rank.unlink()
        if form == "unzipped":
            (tmp_path / "x").rename(rank)
        else:
            (tmp_path / "x/archive").rename(rank.with_suffix(""))
    finding(opens(meta), "warning", "rank-folders", "no checkpoint files found", "--to meta")
    said = tonsor("convert", meta, tmp_path / "mended", "--to", "meta").stderr
    assert ("[rank-folders]" in said, "tonsor convert" in said) == (True, False)
    healthy(tonsor, tmp_path / "mended")


def test_both_formats(tonsor, opens, llama, folder):
    llama.save(folder, "bin", shards=2)
    finding(opens(folder), "note", "several-models", "reading model.safetensors")
    healthy(tonsor, folder)


@pytest.mark.parametrize("keys", ["state model", "state_dict", "model", "module", "model module"])
@pytest.mark.parametrize("prefix", ["", "module._orig_mod.", "_orig_mod.module.module.", "model."])
def test_wrapped_weights_beside_optimizer_state(opens, llama, folder, keys, prefix):
    saved = {
        prefix + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor
        for name, tensor in llama.tensors.items()
    }
    moments = {"state": {0: {"exp_avg": Tensor.of([float("nan")] * 9)}}, "param_groups": []}
    for key in reversed(keys.split()):
        saved = {"optimizer": moments, key: saved, "step": 7}
    (folder / "model.safetensors").unlink()
    opens(write_torch(folder / "last.ckpt", saved))


@pytest.mark.parametrize("stored", ["once", "as the head", "twice"])
def test_ties_are_kept(tonsor, tmp_path, out, stored):
    llama = Llama(tied=True)
    tensors = llama.tensors if stored == "once" else llama.state_dict()
    if stored == "as the head":
        del tensors["model.embed_tokens.weight"]
    write_safetensors(llama.save(tmp_path / "tied") / "model.safetensors", tensors)
    healthy(tonsor, tmp_path / "tied")
    tonsor("convert", tmp_path / "tied", out)
    assert read_weights(out) == llama.tensors
    assert read_config(out)["tie_word_embeddings"]


def test_variants(tonsor, opens, folder, sharded):
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    index = (sharded / INDEX).read_text().replace('"model-', '"model.fp16-')
    (sharded / INDEX).unlink()
    (sharded / "model.safetensors.index.fp16.json").write_text(index)
    for name in SHARDS:
        (sharded / name).rename(sharded / name.replace("model", "model.fp16"))
    for source in (folder, sharded):
        finding(opens(source), "note", "odd-name", "variant")
        assert len(healthy(tonsor, source)["models"]) == 1


@pytest.mark.parametrize("total", [2, 3])
def test_shards_numbered_from_zero(opens, sharded, total):
    (sharded / INDEX).unlink()
    for number, name in enumerate(SHARDS):
        (sharded / name).rename(sharded / f"model-0000{number}-of-0000{total}.safetensors")
    opens(sharded)


def test_llama_2s_download(tonsor, opens, meta, out):
    edit_json(meta / "params.json", vocab_size=-1)
    (meta.parent / "tokenizer.model").write_bytes(sentencepiece(90))
    opens(meta.parent)
    assert (out / "tokenizer.model").read_bytes() == sentencepiece(90)
    healthy(tonsor, meta)


def test_awkward_names_and_files(opens, llama, tmp_path):
    real = llama.save(tmp_path / "blobs", shards=3)
    for name in ("config.json", INDEX):
        text = (real / name).read_text().replace("\n", "\r\n")
        (real / name).write_bytes(text.encode("utf-8-sig"))
    folder = tmp_path / "mod\u00e8le [v2] (1)*"
    folder.mkdir()
    for path in real.iterdir():
        (folder / path.name).symlink_to(path)
        (folder / f"._{path.name}").write_bytes(b"\0\5\26\7")
    folder.chmod(0o555)
    assert codes(opens(folder), "warning") == ["byte-order-mark"] * 2
    folder.chmod(0o755)


# ---- Weights that are not there


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (LFS_POINTER, "git lfs pull"),
        (b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"\n<!DOCTYPE html><title>403</title>" + b" " * 900, "HTML"),
        (b'{"error": "Access to model is restricted"}', "restricted"),
        (b'{"error": "Access denied", "detail": "' + b"no " * 300 + b'"}', "denied"),
        (b"Entry not found", "Entry not found"),
        (b"../../blobs/" + b"ab" * 32, "link"),
        (b"", "empty"),
        (bytes(4096), "zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_were_never_downloaded(broken, sharded, meta, content, says):
    for path in (sharded / SHARDS[1], meta / "consolidated.01.pth"):
        path.write_bytes(content)
        assert broken(path.parent, "not-downloaded", path.name, "never downloaded", says)["fix"]


def test_unfinished_downloads(broken, folder, sharded, meta):
    for path in (folder / "model.safetensors", sharded / SHARDS[2]):
        partial = path.rename(f"{path}.incomplete")
        for source in (path.parent, partial):
            broken(source, "not-downloaded", path.name, "never downloaded", "again")
    (folder / "model.safetensors.incomplete").unlink()
    (folder / "training_args.bin").write_bytes(b"x")
    broken(folder, "not-downloaded", "never downloaded")
    (meta / "consolidated.00.pth").unlink()
    (meta / "consolidated.00.pth").symlink_to("../blobs/gone")
    broken(meta, "not-downloaded", "consolidated.00.pth", "../blobs/gone")


@pytest.mark.parametrize("write", [write_safetensors, write_torch, write_legacy_torch])
def test_a_file_of_the_wrong_length(broken, llama, tmp_path, write):
    path = write(tmp_path / "weights", llama.tensors)
    whole = path.read_bytes()
    for extra in (b"x" * 123, bytes(123), whole):
        path.write_bytes(whole + extra)
        broken(path, "too-long", path, f"by {len(extra)} bytes")
    path.write_bytes(whole[:-123])
    broken(path, "truncated", path, *([] if write is write_torch else ["123 bytes"]))
    for length in (3, 8, 40):
        path.write_bytes(whole[:length])
        broken(path, "truncated", path)


def test_a_damaged_safetensors_header_is_not_taken_for_another_format(broken, tmp_path):
    for length in (0x108, 0x180, 0x5D):
        (tmp_path / "x.safetensors").write_bytes(length.to_bytes(8, "little") + b"\xaa" * 900)
        broken(tmp_path, "corrupt", "header")


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("name", SHARDS)
def test_a_missing_shard(broken, tmp_path, name, indexed):
    folder = Encoder().save(tmp_path / "bert", shards=3)
    (folder / name).unlink()
    if not indexed:
        (folder / INDEX).unlink()
    for source in (folder, next(folder.glob("*.safetensors"))):
        broken(source, "missing-file", name)


@pytest.mark.parametrize("name", ["consolidated.00.pth", "consolidated.01.pth"])
def test_a_missing_rank(broken, meta, name):
    (meta / name).unlink()
    broken(meta, "missing-file", name)


def test_a_missing_part(broken, meta):
    split_into_parts(meta)
    (meta / "consolidated.01/consolidated-00003-of-00003.pth").unlink()
    broken(meta, "missing-file", "consolidated.01/consolidated-00003-of-00003.pth")


def test_missing_scales(tonsor, broken, folder, tmp_path):
    tonsor("convert", folder, tmp_path / "fp8", "--to", "meta", "--mp", 2, "--dtype", "fp8")
    (tmp_path / "fp8/fp8_scales_1.pt").unlink()
    broken(tmp_path / "fp8", "no-scales", "fp8_scales_1.pt", "plain cast")


# ---- Two saves in one folder


def test_an_index_from_an_earlier_save(broken, opens, llama, sharded):
    old = (sharded / INDEX).read_text()
    for name in SHARDS:
        (sharded / name).unlink()
    (llama.save(sharded, shards=2) / INDEX).write_text(old)
    broken(sharded, "stale-files", SHARDS[0], "00001-of-00002.safetensors looks current")
    opens(sharded / "model-00001-of-00002.safetensors")


def test_an_index_beside_a_newer_single_file(tonsor, opens, llama, sharded):
    for name in SHARDS:
        (sharded / name).unlink()
    finding(opens(llama.save(sharded)), "warning", "stale-files", INDEX, "looks current")


def test_an_index_that_leaves_out_a_shard(tonsor, tmp_path):
    model = Encoder(layers=1)
    model.tensors |= {f"pooler.{n}": Tensor.of([1.0]) for n in range(3)}
    folder = model.save(tmp_path / "bert", shards=3)
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map={k: v for k, v in listed.items() if v != SHARDS[2]})
    finding(tonsor.json("inspect", folder), "warning", "stale-files", SHARDS[2])


@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_a_stale_single_file_beside_newer_shards(broken, opens, llama, tmp_path, form):
    folder = Llama(seed=1).save(tmp_path / "llama", form)
    (single,) = folder.glob(f"*.{form}")
    os.utime(single, (1000, 1000))
    (index,) = llama.save(folder, form, shards=2).glob("*.index.json")
    broken(folder, "stale-files", f"would take {single.name}", f"{index.name} is newer")
    opens(index)


def test_a_stale_single_file_beside_some_newer_shards(tonsor, llama, folder):
    os.utime(folder / "model.safetensors", (1000, 1000))
    (llama.save(folder, shards=3) / SHARDS[2]).unlink()
    finding(tonsor.json("inspect", folder), "warning", "stale-files", "newer", "not all")
    finding(tonsor.json("doctor", folder, status=1), "error", "missing-file", SHARDS[2])


# ---- The config and the tensors


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"num_attention_heads": 12, "head_dim": 8}, ("num_attention_heads is 12", "say 6")),
        ({"num_attention_heads": 12}, ("num_attention_heads", 12, "num_attention_heads=6")),
        ({"num_key_value_heads": 6}, ("num_key_value_heads is 6", "say 2")),
        ({"hidden_size": 96}, ("hidden_size is 96", "say 48")),
        ({"intermediate_size": 64}, ("intermediate_size is 64", "say 56")),
        ({"vocab_size": 99}, ("vocab_size is 99", "say 100")),
        ({"num_hidden_layers": 2}, ("num_hidden_layers is 2", "have 3")),
        ({"num_hidden_layers": 4}, ("num_hidden_layers is 4", "have 3")),
        ({"layer_types": ["full_attention"] * 4}, ("layer_types has 4", "is 3")),
        ({"text_config": {"num_hidden_layers": 2, "layer_types": [""]}}, ("has 1", "is 2")),
    ],
)
def test_a_config_that_disagrees(broken, folder, change, says):
    edit_json(folder / "config.json", **change)
    broken(folder, "config-mismatch", *says)


@pytest.mark.parametrize(
    ("old", "new", "code", "says"),
    [
        ('"\n}', '",\n}', "bad-json", "comma"),
        ("{", "// mine\n{", "bad-json", "comment"),
        ("{", "<html>", "bad-json", "web page"),
        ("false", '"false"', "bad-config", "without quotes"),
        (": 48", ': "48"', "bad-config", "hidden_size"),
    ],
)
def test_a_config_edited_by_hand(broken, folder, old, new, code, says):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))
    broken(folder, code, says)


def test_a_class_that_holds_a_whole_model_keeps_its_names(opens, llama, tmp_path):
    llama.config["model_type"] = "shieldgemma2"
    llama.tensors = {f"model.{name}": tensor for name, tensor in llama.tensors.items()}
    assert codes(opens(llama.save(tmp_path / "shield")), "warning") == []


def test_widths_that_differ_by_layer(broken, llama, tmp_path):
    llama.tensors[UP] = llama.tensors[UP].rows(range(40))
    broken(llama.save(tmp_path / "llama"), "shape-mismatch", "intermediate_size is 56", UP, 40)


@pytest.mark.parametrize("name", ["lm_head.weight", UP, "model.norm.weight"])
def test_a_missing_tensor(broken, llama, tmp_path, name):
    del llama.tensors[name]
    broken(llama.save(tmp_path / "llama"), "missing-tensor", name, "random")


@pytest.mark.parametrize(("layers", "layer"), [(2, 0), (2, 1), (4, 0), (4, 2), (4, 3)])
def test_a_missing_tensor_in_a_family_without_a_table(tonsor, broken, tmp_path, layers, layer):
    model, name = Encoder(layers), f"bert.encoder.layer.{layer}.output.dense.weight"
    healthy(tonsor, model.save(tmp_path / "bert"))
    del model.tensors[name]
    broken(model.save(tmp_path / "bert"), "missing-tensor", name, "random")


@pytest.mark.parametrize(
    ("key", "said", "found"),
    [
        ("num_hidden_layers", 2, 3),
        ("num_hidden_layers", 4, 3),
        ("hidden_size", 16, 8),
        ("intermediate_size", 16, 12),
        ("vocab_size", 21, 20),
    ],
)
def test_a_wrong_config_in_a_family_without_a_table(tonsor, broken, tmp_path, key, said, found):
    folder = Encoder(**{key: said}).save(tmp_path / "bert")
    broken(folder, "config-mismatch", f"{key} is {said}", f"{key}={found}")
    healthy(tonsor, folder, "--set", f"{key}={found}")


def test_an_unheard_of_family_may_have_unequal_layers(tonsor, tmp_path):
    model, layer = Encoder(4, model_type="hybrid"), "bert.encoder.layer."
    del model.tensors[f"{layer}0.output.LayerNorm.weight"]
    healthy(tonsor, model.save(tmp_path / "a"))
    mixer = model.tensors.pop(f"{layer}2.attention.self.query.weight")
    report = tonsor.json("doctor", model.save(tmp_path / "b"))
    finding(report, "warning", "missing-tensor", f"{layer}2.attention.self.query.weight")
    model.tensors[f"{layer}2.mixer.weight"] = mixer
    healthy(tonsor, model.save(tmp_path / "c"))


def test_an_untied_config_with_no_head_in_a_family_without_a_table(broken, llama, tmp_path):
    llama.config["model_type"] = "olmo2"
    del llama.tensors["lm_head.weight"]
    broken(llama.save(tmp_path / "olmo"), "missing-tensor", "lm_head", "random")


# ---- What is no whole model


def lora(prefix="base_model.model."):
    module = prefix + UP.removesuffix(".weight")
    shapes = {"lora_A": (2, 48), "lora_B": (56, 2)}
    return {f"{module}.{k}.weight": Tensor.random(random.Random(0), s) for k, s in shapes.items()}


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "model.safetensors", "lora.bin"])
def test_an_adapter(broken, tmp_path, name):
    (write_torch if name.endswith(".bin") else write_safetensors)(tmp_path / name, lora())
    config = {"peft_type": "LORA", "base_model_name_or_path": "acme/base"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    for source in (tmp_path, tmp_path / name):
        broken(source, "adapter", "LoRA", "tonsor patch acme/base")


def test_an_adapter_that_lost_its_config(tonsor, broken, folder, tmp_path):
    write_safetensors(folder / "model.safetensors", lora())
    broken(folder, "adapter", "LoRA", "tonsor patch BASE")
    report = tonsor.json("inspect", write_safetensors(tmp_path / "x.safetensors", lora()))
    finding(report, "warning", "adapter", "tonsor patch BASE")


def test_a_model_saved_with_its_adapter_unmerged(broken, llama, tmp_path):
    llama.tensors[UP.replace("weight", "base_layer.weight")] = llama.tensors.pop(UP)
    llama.tensors |= lora("")
    broken(llama.save(tmp_path / "llama"), "adapter", "merge_and_unload")


@pytest.mark.parametrize("model", [Llama, Encoder])
def test_zero_3_placeholders(broken, tmp_path, model):
    model = model()
    model.tensors |= {k: Tensor.of([]) for k, t in model.tensors.items() if len(t.shape) == 2}
    broken(model.save(tmp_path / "run"), "placeholder", "ZeRO-3", "global_step")


def test_composer_weights_with_no_config(tonsor, llama, tmp_path, out):
    path = write_torch(tmp_path / "state_dict.pt", llama.composer_state_dict())
    says = ("3 layers", "attention heads", "--like", "--set")
    finding(tonsor.json("doctor", path), "warning", "no-config", *says)
    tonsor.refuses("convert", path, out, code="no-config", says=says)


def test_fp8_codes_with_no_scales(tonsor, broken, llama, tmp_path, out):
    llama.tensors[UP] = Tensor("f8_e4m3", (56, 48), b"\x38" * 56 * 48)
    broken(llama.save(tmp_path / "llama"), "no-scales", UP, "plain cast")
    llama.config["model_type"] = "unheard_of"
    folder = llama.save(tmp_path / "other")
    finding(tonsor.json("doctor", folder, status=1), "error", "no-scales", UP, "plain cast")
    tonsor.refuses("convert", folder, out, "--dtype", "bf16", code="no-scales")
    llama.tensors[f"{UP}_scale_inv"] = Tensor.of([0.5], shape=(1, 1))
    llama.config["quantization_config"] = {"quant_method": "fp8"}
    healthy(tonsor, llama.save(folder))


@pytest.mark.parametrize("configured", [True, False])
@pytest.mark.parametrize("scheme", PACKED)
def test_quantised_weights(tonsor, opens, llama, tmp_path, scheme, configured):
    llama.pack(UP, scheme)
    if configured:
        llama.config["quantization_config"] = {"quant_method": scheme}
    folder = llama.save(tmp_path / "llama")
    assert scheme in finding(opens(folder), "note", "quantized")["message"].lower()
    for flags in (("--dtype", "f16"), ("--to", "meta"), ("--to", "composer")):
        error = tonsor.refuses("convert", folder, tmp_path / "cast", *flags, code="quantized")
        assert scheme in error["message"].lower()


@pytest.mark.parametrize(
    ("name", "pack", "says"),
    [
        ("x.pt.gz", gzip.compress, "gunzip"),
        ("x.pt.bz2", bz2.compress, "bunzip2"),
        ("x.safetensors.xz", lzma.compress, "unxz"),
        ("x.tar", tarfile.TarFile, "tar -xf"),
        ("x.zip", zipfile.ZipFile, "unzip"),
    ],
)
def test_an_archive(broken, folder, tmp_path, name, pack, says):
    (tmp_path / "download").mkdir()
    path, weights = tmp_path / "download" / name, folder / "model.safetensors"
    if isinstance(pack, type):
        with pack(path, "w") as archive:
            (archive.add if name.endswith("tar") else archive.write)(weights, "model.safetensors")
    else:
        path.write_bytes(pack(weights.read_bytes()[:999]))
    for source in (path, path.parent):
        broken(source, "archive", name, says)


@pytest.mark.parametrize(
    ("name", "start", "says"),
    [
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n", "TensorFlow"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX"),
        ("flax_model.msgpack", b"\x82\xabtransformer", "Flax"),
        ("ggml-model.bin", b"tjgg\x03\0\0\0", "GGML"),
        ("model.pkl", b"\x80\x04\x95", "pickle"),
    ],
)
def test_a_format_that_tonsor_does_not_read(broken, folder, name, start, says):
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(start + b"\xaa" * 900)
    assert broken(folder, "unsupported", name, says)["fix"]


# ---- Jobs


def test_k_is_permuted_by_its_own_heads(llama, meta):
    """Six heads and two KV heads of size 8; Meta pairs neighbouring rows of each."""
    ranks = [read_torch(meta / f"consolidated.0{rank}.pth") for rank in (0, 1)]
    keys = llama.tensors["model.layers.0.self_attn.k_proj.weight"]
    for head, rank in enumerate(ranks):
        rows = [8 * head + row for row in (0, 4, 1, 5, 2, 6, 3, 7)]
        assert rank["layers.0.attention.wk.weight"] == keys.rows(rows)


def test_an_overflow_in_a_cast(tonsor, tmp_path, out):
    llama = Llama("bf16")
    llama.tensors[UP] = llama.tensors[UP].with_value(-1, 70000.0)
    tonsor.refuses("convert", llama.save(tmp_path / "llama"), out, "--dtype", "f16", says=UP)
    assert not snapshot(out.parent)


def test_side_files_that_hold_the_old_weights_are_left_out(tonsor, folder, out):
    old = "model.onnx model.onnx_data onnx/model.onnx q4.gguf tf_model.h5 flax_model.msgpack"
    old += " rust_model.ot 64.tflite optimizer.pt coreml/weights.bin model.safetensors.bak"
    for name in [*old.split(), "README.md", "LICENSE"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("x")
    tonsor("convert", folder, out, "--dtype", "bf16")
    assert set(snapshot(out)) == {"LICENSE", "README.md", "config.json", "model.safetensors"}
