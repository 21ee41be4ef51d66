"""`./dev docs` fails for each kind of broken reference, in a small project with the real settings."""

import shutil
import subprocess
import sys

import pytest
from manual import ROOT

pytest.importorskip("mkdocs", reason="./dev docs installs MkDocs")
pytestmark = pytest.mark.skipif(not shutil.which("doxygen"), reason="./dev docs installs Doxygen")

HEADER = """// Shapes.
namespace tensorcall {
namespace detail {
struct Secret {};
}  // namespace detail
class Square {
 public:
  // Returns the `area`.
  int area(const Square& other, int scale = 1) const;

 private:
  int side_;
};
}  // namespace tensorcall
"""
# These are spelled in parts, so that this file does not cite them.
GONE, UNLISTED = (f"docs/{name}.md" for name in ("gone", "unlisted"))


def build(root, changes):
    settings = (ROOT / "mkdocs.yml").read_text()
    nav = settings[settings.index("nav:") : settings.index("theme:")]
    files = {
        "mkdocs.yml": settings.replace(nav, "nav: [index.md, api/cpp.md, CHANGELOG.md, CONTRIBUTING.md]\n"),
        "README.md": "[manual](docs/index.md#start)",
        "CHANGELOG.md": "# Changelog",
        "CONTRIBUTING.md": "# Contributing",
        "docs/index.md": "# Start\n[code](../python/tensorcall) `[not a link](nowhere.md)`",
        "docs/api/cpp.md": "# C++",
        "include/tensorcall/square.h": HEADER,
        "python/tensorcall/example.py": "marker_of_the_example = 1",
    }
    for name, text in (files | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    shutil.copytree(ROOT / "tools/docs", root / "tools/docs")
    command = [sys.executable, "-m", "mkdocs", "build"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


def test_a_sound_manual_builds_with_its_sources_and_public_names(tmp_path):
    done = build(tmp_path, {})
    assert done.returncode == 0, done.stderr
    site = tmp_path / "build/site"
    assert 'href="source/python/tensorcall.html"' in (site / "index.html").read_text()
    assert "marker_of_the_example" in (site / "source/python/tensorcall/example.py.html").read_text()
    reference = (site / "api/cpp.html").read_text()
    assert "Returns the <code>area</code>." in reference
    assert "Secret" not in reference and "side_" not in reference


def test_each_broken_reference_is_a_warning_that_fails_the_build(tmp_path):
    done = build(
        tmp_path,
        {
            "docs/index.md": "[a](lost.md) [b](#no-anchor) ![c](lost.png) [d](../lost.h)",
            "docs/api/cpp.md": "![e](//host.invalid/e.png)",
            UNLISTED: "# Unlisted",
            "README.md": "[a](docs/index.md#not-for-the-readme)",
            "CHANGELOG.md": "[a](not-for-the-changelog.md)",
            "CONTRIBUTING.md": "[a](tools/not-for-contributors.py)",
            "core/code.cpp": f"// See {GONE}.",
        },
    )
    assert done.returncode != 0
    warnings = [each for each in done.stderr.replace("\n  - ", " ").splitlines() if "WARNING" in each]
    for cause in (
        "lost.md",
        "#no-anchor",
        "lost.png",
        "../lost.h",
        "host.invalid",
        "unlisted.md",
        "#not-for-the-readme",
        "not-for-the-changelog.md",
        "not-for-contributors.py",
        f"core/code.cpp cites {GONE}",
    ):
        assert any(cause in each for each in warnings), done.stderr
