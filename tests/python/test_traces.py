"""Traces, `tensorcall merge` and `tensorcall report`."""

import asyncio
import html
import json
import os
import re
import shutil
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import numpy
import pytest
from commands import AWKWARD, STAND_IN_NVML, command
from support import WAIT_LIMIT, eventually, group, joined, meeting, output_of, program, worker

import tensorcall as tc


def refuse(why):
    raise ValueError(why)


def trace_a_run(folder, size=2):
    with group(size, trace=folder) as (caller, server, *_):
        server.serve(time.sleep, name=AWKWARD)
        with caller.span("step " + AWKWARD):
            for _ in range(20):
                caller.call(1, "echo", numpy.ones(1000))
            caller.call(1, AWKWARD, 0.25)
        server.serve(refuse)
        assert caller.call_async(1, "refuse", AWKWARD).exception()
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


def rows_of(folder, table):
    """Of the report, each by its headings."""
    found = re.search(rf"<table id={table}\b.*?</table>", (folder / "report.html").read_text(), re.DOTALL)
    headings, *rows = (
        [html.unescape(re.sub("<.*?>", "", cell)).strip("\n ■") for cell in re.split("<t[hd][^>]*>", row)[1:]]
        for row in (found[0] if found else "<tr>").split("<tr>")[1:]
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]


def splits_of(folder):
    """For each rank, the percentages by activity."""
    command("report", folder)
    rows = rows_of(folder, "split")
    return [{name: float(cell[:-1]) for name, cell in row.items() if cell.endswith("%")} for row in rows]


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
    # The thread that answered `getpid` may have been killed before it could end its span.
    (unfinished,) = only(rows_of(tmp_path, "unfinished"), function="block")
    (failed,) = rows_of(tmp_path, "failed")
    assert unfinished["when the trace ended"] == "the handler was still running"
    assert failed["error"].startswith("PeerLostError: failed, and may have run")
    for row in unfinished, failed:
        assert (row["function"], row["caller"][:6], row["callee"]) == ("block", "rank 1", "rank 0 (worker0)")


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
        (lambda text: text.replace('"version":2', '"version":3'), "a later release"),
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


@pytest.mark.unsanitized("it measures resident memory, and the sanitizer keeps what is freed")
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
    # It has an allocator of its own, and hangs beside a sanitizer's.
    browser = ["env", "--unset=LD_PRELOAD", "chromium"]
    shown = [*browser, *flags, f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
    return subprocess.run(shown, capture_output=True, text=True, check=True, timeout=2 * WAIT_LIMIT).stdout


def test_the_report_shows_names_as_text_in_a_browser(traces, tmp_path):
    command("report", traces)
    dom = in_chromium(traces / "report.html", tmp_path / "profile")
    assert "<title>tensorcall report</title>" in dom
    assert not {"script", "img", "link", "iframe"} & set(re.findall(r"<(\w+)", dom))
    cells = [html.unescape(each) for each in re.findall(r"<td>(.*?)</td>", dom, re.DOTALL)]
    name = AWKWARD.replace("\x1b", r"\x1b")
    assert cells.count(name) >= 2 and "step " + name in cells
    assert any(each.startswith("RemoteError: threw ValueError: " + name) for each in cells)
    assert {"CPU %", "resident MB"} <= set(re.findall(r"<figcaption>(.*?)<", dom))
    assert dom.count("<polyline") >= 4


def test_the_report_lists_the_slowest_calls_and_each_kind_of_failure(tmp_path):
    release = threading.Event()
    with group(trace=tmp_path) as (caller, server):
        server.serve(refuse)
        server.serve(release.wait, name="block")
        start = time.monotonic()
        for number in range(30):
            assert caller.call_async(1, "refuse", f"row {number}").exception()
        assert caller.call_async(1, "missing").exception()
        # So this call is slower than all of those, however busy the machine is.
        assert caller.with_options(timeout=time.monotonic() - start).call_async(1, "block").exception()
        release.set()
        caller.send(1, "refuse", "sent")
        eventually(lambda: caller.stats(1).failed_sends == 1 and server.stats().running_handlers == 0)
    command("report", tmp_path)
    failed = rows_of(tmp_path, "failed")
    assert [(row["function"], row["count"], row["error"].split(":")[0]) for row in failed] == [
        ("refuse", "30", "RemoteError"),
        ("missing", "1", "UnknownFunctionError"),
        ("block", "1", "TimeoutError"),
        ("refuse", "1", "RemoteError"),
    ]
    assert failed[0]["error"].endswith("ValueError: row 0") and failed[3]["error"].endswith("sent")
    assert {(row["caller"], row["callee"]) for row in failed} == {("rank 0 (worker0)", "rank 1 (worker1)")}
    slowest = rows_of(tmp_path, "slowest")
    (block,) = only(slowest, function="block")
    assert len(slowest) == 20 and (block["began at"], block["error"]) == (
        failed[2]["began at"],
        failed[2]["error"],
    )
    assert rows_of(tmp_path, "unfinished") == []


WORK = """
import pathlib, threading, time, tensorcall as tc

def await_a_whole_interval():
    (trace,) = pathlib.Path({folder!r}).iterdir()
    before = trace.read_bytes().count(b'"CPU %"')
    while trace.read_bytes().count(b'"CPU %"') < before + 2:
        time.sleep(0.05)

# However late the samples come, the work then shares none with joining, calling or leaving.
def between_samples(work):
    await_a_whole_interval()
    work()
    await_a_whole_interval()

def nap():
    time.sleep(0.2)

def burn():
    start = time.thread_time()
    while time.thread_time() < start + 0.2:
        pass

def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()

agent = tc.ProcessGroupAgent(trace={folder!r})
agent.serve(lambda: {in_handler}, name="work")
with agent:
    agent.call(0, "work")
    {in_main}
"""


@pytest.mark.parametrize(
    ("in_handler", "in_main", "activity"),
    [
        ("between_samples(nap)", "pass", "idle"),
        ("None", "between_samples(nap)", "idle"),
        ("between_samples(burn)", "pass", "computing"),
        ("None", "between_samples(burn)", "computing"),
        ("between_samples(lambda: on_a_thread(burn))", "pass", "computing"),
    ],
)
def test_only_what_uses_a_processor_is_computing(tmp_path, in_handler, in_main, activity):
    with program(WORK.format(folder=str(tmp_path), in_handler=in_handler, in_main=in_main)) as process:
        output_of(process)
    command("report", tmp_path)
    # In seconds and not in shares, since a busy machine can add any amount to any activity.
    cells = re.findall(r"title='([\d.]+) (\w+)'", (tmp_path / "report.html").read_text())
    seconds = [float(number) * {"s": 1, "ms": 1e-3}.get(unit, 0) for number, unit in cells]
    assert seconds[{"computing": 0, "idle": -1}[activity]] > 0.15


def split_of(folder, spans, samples, version=2):
    """A span is a thread, a category and its two times. Thread 1 has joined, and 2 is the library's. By its
    time, a sample has counters, and threads for their own."""
    about = {"version": version, "rank": 0, "name": "a", "clock": "c", "wall_offset_us": 0}
    events = [
        {"ph": "M", "name": "tensorcall", "tid": 1, "args": about},
        {"ph": "M", "name": "thread_name", "tid": 2, "args": {"name": "tc-worker"}},
        {"ph": "C", "tid": 9, "name": "resident MB", "ts": 0, "args": {"value": 1}},
    ]
    events += [
        {"ph": "X", "tid": tid, "cat": kind, "name": kind, "ts": 1e6 * start, "dur": 1e6 * (end - start)}
        for tid, kind, start, end in spans
    ]
    for ts, sample in samples.items():
        for key, value in {"CPU %": 0, **sample}.items():
            which = {"name": key} if isinstance(key, str) else {"name": "thread busy %", "id": str(key)}
            events.append({"ph": "C", "tid": 9, "ts": 1e6 * ts, "args": {"value": value}, **which})
    (folder / "rank0-0.json").write_text(json.dumps(events))
    return {name: share for name, share in splits_of(folder)[0].items() if share != 0}


SLEEPING_HANDLER = [(1, "wait", 0, 100), (2, "handler", 0, 60)]
SPLITS = {
    "a thread that polls": ([], {100: {1: 3}}, {"computing": 3, "idle": 97}),
    "a handler that sleeps": (SLEEPING_HANDLER, {100: {}}, {"waiting": 40, "idle": 60}),
    "spinning in the library": (
        [(1, "wait", 0, 100), (2, "handler", 0, 10), (2, "transfer", 10, 30)],
        {100: {1: 100, 2: 100}},
        {"computing": 10, "communicating": 20, "waiting": 70},
    ),
    "handlers that wait for each other": (
        [(2, "handler", 0, 100), (2, "wait", 0, 100)],
        {100: {}},
        {"waiting": 100},
    ),
    "handlers side by side": (
        [(2, "handler", 0, 30), (3, "handler", 0, 30)],
        {100: {2: 30, 3: 30}},
        {"computing": 30, "idle": 70},
    ),
    "a pool that helps": ([], {100: {1: 40, "other threads busy %": 45}}, {"computing": 45, "idle": 55}),
    "a late turn on a processor": ([], {50: {}, 100: {1: 180}}, {"computing": 90, "idle": 10}),
    "sleeping until a GPU is done": (
        SLEEPING_HANDLER,
        {60: {"GPU 0 %": 90}, 100: {}},
        {"GPU busy": 54, "waiting": 40, "idle": 6},
    ),
    "the innermost span": (
        [
            (1, "computing", 0, 50),
            (1, "wait", 10, 40),
            (1, "transfer", 15, 20),
            (1, "communicating", 90, 100),
        ],
        {50: {1: 50}, 100: {}},
        {"computing": 20, "communicating": 15, "waiting": 25, "idle": 40},
    ),
}


@pytest.mark.parametrize(("spans", "samples", "split"), SPLITS.values(), ids=SPLITS)
def test_the_split_follows_the_spans_and_the_samples(tmp_path, spans, samples, split):
    assert split_of(tmp_path, spans, samples) == split


def test_version_1_is_split_by_the_cpu_time_of_the_process(tmp_path):
    samples = {100: {"CPU %": 25, "program thread CPU %": 5}}
    assert split_of(tmp_path, SLEEPING_HANDLER, samples, 1) == {"computing": 20, "waiting": 40, "idle": 40}


def test_traces_of_version_1_open_whole(tmp_path):
    """Rank 0 called `burn`, `nap` and `boom`, which threw, and was killed during `hang`, as was rank 1."""
    folder = shutil.copytree(Path(__file__).with_name("traces_of_version_1"), tmp_path / "traces")
    written = [json.loads(path.read_text() + "]") for path in sorted(folder.iterdir())]
    events = merged(folder)
    for pid, own in enumerate(written, 1):
        # A span's two parts become one event, and a call that never ended gets an end.
        wanted = Counter(
            (each["ph"].replace("B", "X"), each["name"]) for each in own[1:] if each["ph"] != "E"
        )
        assert wanted <= Counter((each["ph"], each["name"]) for each in only(events, pid=pid))
    caller, server = splits_of(folder)
    assert caller["waiting"] > 90 and 15 < server["computing"] < 35 and server["idle"] > 60
    assert [row["function"] for row in rows_of(folder, "slowest")] == ["nap", "burn", "boom"]
    assert [row["function"] for row in rows_of(folder, "unfinished")] == ["hang", "hang"]
    page = (folder / "report.html").read_text()
    assert "do not record which calls failed" in page and "no call that failed" not in page
