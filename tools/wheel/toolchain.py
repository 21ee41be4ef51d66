"""The compiler and libraries with which a wheel needs no more of a system than manylinux_2_28 promises.

That is glibc 2.28 and the libstdc++ of GCC 7, which has no C++20. As on the manylinux images, the linker
takes from that old shared library all that it has, and only the rest from the compiler's static one. A
process therefore has one C++ runtime, with one record of exceptions in flight, one terminate handler and one
set of locales and streams. A whole static copy would have its own of each.
"""

import io
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import conda
from elftools.elf.elffile import ELFFile  # type: ignore[import-not-found, unused-ignore]

PLATFORM = "manylinux_2_28_x86_64"
TRIPLE = "x86_64-conda-linux-gnu"
TOOLS = ["ccache", "cmake", "ninja", "patchelf", "pkg-config"]
LIBRARIES = {
    "cli11": "2.7",
    "fmt": "12.2",
    "libboost-headers": "1.91",
    "libdeflate": "1.26",
    "libthrift": "0.22",
    "libuv": "1.52",
    "nlohmann_json": "3.12",
    "openssl": "3.6",
    "thrift-compiler": "0.22",
    "zstd": "1.5",
}
# From GCC 13 on, <iostream> would draw a second set of standard streams out of the static library.
COMPILER = ["gxx_impl_linux-64=12.4", "sysroot_linux-64=2.28"]
# The oldest that a user may have. We link against them, or include their headers, and bundle none.
OLDEST = ["libgcc-ng=7.5", "libstdcxx-ng=7.5", "ucx=1.13"]

LINKER_OPTIONS = ["--as-needed", "--exclude-libs=ALL", "-z", "relro", "-z", "now", "-Map=%.map"]
# The members of the static library that hold what a process must have only once.
STATEFUL = re.compile(
    r"libstdc\+\+\.a\(((?:eh_|future|globals_io|ios|locale|mutex|new_|system_error)[^)]*)\)"
)

# conda-forge's Thrift imports three functions that GCC 7's library lacks, each the only one of its symbol
# version. These are the functions that older compilers call in their place.
THRIFT_FUNCTIONS = {
    "_ZSt28__throw_bad_array_new_lengthv": "_ZSt17__throw_bad_allocv",
    "__cxa_call_terminate": "_ZSt9terminatev",
}
THRIFT_VERSIONS = {
    "GLIBCXX_3.4.29": "GLIBCXX_3.4",
    "CXXABI_1.3.15": "GLIBCXX_3.4",
    "GLIBCXX_3.4.30": "GLIBCXX_3.4.11",  # condition_variable::wait, which keeps its name
}


def rewrite(library: Path, content: bytes | bytearray) -> None:
    # It may be a hard link into the package cache.
    library.unlink()
    library.write_bytes(content)


def bind_thrift_to_old_runtime(prefix: Path) -> None:
    library = (prefix / "lib/libthrift.so").resolve()
    content = bytearray(library.read_bytes())
    section: Any = ELFFile(io.BytesIO(content)).get_section_by_name(".gnu.version_r")
    needs = {need.name: need for _, of_file in section.iter_versions() for need in of_file}
    for new, old in THRIFT_VERSIONS.items():
        # An Elf64_Vernaux begins with the name's hash, and has the name itself 8 bytes on.
        entry = content.index(struct.pack("<I", needs[new]["vna_hash"]), section["sh_offset"])
        struct.pack_into("<I", content, entry, needs[old]["vna_hash"])
        struct.pack_into("<I", content, entry + 8, needs[old]["vna_name"])
    rewrite(library, content)
    renames = prefix / "thrift-functions.txt"
    renames.write_text("".join(f"{new} {old}\n" for new, old in THRIFT_FUNCTIONS.items()))
    subprocess.run([prefix / "bin/patchelf", "--rename-dynamic-symbols", renames, library], check=True)


def remove_prefix_from_openssl(prefix: Path) -> None:
    """It would load a configuration and modules from that path, which anyone may own on another machine."""
    library = (prefix / "lib/libcrypto.so").resolve()
    path = os.fsencode(prefix)
    rewrite(library, library.read_bytes().replace(path, b"/dev/null".ljust(len(path), b"/")))


def prepare(prefix: Path) -> None:
    bind_thrift_to_old_runtime(prefix)
    remove_prefix_from_openssl(prefix)


def require_one_runtime(build: Path) -> None:
    maps = list(build.rglob("*.map")) or sys.exit(f"The linker left no maps in {build}.")
    for linked in maps:
        if members := set(STATEFUL.findall(linked.read_text())):
            sys.exit(
                f"{linked.stem} has its own copy of libstdc++'s {', '.join(members)}. {linked} says why."
            )


class Toolchain:
    def __init__(self) -> None:
        libraries = [f"{name}={version}" for name, version in LIBRARIES.items()]
        self.prefix = conda.environment("toolchain", [*COMPILER, *TOOLS, *libraries], prepare)
        self.oldest = conda.environment("oldest", ["--no-deps", *OLDEST])
        self.compiler = self.prefix / f"bin/{TRIPLE}-g++"
        self.runtime = self.prefix / "old-runtime"
        self.write_runtime()

    def write_runtime(self) -> None:
        """A linker script, which the compiler finds before its own libstdc++."""
        [archive] = self.prefix.glob(f"lib/gcc/{TRIPLE}/*/libstdc++.a")
        tools = f"{self.prefix}/bin/{TRIPLE}"
        self.runtime.mkdir(exist_ok=True)
        # exception_ptr's code calls a private form of std::terminate, which would bring a second handler.
        for command in (
            [f"{tools}-ar", "x", str(archive), "eh_ptr.o"],
            [
                f"{tools}-objcopy",
                "--redefine-sym=_ZN10__cxxabiv111__terminateEPFvvE=_ZSt9terminatev",
                "eh_ptr.o",
            ],
            [f"{tools}-ar", "rcs", "exception_ptr.a", "eh_ptr.o"],
        ):
            subprocess.run(command, cwd=self.runtime, check=True)
        inputs = [self.oldest / "lib/libstdc++.so.6", self.runtime / "exception_ptr.a", archive]
        quoted = " ".join(f'"{path}"' for path in inputs)
        (self.runtime / "libstdc++.so").write_text(f"GROUP({quoted})\n")

    def variables(self) -> dict[str, str]:
        return {
            "PATH": f"{self.prefix}/bin:{os.environ['PATH']}",
            "CXX": str(self.compiler),
            # conda-forge's libfmt needs a newer runtime.
            "CXXFLAGS": "-DFMT_HEADER_ONLY",
            "LDFLAGS": f"-L{self.runtime} -Wl,-rpath-link,{self.prefix}/lib -Wl,{','.join(LINKER_OPTIONS)}",
            "CMAKE_PREFIX_PATH": f"{self.prefix}",
            "PKG_CONFIG_LIBDIR": f"{self.prefix}/lib/pkgconfig",
        }

    def definitions(self) -> dict[str, str]:
        return {
            # conda-forge has no TensorPipe, and Debian's needs a newer glibc.
            "TENSORCALL_TENSORPIPE": "OFF",
            "TENSORCALL_UCX_HEADERS": f"{self.oldest}/include",
            "TENSORCALL_MANYLINUX_GCC": f"{self.prefix}/bin/{TRIPLE}-gcc",
        }
