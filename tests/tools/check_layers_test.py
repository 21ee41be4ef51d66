"""Runs the layer check on small trees that keep or break its rules."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECK = Path(__file__).parents[2] / "tools" / "check_layers.py"


def check(source: str, header: str) -> subprocess.CompletedProcess[str]:
    """Checks a tree in which `source` includes `header`, and rpc/engine.h exists."""
    with tempfile.TemporaryDirectory() as root:
        for name, text in {"rpc/engine.h": "", source: f"// A file.\n#include {header}\n"}.items():
            file = Path(root, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return subprocess.run([sys.executable, CHECK, root], capture_output=True, text=True)


class LayerCheck(unittest.TestCase):
    def assert_refused(self, source: str, header: str, reason: str) -> None:
        result = check(source, header)
        self.assertEqual(result.returncode, 1)
        self.assertIn(reason, result.stdout)

    def test_accepts_includes_that_point_down(self) -> None:
        for source, header in [
            ("rpc/a.cpp", '"serde/codec.h"'),
            ("rpc/a.cpp", '"engine.h"'),
            ("agents/a.cpp", '"transport/tcp/transport.h"'),
            ("transport/tcp/a.cpp", '"transport/tcp/socket.h"'),
            ("transport/tcp/a.cpp", '"transport/stream/reader.h"'),
            ("transport/tcp/a.cpp", "<thrift/transport/TBufferTransports.h>"),
            ("cli/a.cpp", "<tensorcall/agent.h>"),
            ("include/tensorcall/a.h", "<string_view>"),
        ]:
            with self.subTest(source=source, header=header):
                result = check(source, header)
                self.assertEqual((result.returncode, result.stdout), (0, ""))

    def test_refuses_an_upward_include_however_it_is_spelt(self) -> None:
        for header in ['"rpc/engine.h"', "<rpc/engine.h>", '"../rpc/engine.h"', '"core/../rpc/engine.h"']:
            with self.subTest(header=header):
                self.assert_refused("core/a.cpp", header, "core/a.cpp:2: includes rpc/engine.h")

    def test_keeps_serde_and_transport_apart(self) -> None:
        self.assert_refused("serde/a.h", '"transport/ring.h"', "serde/ may not include transport/")
        self.assert_refused("transport/shm/a.h", '"serde/codec.h"', "transport/ may not include serde/")

    def test_lets_only_agents_name_a_concrete_transport(self) -> None:
        for source in ["rpc/a.cpp", "transport/a.cpp", "transport/shm/a.cpp"]:
            with self.subTest(source=source):
                self.assert_refused(source, '"transport/tcp/transport.h"', "concrete transport")

    def test_keeps_private_and_third_party_headers_out_of_public_ones(self) -> None:
        for header in ['"core/log.h"', "<fmt/format.h>", "<uv.h>"]:
            with self.subTest(header=header):
                self.assert_refused("include/tensorcall/detail/a.h", header, "a public header")

    def test_holds_the_command_and_the_examples_to_the_public_interface(self) -> None:
        self.assert_refused("cli/a.cpp", '"core/log.h"', "cli/ may not include core/")
        self.assert_refused("examples/a.cpp", '"rpc/engine.h"', "examples/ may not include rpc/")

    def test_refuses_a_folder_that_has_no_place(self) -> None:
        self.assert_refused("misc/a.cpp", "<vector>", "misc/: give this folder its place")


if __name__ == "__main__":
    unittest.main()
