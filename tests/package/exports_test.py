"""Compares the shared library's symbols with the public headers."""

import os
import re
import subprocess
import unittest
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include"
# The qualified name in, say, "typeinfo for tensorcall::Error" or "tensorcall::Value::text() const".
OWN_NAME = re.compile(r"(?:[a-z -]+ (?:for|to) )?(tensorcall(?:::~?\w+)+)")


def is_public(symbol: str, public_words: set[str]) -> bool:
    name = OWN_NAME.match(symbol)
    return name is not None and public_words.issuperset(re.findall(r"\w+", name[1]))


class SharedLibrary(unittest.TestCase):
    def test_exports_only_names_from_the_public_headers(self) -> None:
        code = "".join(re.sub("//.*", "", header.read_text()) for header in INCLUDE.rglob("*.h"))
        public_words = set(re.findall(r"\w+", code))
        command = [os.environ["NM"], "--dynamic", "--defined-only", "--demangle", os.environ["LIBRARY"]]
        symbols = [
            line.split(maxsplit=2)[2] for line in subprocess.check_output(command, text=True).splitlines()
        ]

        self.assertIn("tensorcall::ProcessGroupAgent::join()", symbols)
        self.assertIn("typeinfo for tensorcall::Error", symbols)
        self.assertEqual([symbol for symbol in symbols if not is_public(symbol, public_words)], [])


if __name__ == "__main__":
    unittest.main()
