"""The statistics as Prometheus sees them, checked with its own promtool and server."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import threading
import time
import urllib.parse
from pathlib import Path

import pytest
from commands import AWKWARD, TOKEN, address_of, command
from ports import reserved_port
from support import WAIT_LIMIT, eventually, group, joined, meeting, output_of, program, worker

import tensorcall as tc

PAGE = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
NAME = AWKWARD + "\nsecond line"
NAME_AS_SHOWN = NAME.replace("\x1b", r"\x1b")
REQUEST = b"GET /metrics HTTP/1.1\r\n\r\n"


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


def connect(port, host="127.0.0.1"):
    return socket.create_connection((host, port), WAIT_LIMIT)


def get(port, path="/metrics", host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=WAIT_LIMIT)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(port, host="127.0.0.1"):
    """By series, its value."""
    status, text = get(port, host=host)
    assert status == 200
    samples = [line.rsplit(" ", 1) for line in text.split("\n")[:-1] if not line.startswith("#")]
    assert len(dict(samples)) == len(samples)
    return {series: float(value) for series, value in samples}


def agents_at(port):
    return {each.partition("{")[2][:-1] for each in scrape(port) if each.startswith("tensorcall_members")}


def alone(**options):
    return joined(meeting(), rank=0, world_size=1, **options)


def test_the_page_has_the_statistics_and_passes_promtool(port):
    with group(metrics_port=port, transports=["tcp"]) as (caller, server):
        server.serve(time.sleep, name="nap")
        for _ in range(3):
            caller.call(1, "nap", 0.005)
        for name in "nap", NAME, "x" * 300 + "a", "x" * 300 + "b", "\x01", r"\x01":
            assert caller.call_async(1, name, "no number").exception()
        stats, page, (_, text) = caller.stats().functions["nap"].made, scrape(port), get(port)
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    def made(metric, function="nap", more=""):
        return page[f'tensorcall_made_{metric}{{agent="worker0",rank="0",function="{function}"{more}}}']

    assert (made("calls_total"), made("errors_total"), made("calls_in_flight")) == (4, 1, 0)
    assert made("sent_bytes_total") == stats.sent.payload_bytes > 0
    assert made("call_duration_seconds_bucket", more=',le="0.004194304"') == 0
    assert made("call_duration_seconds_bucket", more=',le="274.877906944"') == 3
    assert made("call_duration_seconds_bucket", more=',le="+Inf"') == made("call_duration_seconds_count") == 3
    assert 0.01 + stats.latency.max <= made("call_duration_seconds_sum") <= 3 * stats.latency.max
    assert made("errors_total", "x" * 200) == made("errors_total", r"\\x01") == 2
    assert page['tensorcall_served_calls_total{agent="worker1",rank="1",function="nap"}'] == 4
    assert page['tensorcall_peers{agent="worker1",rank="1",transport="tcp"}'] == 1
    for metric in re.findall(r"^# TYPE (?:tensorcall_made_|tensorcall_served_)?(\w+)", text, re.MULTILINE):
        assert f"`{metric}`" in PAGE


def test_prometheus_answers_the_manuals_queries(tmp_path):
    release = threading.Event()
    with contextlib.ExitStack() as stack:
        first, second, web = (stack.enter_context(reserved_port()) for _ in range(3))
        (config,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
        ports = {"9400": first, "9401": second}
        # The interval is also a scrape's timeout.
        config = re.sub("940[01]", lambda found: str(ports[found[0]]), config).replace("5s", "1s")
        (tmp_path / "prometheus.yml").write_text(config)
        prometheus = subprocess.Popen(
            [
                "prometheus",
                f"--config.file={tmp_path}/prometheus.yml",
                f"--storage.tsdb.path={tmp_path}/data",
                f"--web.listen-address=127.0.0.1:{web}",
                "--log.level=warn",
            ]
        )
        stack.enter_context(prometheus)
        stack.callback(prometheus.kill)

        place = {**meeting(), "elastic": True}
        server = stack.enter_context(joined(place, rank=0, name=NAME, metrics_port=first))
        caller = stack.enter_context(joined(place, metrics_port=second))
        stack.callback(release.set)
        server.serve(release.wait, name=NAME)
        server.serve(abs)
        caller.with_options(timeout=None).call_async(0, NAME)

        def query(text):
            assert prometheus.poll() is None
            try:
                status, body = get(web, "/api/v1/query?" + urllib.parse.urlencode({"query": text}))
            except ConnectionRefusedError:
                return {}
            series = json.loads(body)["data"]["result"] if status == 200 else []
            return {each["metric"]["function"]: (each["metric"], float(each["value"][1])) for each in series}

        latency, failures, stuck = re.findall(r"```promql\n(.*?)```", PAGE, re.DOTALL)

        def is_answered():
            caller.call(0, "abs", -1)
            assert caller.call_async(0, "abs", "text").exception()
            time.sleep(0.1)
            # A scrape that times out hides the series until the next, so no answer is asked for twice.
            labels, _ = query(stuck).get(NAME_AS_SHOWN, ({}, 0))
            return (
                (labels.get("agent"), labels.get("rank")) == (NAME_AS_SHOWN, "0")
                and 0 < query(failures).get("abs", ({}, 0))[1] < 1
                and query(latency).get("abs", ({}, 0))[1] > 0
            )

        eventually(is_answered)


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_RANK": "3", "SLURM_LOCALID": "1"},
        {"OMPI_COMM_WORLD_LOCAL_RANK": "3", "SLURM_LOCALID": "1"},
        {"MPI_LOCALRANKID": "3"},
        {"SLURM_LOCALID": "3"},
    ],
)
def test_the_variable_counts_from_the_local_rank(port, variables, monkeypatch):
    for name, value in {**variables, "TENSORCALL_METRICS_PORT": str(port - 3)}.items():
        monkeypatch.setenv(name, value)
    with alone():
        assert agents_at(port) == {'agent="worker0",rank="0"'}
    with alone(metrics_port=0), pytest.raises(ConnectionRefusedError):
        connect(port)
    monkeypatch.setenv("TENSORCALL_METRICS_PORT", "65533")
    with pytest.raises(tc.UsageError, match="adds its local rank, 3"):
        tc.ProcessGroupAgent(rank=0, world_size=1)


def test_a_port_that_cannot_be_had_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tc.JoinError, match=rf"port {port}.*LOCAL_RANK"), alone(metrics_port=port):
            pass
    with pytest.raises(tc.UsageError, match="TENSORCALL_METRICS_PORT"):
        tc.ProcessGroupAgent(rank=0, world_size=1, metrics_port=70000)
    with pytest.raises(tc.UsageError, match="must be an IP address"):
        tc.ProcessGroupAgent(rank=0, world_size=1, metrics_port=port, metrics_host="node0")


def test_it_listens_on_loopback_unless_told_otherwise(port, monkeypatch):
    def listeners():
        shown = subprocess.check_output(["ss", "-Hltn", f"sport = :{port}"], text=True)
        return [line.split()[3] for line in shown.splitlines()]

    with alone(metrics_port=port):
        assert listeners() == [f"127.0.0.1:{port}"]
    monkeypatch.setenv("TENSORCALL_METRICS_HOST", "127.0.0.2")
    with alone(metrics_port=port):
        assert listeners() == [f"127.0.0.2:{port}"] and scrape(port, "127.0.0.2")


def test_agents_share_a_port_which_closes_with_the_last(port):
    with alone(metrics_port=port, group="mylib"):
        named = {'agent="worker0",group="mylib",rank="0"'}
        with alone(metrics_port=port), alone(metrics_port=port):
            assert agents_at(port) == named | {'agent="worker0",rank="0"', 'agent="worker0 (2)",rank="0"'}
        assert agents_at(port) == named
        waiting = connect(port)
        scrape(port)
    with waiting, pytest.raises(ConnectionRefusedError):
        assert waiting.recv(1) == b""
        connect(port)


def test_clients_and_commands_leave_the_port_to_the_job(port, monkeypatch):
    place = {**meeting(), "token": TOKEN}
    monkeypatch.setenv("TENSORCALL_METRICS_PORT", str(port))
    with group(**place), tc.connect(address_of(place), token=TOKEN):
        command("top", "--once", address_of(place))
        command("bench", "--transport=tcp", "--bytes=8")
        assert len(agents_at(port)) == 2


def test_the_series_do_not_grow_with_the_group(port):
    def series_of_rank_zero(size):
        with group(size, metrics_port=port) as agents:
            for rank in range(1, size):
                agents[0].call(rank, "echo", 1)
            return {each for each in scrape(port) if 'rank="0"' in each}

    assert series_of_rank_zero(2) == series_of_rank_zero(5)


def test_it_answers_while_the_only_handler_holds_the_gil(port):
    source = """
        import ctypes
        agent.serve(lambda: ctypes.PyDLL(None).system(b"echo held; read line"), name="hold")
    """
    place = {**meeting(), "elastic": True}
    with (
        worker(place, source, elastic=True, max_running_handlers=1, metrics_port=port) as process,
        joined(place) as agent,
    ):
        held = agent.call_async(0, "hold")
        assert process.stdout.readline() == "held\n"
        page = scrape(port)
        process.stdin.close()
        held.result()
    assert page['tensorcall_served_calls_in_flight{agent="worker0",rank="0",function="hold"}'] == 1
    assert page['tensorcall_handlers{agent="worker0",rank="0",state="running"}'] == 1


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"GET /metrics?name=x HTTP/1.0\n\n", 200),
        (b"GET / HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 405),
        (b"\x16\x03\x00\xff\r\n\r\n", 400),
        (b"\n\n", 400),
        (b"GET /" + 100_000 * b"x", 431),
    ],
    ids=lambda each: str(each)[:20],
)
def test_each_request_gets_its_status(port, request_, status):
    with alone(metrics_port=port), connect(port) as client:
        for part in request_[:7], request_[7:]:
            client.sendall(part)
            assert scrape(port)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 %d " % status)


def test_clients_that_stall_or_never_stop_are_dropped(port):
    with alone(metrics_port=port) as agent, contextlib.ExitStack() as stack:
        with connect(port) as endless, pytest.raises(ConnectionError):
            for _ in range(1000):
                endless.sendall(bytes(1 << 20))

        silent = [stack.enter_context(connect(port)) for _ in range(257)]
        assert silent[0].recv(1) == b"" and scrape(port)

        # The page becomes larger than the sockets' buffers.
        for number in range(100):
            assert agent.call_async(0, f"{number:0200}").exception()
        readers = [stack.enter_context(socket.socket()) for _ in range(9)]
        for reader in readers:
            reader.settimeout(WAIT_LIMIT)
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            reader.connect(("127.0.0.1", port))
            reader.sendall(REQUEST)
            reader.recv(1, socket.MSG_PEEK)

        def is_whole(reader):
            head, _, body = reader.makefile("rb").read().partition(b"\r\n\r\n")
            return b"Content-Length: %d\r\n" % len(body) in head

        assert not is_whole(readers[0]) and is_whole(readers[1])


def test_a_forked_child_neither_keeps_the_port_nor_harms_it(port):
    source = f"""
        import os, socket, warnings, tensorcall as tc
        warnings.simplefilter("ignore", DeprecationWarning)

        def agents():
            with socket.create_connection(("127.0.0.1", {port})) as client:
                client.sendall({REQUEST!r})
                print(*[line.split('"')[1] for line in client.makefile() if "members{{" in line])

        port_is_free, tell = os.pipe()
        with tc.ProcessGroupAgent(name="parent", metrics_port={port}) as agent:
            if os.fork() == 0:
                agent.close()
                os._exit(0)
            os.wait()
            if os.fork() == 0:
                os.close(tell)
                os.read(port_is_free, 1)
                with tc.ProcessGroupAgent(name="child", metrics_port={port}):
                    agents()
                os._exit(0)
            agents()
        os.close(tell)
        os.wait()
    """
    with program(source) as process:
        assert output_of(process) == "parent\nchild\n"
