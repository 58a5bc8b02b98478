"""Updates, adapters and diffs under the names and forms that transformers has in memory."""

import json
import random

import pytest

from harness.adapter import TOLERANCE, Adapter
from harness.families import save_family
from harness.llama import Llama, read_config, read_weights, write_weights
from harness.program import codes
from harness.tensors import Tensor, write_safetensors

EXPERTS, HIDDEN = 3, 4


def noise(seed, *shape):
    return Tensor.random(random.Random(seed), shape)


def save(folder, tensors, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


@pytest.mark.parametrize(
    ("model_type", "stored", "in_memory"),
    [
        ("gemma3", "language_model.model.layers.0.q", "model.language_model.layers.0.q"),
        ("llava", "language_model.lm_head", "lm_head"),
        ("llava", "vision_tower.vision_model.fc", "model.vision_tower.vision_model.fc"),
        ("llava", "vision_tower.vision_model.fc", "model.vision_tower.fc"),
        ("qwen2_vl", "model.layers.0.q", "model.language_model.layers.0.q"),
        ("qwen2_vl", "model.language_model.layers.0.q", "model.layers.0.q"),
        ("qwen2_vl", "visual.blocks.0.qkv", "model.visual.blocks.0.qkv"),
        ("qwen2_5_omni", "thinker.model.layers.0.q", "model.layers.0.q"),
        ("phimoe", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.router"),
        ("nemotron_h", "backbone.layers.0.mixer.q", "model.layers.0.mixer.q"),
        ("vit", "vit.encoder.layer.0.attention.attention.key", "vit.layers.0.attention.k_proj"),
    ],
)
def test_renames(tonsor, tmp_path, model_type, stored, in_memory):
    old = noise(0, 5, 7)
    base = save(tmp_path / "base", {f"{stored}.weight": old}, model_type=model_type)
    state = write_safetensors(tmp_path / "state.safetensors", {f"{in_memory}.weight": old})
    assert tonsor.json("diff", base, state)["compared"] == 1
    adapter = Adapter({f"{in_memory}.weight": old}, [in_memory])
    lora = adapter.save(tmp_path / "lora")
    tonsor("patch", base, tmp_path / "out", "--update", state, "--update", lora)
    found = read_weights(tmp_path / "out")[f"{stored}.weight"]
    assert found.values == adapter.merged(in_memory, old)


def test_a_guessed_family_does_not_choose_the_renames(tonsor, llama, tmp_path):
    state = write_safetensors(
        tmp_path / "state.safetensors",
        llama.tensors | {"model.layers.0.mlp.router.weight": noise(0, 3, 48)},
    )
    tensors = llama.tensors | {"model.layers.0.mlp.router.layer.weight": noise(0, 3, 48)}
    tonsor("diff", state, save(tmp_path / "base", tensors, model_type="granitemoe"))


def test_a_name_for_two_tensors_is_refused(tonsor, tmp_path):
    tensors = {"language_model.norm.weight": noise(0, 4), "model.norm.weight": noise(1, 4)}
    update = write_safetensors(tmp_path / "u.safetensors", {"norm.weight": noise(2, 4)})
    base = save(tmp_path / "base", tensors, model_type="other")
    tonsor.refuses("patch", base, tmp_path / "out", "--update", update, code="unknown-tensor")


def test_factors_untie_a_head_that_is_not_stored(tonsor, tmp_path):
    name, old = "language_model.model.embed_tokens.weight", noise(0, 9, 4)
    classes = ["Gemma3ForConditionalGeneration"]
    base = save(tmp_path / "base", {name: old}, architectures=classes, text_config={})
    adapter = Adapter({"lm_head.weight": old}, ["lm_head"])
    args = ("patch", base, tmp_path / "out", "--update", adapter.save(tmp_path / "lora"))
    assert codes(tonsor.json(*args), "warning") == ["untied"]
    weights = read_weights(tmp_path / "out")
    assert weights[name] == old
    assert weights["language_model.lm_head.weight"].values == adapter.merged("lm_head", old)
    assert read_config(tmp_path / "out")["text_config"] == {"tie_word_embeddings": False}


def embedding_adapter(name):
    adapter = Adapter({}, [])
    adapter.tensors[f"{name}.lora_embedding_A"] = noise(1, 3, 9)
    adapter.tensors[f"{name}.lora_embedding_B"] = noise(2, 4, 3)
    return adapter


def test_factors_untie_mamba(tonsor, tmp_path):
    name, old = "backbone.embeddings", noise(0, 9, 4)
    base = save(tmp_path / "base", {f"{name}.weight": old}, architectures=["MambaForCausalLM"])
    lora = embedding_adapter(name).save(tmp_path / "lora")
    tonsor("patch", base, tmp_path / "out", "--update", lora)
    assert read_weights(tmp_path / "out")["lm_head.weight"] == old


@pytest.mark.parametrize("of_head", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("BertForMaskedLM", "bert.word_embeddings"), ("T5ForConditionalGeneration", "shared")],
)
def test_refuses_to_change_half_of_what_it_cannot_untie(tonsor, tmp_path, kind, name, of_head):
    old = noise(0, 9, 4)
    config = {"architectures": [kind], "vocab_size": 9, "is_encoder_decoder": name == "shared"}
    base = save(tmp_path / "base", {f"{name}.weight": old}, **config)
    adapter = Adapter({"lm_head.weight": old}, ["lm_head"]) if of_head else embedding_adapter(name)
    lora = adapter.save(tmp_path / "lora")
    tonsor.refuses("patch", base, tmp_path / "out", "--update", lora, says=["untie", name])


# ---- Experts -----------------------------------------------------------------------------------

STACK = "model.layers.0.mlp.experts"


def single(seed, width=5):
    shapes = {"w1": (width, HIDDEN), "w3": (width, HIDDEN), "w2": (HIDDEN, width)}
    return {
        f"model.layers.0.block_sparse_moe.experts.{e}.{part}.weight": noise(
            f"{seed}{e}{part}", *shape
        )
        for e in range(EXPERTS)
        for part, shape in shapes.items()
    }


def stacked(tensors):
    def stack(*parts):
        chosen = [t for name, t in tensors.items() if name.split(".")[-2] in parts]
        rows, columns = chosen[0].shape
        data = b"".join(t.data for t in chosen)
        return Tensor("f32", (EXPERTS, len(parts) * rows, columns), data)

    return {f"{STACK}.gate_up_proj": stack("w1", "w3"), f"{STACK}.down_proj": stack("w2")}


@pytest.mark.parametrize(("stored", "given"), [(dict, stacked), (stacked, dict)])
def test_the_model_keeps_the_form_of_its_experts(tonsor, tmp_path, stored, given):
    base, out = save(tmp_path / "base", stored(single(0)), model_type="minimax"), tmp_path / "out"
    update = write_safetensors(tmp_path / "u.safetensors", given(single(1)))
    tonsor("patch", base, out, "--update", update)
    assert read_weights(out) == stored(single(1))
    tonsor("diff", out, update)
    tonsor("diff", base, update, "--save-update", tmp_path / "saved.pt", status=1)
    tonsor("patch", base, tmp_path / "again", "--update", tmp_path / "saved.pt")
    assert read_weights(tmp_path / "again") == stored(single(1))


def test_llama_4s_transposed_stacks_equal_their_experts(tonsor, tmp_path):
    stacks, apart = (save_family("llama4_text", tmp_path / name) for name in ("stacks", "apart"))
    tensors = read_weights(stacks)
    for name in [name for name in tensors if ".experts." in name]:
        stack, (experts, _, kind) = tensors.pop(name), name.rpartition(".")
        (count, inputs, outputs), values = stack.shape, stack.values
        parts = kind.split("_")[:-1]
        width = outputs // len(parts)
        for expert in range(count):
            matrix = values[expert * inputs * outputs :][: inputs * outputs]
            for i, part in enumerate(parts):
                rows = [x for row in range(width) for x in matrix[i * width + row :: outputs]]
                single = Tensor.of(rows, shape=(width, inputs))
                tensors[f"{experts}.{expert}.{part}_proj.weight"] = single
    write_weights(apart, tensors)
    tonsor("diff", stacks, apart)
    tonsor("diff", apart, stacks)


def test_stacks_that_loading_transposes(tonsor, tmp_path):
    name, given = f"{STACK}.down_proj", noise(1, 2, 3, 4)
    base = save(tmp_path / "base", {name: noise(0, 2, 4, 3)}, model_type="qwen3_vl_moe")
    update = write_safetensors(tmp_path / "u.safetensors", {name: given})
    tonsor("patch", base, tmp_path / "out", "--update", update)
    order = [e * 12 + row * 4 + column for e in range(2) for column in range(4) for row in range(3)]
    assert list(read_weights(tmp_path / "out")[name].values) == [given.values[i] for i in order]
    tonsor("diff", update, tmp_path / "out")


@pytest.mark.parametrize("form", [dict, stacked])
@pytest.mark.parametrize(
    ("version", "transposed"), [(None, True), ("0.18.1", True), ("0.19.0", True), ("0.19.1", False)]
)
def test_square_experts_follow_the_release_of_peft(tonsor, tmp_path, form, version, transposed):
    tensors, rank = single(0, width=HIDDEN), 2
    a, b = noise(1, EXPERTS * rank, HIDDEN), noise(2, HIDDEN, EXPERTS * rank)
    adapter = Adapter({}, [])
    adapter.config |= {"r": rank, "lora_alpha": rank, "peft_version": version}
    adapter.config["target_parameters"] = ["experts.down_proj"]
    adapter.tensors = {f"{STACK}.lora_A.weight": a, f"{STACK}.lora_B.weight": b}
    base = save(tmp_path / "base", form(tensors), model_type="minimax")
    tonsor("patch", base, tmp_path / "out", "--update", adapter.save(tmp_path / "lora"))

    def change(place):
        expert, row, column = place // HIDDEN**2, place // HIDDEN % HIDDEN, place % HIDDEN
        output, source = (column, row) if transposed else (row, column)
        return sum(
            b.values[(output * rank + k) * EXPERTS + expert]
            * a.values[(expert * rank + k) * HIDDEN + source]
            for k in range(rank)
        )

    found, name = read_weights(tmp_path / "out"), f"{STACK}.down_proj"
    wanted = [v + change(i) for i, v in enumerate(stacked(tensors)[name].values)]
    found = found if form is stacked else stacked({key: found[key] for key in tensors})
    assert found[name].values == pytest.approx(wanted, abs=TOLERANCE)


# ---- PEFT's wrappers ---------------------------------------------------------------------------


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_wrapped_names_and_their_cure(tonsor, folder, tmp_path, prefix):
    model = Llama(seed=1)
    wanted = dict(model.tensors)
    model.tensors = {
        prefix + name.replace("q_proj", "q_proj.base_layer"): t for name, t in wanted.items()
    }
    wrapped = model.save(tmp_path / "wrapped")
    assert codes(tonsor.json("doctor", wrapped, status=1), "error") == ["adapter"]
    tonsor.refuses("inspect", wrapped, says=["PEFT", "base_layer", f"--update {wrapped}"])
    tonsor("patch", folder, tmp_path / "out", "--update", wrapped)
    assert read_weights(tmp_path / "out") == wanted
