"""Runs the examples as their readers would. The environment names the programs."""

import os
import re
import subprocess
import unittest

ROW = re.compile(r"^(\w[\w ]*?) +(\d) +(\w+) +(\w+) +(\d+) +[\d.]+ us$", re.MULTILINE)
MOBILENET_BYTES = 14_156_352


def run(ranks: int, program: str) -> str:
    command = [os.environ["TENSORCALL"], "run", "-n", str(ranks), os.environ[program]]
    environment = {name: value for name, value in os.environ.items() if name != "TENSORCALL_TRANSPORTS"}
    return subprocess.check_output(command, env=environment, text=True)


class Examples(unittest.TestCase):
    def test_hello_runs_on_two_ranks(self) -> None:
        self.assertEqual(run(2, "HELLO"), "5 1\n")

    def test_demo_sends_each_mode_over_each_transport_with_little_overhead(self) -> None:
        output = run(3, "DEMO")
        self.assertIn("All verified. The state dict has 314 tensors.", output)

        rows = ROW.findall(output)
        modes = {"ack": "payload_only", "structured call": "pickle", "state dict": "tensor_zip"}
        expected = [
            (message, peer, mode, transport)
            for transport in ("shm", "tcp")
            for peer in "12"
            for message, mode in modes.items()
        ]
        self.assertEqual([row[:4] for row in rows], expected)
        for message, *_, wire_bytes in rows:
            least = MOBILENET_BYTES if message == "state dict" else 1
            self.assertIn(int(wire_bytes), range(least, least + least // 50 + 512), output)


if __name__ == "__main__":
    unittest.main()
