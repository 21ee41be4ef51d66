"""The code in the README and in docs/."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    text: str


def snippets(language):
    return [
        Snippet(page, text.count("\n", 0, found.start(1)) + 1, found[1])
        for page in PAGES
        for text in [page.read_text()]
        for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


def snippet(page, words, language="python"):
    """The only one on that page with these words."""
    (found,) = (each for each in snippets(language) if each.page.stem == page and words in each.text)
    return found
