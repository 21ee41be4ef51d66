"""A MkDocs hook that appends the C++ reference to api/cpp.md, from Doxygen's XML of the headers."""

import html
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import Files

PAGE = "api/cpp.md"
# The headers that a newcomer needs come first, and the others follow by name.
FIRST = ["tensorcall", "agent", "options", "future", "error", "tensor", "value", "convert"]
# What only the compiler or the library calls, and the specialisations that convert.h describes as a whole.
HIDDEN = re.compile(
    r"^(?!using ).*detail::|promise_type|await_|using Signature|Converter<|^friend (class|struct) "
)
# Copying, moving and destroying are shown only where a comment says something about them.
SPECIAL = re.compile(r"^(virtual )?~|operator=\(|^(\w+)\((const )?\2&&?( other)?\)")
SPACING = [
    (r" ([&*]+(?:\.\.\.)?) ?", r"\1 "),
    (r"(?<![<>=!]) ?=(?!=) ?", " = "),
    (r"(?<=<) | (?=[,)>])", ""),
    (r" ?<<(?=\d)", " << "),
]


def text_of(element: Element | None) -> str:
    """Returns C++ text, with the spacing of the headers in place of Doxygen's."""
    text = " ".join("".join(element.itertext() if element is not None else []).split())
    for pattern, replacement in SPACING:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def prose(element: Element) -> str:
    """Returns a part of a comment as Markdown."""
    if element.tag == "computeroutput":
        return f"`{''.join(element.itertext())}`"
    if element.tag == "verbatim":
        return f"\n\n```cpp\n{element.text}\n```\n\n"
    parts = [html.escape(element.text or "", quote=False)]
    for child in element:
        parts += [prose(child), html.escape(child.tail or "", quote=False)]
    return "".join(parts)


def comment_of(element: Element) -> str:
    paragraphs = element.findall("briefdescription/para") + element.findall("detaileddescription/para")
    text = "\n\n".join(prose(each).strip() for each in paragraphs)
    return re.sub(r"docs/([\w/-]+\.md)", r"[\1](../\1)", text)


def template_of(element: Element) -> str:
    parameters = [
        " = ".join(filter(None, [name.strip(), text_of(each.find("defval"))]))
        for each in element.findall("templateparamlist/param")
        for name in [f"{text_of(each.find('type'))} {text_of(each.find('declname'))}"]
    ]
    return f"template <{', '.join(parameters)}>\n" if parameters else ""


def enum_of(member: Element) -> str:
    lines = [f"enum class {member.findtext('name')} {{"]
    for each in member.findall("enumvalue"):
        comment = html.unescape(comment_of(each))
        lines.append(f"  {each.findtext('name')}," + (f"  // {comment}" if comment else ""))
    return "\n".join([*lines, "};"])


def declaration_of(member: Element) -> str:
    """Returns the declaration without its template's parameters."""
    kind, name, type_name = member.get("kind"), member.findtext("name"), text_of(member.find("type"))
    if kind == "enum":
        return enum_of(member)
    if kind == "typedef":
        return f"using {name} = {type_name};"
    words = [each for each in ("static", "explicit", "constexpr") if member.get(each) == "yes"]
    words += ["virtual"] * (member.get("virt", "non-virtual") != "non-virtual") + ["friend"] * (
        kind == "friend"
    )
    head = " ".join([*words, *(each for each in type_name.split() if each not in words), str(name)])
    value = text_of(member.find("initializer"))
    value = "" if "detail::" in value else f" {value}" if value.startswith("=") else value
    return f"{head}{text_of(member.find('argsstring')).removesuffix(' = default')}{value};"


@dataclass
class Group:
    """Declarations, and the comment that they share."""

    code: list[str]
    comment: str
    line: int

    def __str__(self) -> str:
        code = "\n".join(self.code)
        return f'<div class="member" markdown>\n\n```cpp\n{code}\n```\n\n{self.comment}\n\n</div>'


def line_of(element: Element) -> int:
    return int(element.findall("location")[0].attrib["line"])


def groups_of(members: list[Element], header: list[str]) -> list[Group]:
    """A comment that starts with "These" or "Both" reaches to the next comment or empty line."""
    groups: list[Group] = []
    for member in sorted(members, key=line_of):
        declaration, comment, line = declaration_of(member), comment_of(member), line_of(member)
        if member.get("prot") != "public" or HIDDEN.search(declaration):
            continue
        if SPECIAL.search(declaration) and not comment:
            continue
        code = (template_of(member) + declaration).replace("detail::", "")
        last = groups[-1] if groups else None
        is_covered = last and last.comment.startswith(("These", "Both")) and all(header[last.line : line])
        if last and not comment and (is_covered or not last.comment):
            last.code.append(code)
        else:
            groups.append(Group([code], comment, line))
    return groups


def class_section(compound: Element, header: list[str]) -> Iterator[str]:
    name = text_of(compound.find("compoundname")).removeprefix("tensorcall::")
    if compound.get("prot") != "public" or HIDDEN.search(name):
        return
    bases = [text_of(each).removeprefix("tensorcall::") for each in compound.findall("basecompoundref")]
    base = "".join(f" : public {each}" for each in bases if not HIDDEN.search(each))
    yield f"### `{name}`"
    if template_of(compound) or base:
        yield f"```cpp\n{template_of(compound)}{compound.get('kind')} {name.split('::')[-1]}{base};\n```"
    yield comment_of(compound)
    # Doxygen repeats inherited constructors, under the name of the base.
    members = [
        each for each in compound.findall("sectiondef/memberdef") if each.findtext("name") not in bases
    ]
    yield from map(str, groups_of(members, header))


def header_section(file: Element, compounds: list[Element], include: Path) -> Iterator[str]:
    def path_of(element: Element) -> str:
        return element.findall("location")[0].attrib["file"]

    path = path_of(file)
    # Doxygen counts lines from 1, and comments.sed adds one.
    header = ["", "", *(include / path).read_text().splitlines()]
    yield f"## `{path.removeprefix('tensorcall/')}`"
    yield comment_of(file)
    yield f"The source is [`<{path}>`](../../include/{path})."
    free = [
        member
        for each in compounds
        if each.get("kind") == "namespace"
        for member in each.findall("sectiondef/memberdef")
        if path_of(member) == path
    ]
    yield from map(str, groups_of(free, header))
    classes = [
        each for each in compounds if each.get("kind") in ("class", "struct") and path_of(each) == path
    ]
    for each in sorted(classes, key=line_of):
        yield from class_section(each, header)


def reference(root: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        settings = f"@INCLUDE = tools/docs/Doxyfile\nOUTPUT_DIRECTORY = {folder}\n"
        subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=root, check=True)
        documents = [ElementTree.parse(each) for each in Path(folder).glob("xml/*.xml")]
    compounds = [each for document in documents for each in document.findall("compounddef")]

    def place(file: Element) -> tuple[int, bool, str]:
        path = file.findall("location")[0].attrib["file"]
        stem = Path(path).stem
        return FIRST.index(stem) if stem in FIRST else len(FIRST), "training" in path, stem

    files = sorted((each for each in compounds if each.get("kind") == "file"), key=place)
    return "\n\n".join(part for file in files for part in header_section(file, compounds, root / "include"))


# It runs before source_links.py, which checks the links that it writes.
@event_priority(50)
def on_files(files: Files, config: MkDocsConfig) -> None:
    page = files.src_uris[PAGE]
    page.content_string += "\n" + reference(Path(config.docs_dir).parent)
