"""The manual's links lead somewhere, and its C++ and CMake work."""

import os
import re
import subprocess

from commands import BUILD
from manual import PAGES, ROOT, snippet, snippets

# What the snippets leave to the reader.
SURROUNDINGS = """
#include <tensorcall/tensorcall.h>
namespace tc = tensorcall;
using namespace std::chrono_literals;

extern tc::ProcessGroupAgent agent;
extern tc::Options options;
extern tc::Tensor batch, gradients, ids, key, own_weights, rows, weights;
extern void *pointer, *stream;
void fill(const tc::Tensor&);
void apply(const tc::Tensor&, const tc::Tensor&);

using Result = double;
Result improve(Result, const tc::Tensor&);

extern struct Waiting {
  void push(tc::Responder<tc::Tensor>);
  tc::Responder<tc::Tensor> pop();
} waiting;

struct Table {
  explicit Table(std::int64_t rows);
  tc::Tensor lookup(const tc::Tensor& ids);
};

#include "tests/transport/memory_transport.h"
using MyTransport = tc::conformance::MemoryTransport;
"""
INCLUDE = re.compile(r"^#include .*", re.MULTILINE)
DEFINITION = re.compile(r"^(namespace|\S+ \w+\(.*\) \{$)", re.MULTILINE)


def test_every_cpp_snippet_compiles():
    source = SURROUNDINGS
    for number, each in enumerate(snippets("cpp")):
        code = f'#line {each.line} "{each.page}"\n{INCLUDE.sub("", each.text)}'
        code = code.replace("int main()", f"int main_{number}()")
        source += "\n".join([*INCLUDE.findall(each.text), ""])
        source += code if DEFINITION.search(code) else f"void snippet_{number}() {{\n{code}}}\n"
    folders = [f"-I{ROOT / name}" for name in (".", "include", "tests/transport")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *folders, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_readme_shows_the_program_that_it_names():
    assert snippet("README", "int main", "cpp").text in (ROOT / "examples/hello.cpp").read_text()


def test_every_cmake_snippet_configures_against_the_installed_package(tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True)
    lines = ["cmake_minimum_required(VERSION 3.22)", "project(manual CXX)"]
    lines += [f"add_executable({name} {ROOT}/examples/hello.cpp)" for name in ("app", "my_test")]
    (tmp_path / "first.cpp").write_text(snippet("tutorial", "int main", "cpp").text)
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines + [each.text for each in snippets("cmake")]))
    configure = ["cmake", "-GNinja", "-Bbuild", f"-DCMAKE_PREFIX_PATH={tmp_path}"]
    subprocess.run(configure, cwd=tmp_path, check=True)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = [
        f"{page.relative_to(ROOT)}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
        for target in [page.parent / path if path else page]
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
