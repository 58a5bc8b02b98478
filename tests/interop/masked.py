"""LLM-Shearing's masks on a transformers model, from the formulas of its paper and its code."""

import math

import torch

import judge

TEMPERATURE, LOWEST, HIGHEST, MARGIN, LIMIT = 2 / 3, -0.1, 1.1, 1e-6, math.log(100)


class Mask:
    def __init__(self, rows, width, target):
        self.logits = torch.full((rows, width), LIMIT, requires_grad=True)
        self.multipliers = torch.zeros(2, requires_grad=True)
        self.target = target

    def sample(self, noise):
        u = (MARGIN + noise * (1 - 2 * MARGIN)).view_as(self.logits)
        s = torch.sigmoid((torch.logit(u).float() + self.logits) / TEMPERATURE)
        return torch.nn.functional.hardtanh(s * (HIGHEST - LOWEST) + LOWEST, 0, 1)

    def deterministic(self):
        soft = torch.sigmoid(self.logits.detach() / TEMPERATURE * 0.8)
        gone = soft.topk(soft.shape[1] - self.target, largest=False).indices
        return soft.scatter(1, gone, 0)

    def sparsities(self):
        zero = torch.sigmoid(TEMPERATURE * math.log(-LOWEST / HIGHEST) - self.logits)
        return zero.clamp(MARGIN, 1 - MARGIN).mean(-1)

    def constraint(self, warmth):
        surplus = self.sparsities() - warmth * (1 - self.target / self.logits.shape[1])
        return (self.multipliers[0] * surplus + self.multipliers[1] * surplus**2).mean()


OUTPUT_NORMS = [
    ("post_attention_layernorm", "post_feedforward_layernorm"),
    ("post_self_attn_layernorm", "post_mlp_layernorm"),
]


class Masked:
    """Hooks that multiply the model's activations by `factors`, which has a mask's by its name."""

    def __init__(self, model, target):
        self.model, self.factors, config = model, {}, model.config
        blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        layers, self.heads = len(blocks), config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", self.heads)
        inner = getattr(config, "n_inner", None) or getattr(config, "ffn_dim", None)
        shapes = {"layers": (1, layers), "hidden": (1, config.hidden_size)}
        shapes |= {"kv_heads": (layers, kv_heads)}
        shapes |= {"queries": (layers * kv_heads, self.heads // kv_heads)}
        shapes |= {"ffn": (layers, inner or config.intermediate_size)}
        if "heads" in target:
            target = target | {"queries": target["heads"] // target["kv_heads"]}
        self.masks = {
            name: Mask(*shape, target[name])
            for name, shape in shapes.items()
            if target.get(name, shape[1]) < shape[1]
        }
        for layer, block in enumerate(blocks):
            self.hook_block(layer, block, layers)
        for name, module in model.named_modules():
            if "hidden" in self.masks and name.endswith(("layernorm", ".norm")):
                module.register_forward_hook(self.norm)

    def hook_block(self, layer, block, layers):
        def of_layer(name):
            return self.factors[name].view(layers, -1)[layer] if name in self.masks else None

        def times(*names):
            """Each factor stands for an equal run of the channels."""

            def scaled(x):
                for factors in filter(lambda each: each is not None, map(of_layer, names)):
                    x = x * factors.repeat_interleave(x.shape[-1] // len(factors))
                return x

            return scaled

        def before(module, scaled):
            module.register_forward_pre_hook(lambda _, inputs: scaled(inputs[0]))

        def output(module, inputs, x):
            if isinstance(x, tuple):  # with a router's scores
                return output(module, inputs, x[0]), *x[1:]
            return times("layers")(x) * self.factors.get("hidden", torch.ones(1)).flatten()

        attention = judge.child(block, ["self_attn", "attention", "attn"])
        out_proj = judge.child(attention, ["o_proj", "dense", "c_proj", "out_proj"])
        before(out_proj, times("kv_heads", "queries"))
        mlp = getattr(block, "fc2", None) or judge.child(block, ["mlp", "feed_forward"])
        if "ffn" in self.masks:
            downs = ["down_proj", "dense_4h_to_h", "c_proj", "fc2"]
            before(judge.child(block if hasattr(block, "fc2") else mlp, downs), times("ffn"))
        norms = next((pair for pair in OUTPUT_NORMS if hasattr(block, pair[1])), None)
        for last in [getattr(block, name) for name in norms] if norms else (out_proj, mlp):
            last.register_forward_hook(output)

    def norm(self, module, inputs, _output):
        x, factors = inputs[0], self.factors["hidden"].flatten()
        mean_square = x[..., factors != 0].square().mean(-1, keepdim=True)
        return x * torch.rsqrt(mean_square + module.variance_epsilon) * module.weight * factors

    def parameters(self):
        """In the order in which Tonsor has them."""
        return [each for mask in self.masks.values() for each in (mask.logits, mask.multipliers)]

    def draw(self, noise):
        runs = noise.split([each.numel() for each in self.parameters()])[::2]
        self.factors = {name: self.masks[name].sample(run) for name, run in zip(self.masks, runs)}

    def settle(self):
        self.factors = {name: mask.deterministic() for name, mask in self.masks.items()}

    def constraints(self, warmth):
        return sum(mask.constraint(warmth) for mask in self.masks.values())
