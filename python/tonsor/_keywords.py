"""The library's messages name the command's options. Here they become Python's keywords."""

from __future__ import annotations

import re

SWITCHES = (
    "chat check checklist compact deep dry-run fixed-mix force heal instruct learn-masks logits "
    "masks no-heal no-shuffle no-sync progress pure shuffle tensors text-only upstream-export"
)
VALUED = (
    "against atol attn batch-tokens betas bits blocks chat-template clip count data device "
    "device-memory dtype eval-interval eval-tokens exclude experts ffn final-lr format from "
    "group-size heads hidden imatrix include keep kv-heads layers like limit lr max-shard-size "
    "max-tokens memory method mlp mp parameters precision prompt recover reference-loss reserved "
    "rtol samples save-imatrix save-interval save-items save-update schedule scores scratch seed "
    "seq-len set shots shots-from size sparsity system target task teacher temperature "
    "text-field threads time to tokenizer tokens type update warmup weight-decay"
)

# The word after an option is its value if it is a number, a placeholder, a setting or a choice.
_CHOICES = (
    r"b?f\d+|fp8|i?q\d_\w+|hf|hf-bin|meta|mistral|composer|gguf|safetensors|torch|"
    r"megatron|dcp|zero|verl|torchtune|litgpt|block|attn|mlp|all|cpu|cuda(?::\w+)?|"
    r"similarity|consecutive|iterative|loss|magnitude|wanda|sparsegpt|admm|admm-rows|"
    r"reap|expert-drop|rtn|imatrix|gptq|awq|gptq-search|compressed-tensors|w\da16\w*"
)
_VALUE = rf"(?:[\w.]+=\S+?|[\d/~]\S*?|\.+/\S+?|[A-Z]{{1,9}}|{_CHOICES})(?=[,;:.)]?(?:\s|$))"

# A whole command is left as it is, for a shell, and so is whatever the user or a file said.
_PARTS = re.compile(
    r"`[^`]*`|(?<!\S)'[^']*'|(?<!\S)\"[^\"]*\"|(?<!\S)tonsor [a-z]+ [^;]*"
    rf"|(?<![^\s(])--(?P<option>[a-z-]+)(?: (?P<value>{_VALUE}))?"
)


def in_keywords(text: str) -> str:
    """For example, "pass --to meta" becomes 'pass to="meta"'."""
    return _PARTS.sub(_keyword, text)


def _keyword(match: re.Match[str]) -> str:
    option, value = match["option"], match["value"]
    if option in SWITCHES.split():
        is_negated = option in ("no-heal", "no-shuffle")
        keyword = f"{option[3:]}=False" if is_negated else f"{option.replace('-', '_')}=True"
        return f"{keyword} {value}" if value else keyword
    if option not in VALUED.split():
        return match[0]
    keyword = "from_" if option == "from" else option.replace("-", "_")
    if option == "set" and value and "=" in value:
        key, value = value.split("=", 1)
        return f'set={{"{key}": {_literal(value)}}}'
    return f"{keyword}={_literal(value) if value else ''}"


def _literal(value: str) -> str:
    if re.fullmatch(r'[A-Z]+|-?\d+(\.\d+)?(e[-+]?\d+)?|[\[{"].*', value):
        return value
    return {"null": "None", "true": "True", "false": "False"}.get(value, f'"{value}"')
