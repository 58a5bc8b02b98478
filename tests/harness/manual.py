"""Reading the README and the pages of docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *GUIDES]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
SPAN = re.compile(r"`([^`]+)`")


def prose(page):
    """All but the fenced blocks."""
    return FENCED.sub("", page.read_text())


def table(page, heading):
    """The first table under a heading: a dictionary for each row, from column title to cell."""
    section = re.split(rf"^#+ {heading}$", (ROOT / page).read_text(), flags=re.M)[1]
    lines = re.search(r"(?:^\|.*\n)+", section, re.M)[0].splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]
