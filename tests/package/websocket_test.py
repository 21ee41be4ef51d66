"""Builds examples/websocket against the installed package alone, and runs it through proxies on loopback."""

import contextlib
import os
import re
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
import unittest
from pathlib import Path

import working_tree
from ports import reserved_port

CMAKE = os.environ["CMAKE"]
EXAMPLE = working_tree.ROOT / "examples/websocket"
NGINX = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
WAIT_LIMIT = 120
ROUNDS = [
    f"round {number}: 2 updates of 4194304 bytes, weights at {weights}"
    for number, weights in enumerate((0.75, 1.125, 1.3125, 1.40625), 1)
]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx():
    """Yields the server's port, the URL that leads there, and the log."""
    with tempfile.TemporaryDirectory() as folder, reserved_port() as front, reserved_port() as back:
        ports = {"8080": front, "8081": back}
        settings = re.sub("808[01]", lambda port: str(ports[port[0]]), (EXAMPLE / "nginx.conf").read_text())
        Path(folder, "nginx.conf").write_text(settings)
        command = [NGINX, "-p", folder, "-e", "error.log", "-c", "nginx.conf"]
        with subprocess.Popen(command) as process:
            try:
                while not accepts(front):
                    assert process.poll() is None, "nginx has not started"
                    time.sleep(0.01)
                yield back, f"ws://127.0.0.1:{front}/tensorcall", Path(folder, "access.log")
            finally:
                process.terminate()


class Tunnel(socketserver.StreamRequestHandler):
    """A forward proxy that knows one name, which nobody else can look up."""

    rbufsize = 0

    def handle(self):
        request = list(iter(self.rfile.readline, b"\r\n"))
        with socket.socket() as far, contextlib.suppress(OSError):
            if request[0] != b"CONNECT server.invalid:80 HTTP/1.1\r\n" or far.connect_ex(self.server.target):
                self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
                return
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            back = threading.Thread(target=self.carry, args=(far, self.request))
            back.start()
            self.carry(self.request, far)
            back.join()

    def carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class WebSocketExample(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        base = Path(folder.name)
        cls.prefix, cls.build = base / "installed", base / "build"
        source = shutil.copytree(EXAMPLE, base / "source")
        for command in (
            ["--install", os.environ["BUILD_DIR"], "--prefix", cls.prefix],
            ["-S", source, "-B", cls.build, f"-DCMAKE_PREFIX_PATH={cls.prefix}"],
            ["--build", cls.build, "--parallel", str(len(os.sched_getaffinity(0)))],
        ):
            subprocess.run([CMAKE, *command], env=working_tree.build_environment(base), check=True)

    def federate(self, *arguments):
        command = [self.prefix / "bin/tensorcall", "run", "-n", "3", self.build / "federated"]
        output = subprocess.check_output([*command, *map(str, arguments)], text=True, timeout=WAIT_LIMIT)
        self.assertEqual(output.splitlines(), ROUNDS)

    def test_conforms_directly_and_through_nginx(self):
        with nginx() as (port, url, _):
            environment = {**os.environ, "WEBSOCKET_PORT": str(port), "WEBSOCKET_URL": url}
            result = subprocess.run(
                [self.build / "conformance"], env=environment, stdout=subprocess.PIPE, text=True
            )
        self.assertEqual(result.returncode, 0, result.stdout)
        for way in ("Direct", "Proxied"):
            self.assertIn(f"OK ] {way}/Conformance.NeverLosesAWakeUp", result.stdout)

    def test_a_group_joins_and_trains_through_nginx_for_little_more_than_its_tensors(self):
        tensors = len(ROUNDS) * 2 * 4194304
        with nginx() as (port, url, log):
            self.federate(port, url)
            # Each client has a link for membership and one for calls. nginx logs one once it has closed.
            deadline = time.monotonic() + WAIT_LIMIT
            while len(tunnels := re.findall(r"^101 (\d+) (\d+)$", log.read_text(), re.MULTILINE)) < 4:
                self.assertLess(time.monotonic(), deadline)
                time.sleep(0.01)
        up, down = (sum(map(int, direction)) / tensors for direction in zip(*tunnels, strict=True))
        print(f"{up:.4f}x the tensors' bytes up, and {down:.4f}x down")
        self.assertTrue(1 < up <= 1.01)
        # After the first round, the server compresses these weights if it finds the link slow.
        self.assertTrue(1 / len(ROUNDS) < down <= 1.01)

    def test_a_group_trains_through_a_forward_proxy(self):
        with reserved_port() as port, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
            proxy.target = "127.0.0.1", port
            threading.Thread(target=proxy.serve_forever).start()
            try:
                self.federate(port, "ws://server.invalid", f"http://127.0.0.1:{proxy.server_address[1]}")
            finally:
                proxy.shutdown()

    def test_the_gateways_interface_is_installed_too(self):
        self.assertIn("service Gateway", (self.prefix / "share/tensorcall/gateway.thrift").read_text())


if __name__ == "__main__":
    unittest.main()
