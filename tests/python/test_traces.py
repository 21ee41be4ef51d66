"""Traces, `tensorcall merge` and `tensorcall report`."""

import asyncio
import html
import json
import os
import re
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy
import pytest
from commands import AWKWARD, STAND_IN_NVML, command
from support import WAIT_LIMIT, eventually, group, joined, meeting, program, worker

import tensorcall as tc


def trace_a_run(folder, size=2):
    with group(size, trace=folder) as (caller, server, *_):
        server.serve(time.sleep, name=AWKWARD)
        with caller.span("step " + AWKWARD):
            for _ in range(20):
                caller.call(1, "echo", numpy.ones(1000))
            caller.call(1, AWKWARD, 0.25)
    return folder


@pytest.fixture
def traces(tmp_path):
    return trace_a_run(tmp_path / "new folder")


def merged(*paths):
    return json.loads(Path(command("merge", *paths).stdout.strip()).read_text())


def only(events, **wanted):
    return [each for each in events if wanted.items() <= each.items()]


def events_of(folder, rank):
    (path,) = folder.glob(f"rank{rank}-*.json")
    return path, json.loads(path.read_text())


def assert_arrows_point_forward(events):
    starts = {each["id"]: each for each in only(events, ph="s")}
    ends = only(events, ph="f")
    assert len(ends) >= 40
    for end in ends:
        start = starts[end["id"]]
        assert (start["cat"], start["name"]) == (end["cat"], end["name"])
        assert start["pid"] != end["pid"] and 0 <= end["ts"] - start["ts"] < WAIT_LIMIT * 1e6


def test_a_trace_has_every_stage_and_an_arrow_to_each_handler(traces):
    events = merged(traces)
    assert [each["args"]["name"] for each in only(events, name="process_name")] == [
        "rank 0 (worker0)",
        "rank 1 (worker1)",
    ]
    caller, server = (
        Counter(each.get("cat") for each in only(events, pid=pid) if each["ph"] in "Xb") for pid in (1, 2)
    )
    assert min(caller[stage] for stage in ("call", "encode", "transfer", "decode")) >= 21
    assert min(server[stage] for stage in ("queue", "decode", "handler", "encode", "transfer")) >= 21
    (step,) = only(events, name="step " + AWKWARD)
    (handler,) = only(events, cat="handler", name=AWKWARD)
    assert step["ts"] < handler["ts"] < handler["ts"] + 250_000 <= step["ts"] + step["dur"]
    assert_arrows_point_forward(events)
    # A viewer draws an arrow only between spans.
    for point in only(events, ph="s") + only(events, ph="f"):
        assert any(
            each["ts"] <= point["ts"] <= each["ts"] + each["dur"]
            for each in only(events, ph="X", tid=point["tid"])
        )
    assert {"CPU %", "resident MB", "host to device MB"} <= {each["name"] for each in only(events, ph="C")}


def test_without_a_trace_there_is_no_thread_and_spans_do_nothing(pair):
    with pair[0].span("step"):
        names = subprocess.run(
            ["sh", "-c", f"cat /proc/{os.getpid()}/task/*/comm"], capture_output=True, check=False
        ).stdout
    assert b"tc-loop" in names and b"tc-trace" not in names
    with pytest.raises(tc.UsageError, match="computing"):
        pair[0].span("step", "idle")
    with pytest.raises(tc.UsageError, match="TENSORCALL_TRACE"):
        tc.ProcessGroupAgent(rank=0, world_size=1, trace=__file__)


def test_a_killed_ranks_file_is_merged_with_its_gpus_curves(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORCALL_TRACE", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN_NVML))
    place = {**meeting(), "elastic": True}
    with worker(place, elastic=True) as victim, joined(place) as agent:
        agent.call(0, "getpid")
        stuck = agent.call_async(0, "block")
        (path,) = tmp_path.glob("rank0-*")
        eventually(lambda: '"GPU 1 %"' in path.read_text().partition('"handler","name":"block"')[2])
        victim.kill()
        assert stuck.exception()
        victim.wait()
    for cut in range(1, 4):
        assert "rank 0 (worker0) breaks off" in command("merge", tmp_path).stderr
        events = merged(tmp_path)
        assert only(events, name="GPU 1 %", pid=1)[0]["args"] == {"value": 41}
        assert only(events, name="GPU 1 memory MB", pid=1)[0]["args"] == {"value": 2000}
        assert only(events, name="getpid", pid=2)
        assert only(events, name="block", cat="handler", ph="X")[0]["args"]["unfinished"]
        os.truncate(path, path.stat().st_size - 7 * cut)
    (tmp_path / "rank5-killed-at-once.json").touch()
    command("report", tmp_path)
    assert "GPU 1 memory MB" in (tmp_path / "report.html").read_text()


def test_a_coroutines_steps_are_spans(tmp_path):
    async def patient():
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)
        except asyncio.TimeoutError:
            time.sleep(0.05)
            return "late"

    with group(trace=tmp_path) as (caller, server):
        server.serve(patient)
        assert caller.call(1, "patient") == "late"
    steps = only(merged(tmp_path), cat="computing", name="patient")
    assert len(steps) > 1 and max(each["dur"] for each in steps) >= 50_000


def test_machines_whose_clocks_disagree_are_aligned_by_their_messages(traces):
    path, events = events_of(traces, 1)
    events[0]["args"] |= {"clock": "another machine", "wall_offset_us": 0}
    for each in events:
        if "ts" in each:
            each["ts"] += 3.6e9
    # As an editor on Windows would save it.
    path.write_text(json.dumps(events, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert_arrows_point_forward(merged(traces))


def test_a_folder_stands_for_its_latest_run(traces):
    earlier = list(traces.iterdir())
    trace_a_run(traces, 3)
    assert "left out 2 files" in command("merge", traces).stderr
    assert len(only(merged(traces), name="process_name")) == 3
    assert len(only(merged(traces.parent, traces), name="process_name")) == 3
    assert len(only(merged(*earlier), name="process_name")) == 2


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), "a later release"),
        (lambda text: text.replace('"ts":', '"ts"', 1), "syntax error"),
        (lambda text: "[" * 10**6, "nested more than"),
        (lambda text: '{"traceEvents": []}', "not the trace of one rank"),
    ],
)
def test_what_is_no_trace_is_refused_by_name(traces, damage, text):
    path, _ = events_of(traces, 1)
    path.write_text(damage(path.read_text()))
    message = command("merge", traces, status=1).stderr
    assert path.name in message and text in message


def test_no_trace_is_overwritten_and_an_empty_folder_is_explained(traces):
    path, events = events_of(traces, 0)
    assert "one of the traces" in command("merge", traces, "-o", path, status=1).stderr
    assert events_of(traces, 0) == (path, events)
    assert "TENSORCALL_TRACE" in command("report", traces.parent, status=1).stderr


def test_memory_is_bounded_and_a_full_disk_ends_only_the_trace(tmp_path):
    source = f"""
        import os, resource, tensorcall as tc
        resource.setrlimit(resource.RLIMIT_FSIZE, (40 << 20, 40 << 20))
        with tc.ProcessGroupAgent(trace={str(tmp_path)!r}) as agent:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            (file,) = os.scandir({str(tmp_path)!r})
            while os.path.getsize(file) < 40 << 20:
                for _ in range(500_000):
                    with agent.span("step"):
                        pass
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    with program(source) as process:
        out, errors = process.communicate(timeout=WAIT_LIMIT)
    assert process.returncode == 0 and "the trace ends here" in errors
    assert int(out) < 40_000


def in_chromium(page, profile):
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    shown = ["chromium", *flags, f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
    return subprocess.run(shown, capture_output=True, text=True, check=True, timeout=2 * WAIT_LIMIT).stdout


def test_the_report_shows_names_as_text_in_a_browser(traces, tmp_path):
    command("report", traces)
    dom = in_chromium(traces / "report.html", tmp_path / "profile")
    assert "<title>tensorcall report</title>" in dom
    assert not {"script", "img", "link", "iframe"} & set(re.findall(r"<(\w+)", dom))
    cells = [html.unescape(each) for each in re.findall(r"<td>(.*?)</td>", dom)]
    name = AWKWARD.replace("\x1b", r"\x1b")
    assert cells.count(name) == 2 and "step " + name in cells
    assert {"CPU %", "resident MB"} <= set(re.findall(r"<figcaption>(.*?)<", dom))
    assert dom.count("<polyline") >= 4


def test_the_split_goes_by_each_threads_innermost_span(tmp_path):
    about = {"version": 1, "rank": 0, "name": "a", "clock": "c", "wall_offset_us": 0}
    events = [{"ph": "M", "name": "tensorcall", "tid": 1, "args": about}]
    spans = [
        (1, "computing", 0, 50),
        (1, "wait", 10, 30),
        (1, "transfer", 15, 5),
        (2, "handler", 18, 4),
        (2, "encode", 90, 10),
    ]
    events += [
        {"ph": "X", "tid": tid, "cat": kind, "name": kind, "ts": 1e6 * ts, "dur": 1e6 * dur}
        for tid, kind, ts, dur in spans
    ]
    events += [
        {"ph": "C", "tid": 3, "name": "program thread CPU %", "ts": 1e6 * ts, "args": {"value": value}}
        for ts, value in [(60, 90), (100, 0)]
    ]
    (tmp_path / "rank0-0.json").write_text(json.dumps(events))
    command("report", tmp_path)
    assert re.findall(r">([\d.]+)%", (tmp_path / "report.html").read_text()) == ["34.0", "13.0", "53.0"]
