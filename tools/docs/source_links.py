"""A MkDocs hook that checks the links between the manual and the source tree, in both directions.

The project has no public address, so each file or folder that the manual links to becomes a page of the site.
A warning fails the build.
"""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

log = logging.getLogger("mkdocs.hooks.source_links")

# The pages outside docs/. GitHub shows the README, so the site checks it and leaves it out of the navigation.
TOP_PAGES = {"CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "README.md": "overview.md"}
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?![a-z]+:)([^)#\s]+)", re.DOTALL)
CITATION = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.md\b")
LANGUAGES = {".h": "cpp", ".cpp": "cpp", ".py": "python", ".txt": "cmake", ".thrift": "thrift"}
IMAGES = {".png", ".svg"}


def children(folder: Path) -> list[Path]:
    """Returns the project's own entries of a folder, without build outputs and caches."""
    return sorted(
        each
        for each in folder.iterdir()
        if not (each.is_dir() and re.fullmatch(r"\.(?!ci$).*|build.*|dist|__pycache__", each.name))
    )


def files_below(folder: Path) -> Iterator[Path]:
    for each in children(folder):
        if each.is_dir():
            yield from files_below(each)
        elif each.is_file():
            yield each


def source_page(path: Path, name: str) -> str:
    heading = f"---\nsearch:\n  exclude: true\n---\n\n# `{name}`\n\n"
    if path.is_dir():
        return heading + "".join(f"- [`{each.name}`]({path.name}/{each.name})\n" for each in children(path))
    fence = "`" * 8
    return f"{heading}{fence}{LANGUAGES.get(path.suffix, '')}\n{path.read_text(errors='replace')}\n{fence}\n"


class Site:
    def __init__(self, files: Files, config: MkDocsConfig) -> None:
        self.files = files
        self.config = config
        self.docs = Path(config.docs_dir)
        self.root = self.docs.parent

    def add(self, uri: str, content: str | bytes) -> File:
        file = File.generated(self.config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        self.files.append(file)
        return file

    def uri_of(self, path: Path) -> str:
        """Returns where the site has a file or folder of the project, and adds it if it is source."""
        if path.is_relative_to(self.docs):
            return path.relative_to(self.docs).as_posix()
        name = path.relative_to(self.root).as_posix()
        if name in TOP_PAGES:
            return TOP_PAGES[name]
        uri = f"source/{name}" + ("" if path.suffix in IMAGES else ".md")
        if uri not in self.files.src_uris:
            if path.suffix in IMAGES:
                self.add(uri, path.read_bytes())
            else:
                text = source_page(path, name)
                self.add(uri, self.relink(text, path, uri) if path.is_dir() else text)
        return uri

    def relink(self, text: str, origin: Path, uri: str) -> str:
        """Turns links that lead from `origin` in the project into links that lead from `uri` in the site."""

        def replace(found: re.Match[str]) -> str:
            if not found[1]:
                return found[0]
            target = Path(os.path.normpath(origin.parent / found[1]))
            if not (target.is_relative_to(self.root) and target.exists()):
                log.warning("%s links to %s, which does not exist", origin.relative_to(self.root), found[1])
                return found[0]
            return "](" + os.path.relpath(self.uri_of(target), Path(uri).parent)

        return CODE_OR_LINK.sub(replace, text)

    def check_citations(self) -> None:
        for path in files_below(self.root):
            for page in sorted(set(CITATION.findall(path.read_text(errors="replace")))):
                if not (self.root / page).is_file():
                    log.warning("%s cites %s, which does not exist", path.relative_to(self.root), page)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = Site(files, config)
    for page in files.documentation_pages():
        page.content_string = site.relink(page.content_string, site.docs / page.src_uri, page.src_uri)
    for name, uri in TOP_PAGES.items():
        site.add(uri, site.relink((site.root / name).read_text(), site.root / name, uri))
    site.check_citations()
    return files
