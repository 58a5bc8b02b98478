"""docs/messages.md lists every finding code in the source, and no other."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
CODE = r'"([a-z][a-z0-9-]*)"'
ARGUMENT = r'(?:[^,()"]|"[^"]*"|\((?:[^()]|\([^()]*\))*\))+'

# Each pattern's group is the place of a code, in a call or in a table.
PLACES = [
    rf"\b(?:tsr_fail|tsr_warn|tsr_note)\({ARGUMENT},({ARGUMENT}),",
    rf"\btsr_say\({ARGUMENT},{ARGUMENT},({ARGUMENT}),",
    r'\brefuse\(\s*remote,\s*("[^"]*")',
    r'\bMAGIC\((?:\s*"[^"]*")+\),\s*("[^"]*")',
    r'\{TSR_ERROR,\s*("[^"]*")',
]


def sources():
    return {path: path.read_text() for path in ROOT.glob("src/**/*.c")}


def documented():
    table = (ROOT / "docs/messages.md").read_text().split("\n## Codes\n")[1]
    return re.findall(r"^\| `([a-z0-9-]+)` \|", table, re.MULTILINE)


def test_every_code_is_documented():
    used = {
        code: path.name
        for path, text in sources().items()
        for pattern in PLACES
        for place in re.findall(pattern, text)
        for code in re.findall(CODE, place)
    }
    assert {"checksum", "hub-gated", "archive", "out-of-memory", "truncated"} <= set(used)
    missing = {code: used[code] for code in used.keys() - documented()}
    assert not missing, (
        f"add a row under 'Codes' in docs/messages.md for each of {missing}, "
        "or use a code that is listed there"
    )


def test_every_documented_code_is_used_and_listed_once():
    codes, literals = documented(), set(re.findall(CODE, "".join(sources().values())))
    assert len(codes) == len(set(codes)), "docs/messages.md lists a code twice"
    stale = set(codes) - literals
    assert not stale, f"the source no longer has {stale}: remove those rows from docs/messages.md"
