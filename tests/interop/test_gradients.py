"""Every gradient is what PyTorch's autograd gives."""

import json
import re

import pytest
import torch

import judge
from harness.program import Program
from judge import FAMILIES
from newer_families import DECODERS
from test_engine import VARIANTS, reference, saved

TOLERANCE = 2e-4  # of a tensor's largest gradient
NOISE = 1e-6  # of the model's: all that a gradient of zero, such as a key bias's, is made of
LENGTH, WINDOWS = 37, 3
FIXED = "correction_bias|layer_scalar|tokens_per_layer|per_layer_model|per_layer_projection_norm"


def loss_of(model, tokens, teacher=None):
    found = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
    if not teacher:
        return torch.nn.functional.cross_entropy(found, tokens[:, 1:].flatten())
    wanted = teacher(tokens, use_cache=False).logits[:, :-1].flatten(0, 1).detach()
    shared = min(found.shape[1], wanted.shape[1])
    found, wanted = (logits[:, :shared].log_softmax(-1) for logits in (found, wanted))
    return (wanted.exp() * (wanted - found)).sum(-1).mean()


def hidden_loss_of(model, tokens, teacher):
    def inputs(of):
        base, found = of.base_model, []
        norm = getattr(base, "norm", None) or base.final_layer_norm
        for module in [*base.layers[1:], norm]:
            module.register_forward_pre_hook(lambda _, args: found.append(args[0][:, :-1]))
        base(tokens, use_cache=False)
        return torch.stack(found)

    ours, theirs = inputs(model), inputs(teacher).detach()
    return ((ours - theirs).square().sum(-1) / theirs.square().sum(-1)).mean()


def autograd(source, folder, tokens, teacher, hidden_weight):
    """The gradients get the checkpoint's names and shapes by being saved as its weights."""
    model = reference(source)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None
    loss = loss_of(model, tokens, teacher and reference(teacher))
    loss.backward()
    if hidden_weight:
        (hidden_weight * hidden_loss_of(model, tokens, reference(teacher))).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder)
    fixed = FIXED + "|lm_head" * getattr(model, "has_unit_head", False)
    return loss.item(), {k: v for k, v in judge.weights(folder).items() if not re.search(fixed, k)}


def read_gradients(path):
    with path.open("rb") as file:
        while line := file.readline():
            name, size = line.decode().split()
            yield name, torch.frombuffer(bytearray(file.read(int(size))), dtype=torch.float32)


def by_groups(name, gradient, weight, group):
    """The gradients of factors on runs of each output's inputs."""
    products = gradient * weight
    products = products.T if ".h." in name else products  # GPT-2's blocks are transposed
    return torch.stack([run.sum(-1) for run in products.split(group, -1)], -1)


@pytest.fixture
def agrees(tonsor, tmp_path):
    """Returns the bytes of the gradients."""
    driver = Program(tonsor.path.with_name("gradients"))

    def check(source, teacher=None, **request):
        tokens = torch.randint(256, (WINDOWS, LENGTH), generator=torch.Generator().manual_seed(0))
        request |= {"tokens": tokens.flatten().tolist(), "length": LENGTH}
        request |= {"teacher": str(teacher)} if teacher else {}
        (tmp_path / "request.json").write_text(json.dumps(request))
        said = driver(source, tmp_path / "request.json", tmp_path / "gradients")
        assert ("spilling" in said.stderr) == ("spare" in request)

        weight = request.get("hidden_weight")
        loss, wanted = autograd(source, tmp_path / "autograd", tokens, teacher, weight)
        found, weights = dict(read_gradients(tmp_path / "gradients")), judge.weights(source)
        assert float(said.stdout) == pytest.approx(loss, rel=1e-5)
        assert set(found) == set(wanted)
        floor = NOISE * max(each.abs().max() for each in wanted.values())
        for name, whole in wanted.items():
            is_grouped = whole.ndim > 1 and "group" in request
            gradient = (
                by_groups(name, whole, weights[name], request["group"]) if is_grouped else whole
            )
            error = (found[name].view(gradient.shape) - gradient).abs().max()
            assert error <= TOLERANCE * gradient.abs().max() + floor, name
        return (tmp_path / "gradients").read_bytes()

    return check


@pytest.mark.parametrize("family", [*FAMILIES, *DECODERS])
def test_each_family_in_memory_and_streamed(agrees, tmp_path, family):
    source = saved(tmp_path / "in", family)
    assert agrees(source) == agrees(source, spare=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_the_arithmetic(agrees, tmp_path, variant):
    family, settings = VARIANTS[variant]
    agrees(saved(tmp_path / "in", family, **settings))


@pytest.mark.parametrize("vocabularies", [(256, 256), (4200, 4100), (4000, 4200)])
def test_the_divergence_from_a_teacher(agrees, tmp_path, vocabularies):
    student = saved(tmp_path / "in", "gemma2", vocab_size=vocabularies[0])
    teacher = saved(tmp_path / "teacher", "granite", vocab_size=vocabularies[1])
    assert agrees(student, teacher) == agrees(student, teacher, spare=0)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_loss_on_hidden_states(agrees, tmp_path, family):
    teacher, cut = saved(tmp_path / "in", family), tmp_path / "cut"
    model = reference(teacher)
    for weight in model.parameters():
        weight.data *= torch.rand(weight.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    model.save_pretrained(cut)
    assert agrees(cut, teacher, hidden_weight=3) == agrees(cut, teacher, hidden_weight=3, spare=0)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gpt_neox", "mixtral"])
def test_factors_on_groups_of_weights(agrees, tmp_path, family):
    source = saved(tmp_path / "in", family)
    assert agrees(source, group=32) == agrees(source, group=32, spare=50_000)
