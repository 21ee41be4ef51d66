"""The code blocks of the README and of docs/.

A page is named by its path within docs/, without the suffix: "calls", "guides/weight-sync" or "README".
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    text: str

    @property
    def page_name(self):
        return self.page.relative_to(DOCS if DOCS in self.page.parents else ROOT).with_suffix("").as_posix()

    def next(self, language):
        """The next block in that language on its page, such as a program's command or output."""
        return next(each for each in snippets(language) if each.page == self.page and each.line > self.line)


@cache
def snippets(language):
    tag = "(?:py|python)" if language in ("py", "python") else language
    return tuple(
        Snippet(page, text.count("\n", 0, found.start(1)) + 1, found[1])
        for page in PAGES
        for text in [page.read_text()]
        for found in re.finditer(rf"^```{tag}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    )


def snippet(page, words, language="python"):
    """The only one on that page with these words."""
    found = [each for each in snippets(language) if each.page_name == page and words in each.text]
    assert len(found) == 1, f"{len(found)} {language} blocks of {page} have {words!r}"
    return found[0]
