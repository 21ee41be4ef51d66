"""Runs `tensorcall run` on real processes. TENSORCALL names the command.

Every process of a job holds the job's output pipe, so the end of the output proves that none is left.
"""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import unittest

TENSORCALL = os.environ["TENSORCALL"]
WAIT_LIMIT = 60
JOB_VARIABLES = {"MASTER_PORT", "PYTHONUNBUFFERED", "TENSORCALL_ELASTIC", "TENSORCALL_TOKEN"}

# Ranks that wait to be stopped do so for longer than a test waits, but not for ever.
PRELUDE = f"""
import json, os, signal, socket, subprocess, sys, time
rank = int(os.environ["RANK"])
restarts = int(os.environ["TENSORCALL_RESTART_COUNT"])
def say(line): os.write(1, f"{{line}}\\n".encode())
def wait(): time.sleep({2 * WAIT_LIMIT})
"""


def python(script: str) -> list[str]:
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script)]


class Job(subprocess.Popen[str]):
    def __init__(self, *words: str, env: dict[str, str] | None = None, via: tuple[str, ...] = ()) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in JOB_VARIABLES}
        super().__init__(
            [*via, TENSORCALL, *words],
            env=inherited | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def expect(self, *lines: str) -> None:
        """Reads these lines, in any order."""
        found = [self.stdout.readline().strip() for _ in lines]
        assert sorted(found) == sorted(lines), found

    def finish(self, stdin: str = "") -> tuple[int, str, str]:
        output, errors = self.communicate(stdin, timeout=WAIT_LIMIT)
        return self.returncode, output, errors


def environments(*options: str, env: dict[str, str] | None = None) -> list[dict[str, str]]:
    script = """
        prefixes = ("RANK", "LOCAL_", "WORLD_", "MASTER_", "TENSORCALL_")
        say(json.dumps({name: value for name, value in os.environ.items() if name.startswith(prefixes)}))
    """
    _, output, _ = Job("run", *options, *python(script), env=env).finish()
    return sorted(map(json.loads, output.splitlines()), key=lambda variables: variables["RANK"])


class CommandLine(unittest.TestCase):
    def test_prints_its_version(self) -> None:
        self.assertEqual(Job("--version").finish(), (0, f"tensorcall {os.environ['VERSION']}\n", ""))

    def test_passes_on_everything_after_the_program(self) -> None:
        words = ["-n", "5", "--help", "--version", "--", "", "a b", "[1,2]", "{}", "run", "bench", "--port"]
        for options in (["-n", "1"], ["-n1"], ["--ranks=1"], ["-n", "1", "--"]):
            with self.subTest(options=options):
                status, output, _ = Job("run", *options, "printf", "%s\n", *words).finish()
                self.assertEqual((status, output.splitlines()), (0, words))

    def test_refuses_a_malformed_command(self) -> None:
        for words in ("", "run -n 2", "run true", "run -n 0 true", "run -n x true", "run -n 1 --port 0 true"):
            with self.subTest(words=words):
                status, _, errors = Job(*words.split()).finish()
                self.assertEqual(status, 2)
                self.assertIn("--help", errors)


class Environment(unittest.TestCase):
    def test_ranks_differ_only_in_their_number(self) -> None:
        ranks = environments("-n", "3", env={"RANK": "7", "MASTER_ADDR": "::1"})
        self.assertEqual(ranks, [ranks[0] | {"RANK": rank, "LOCAL_RANK": rank} for rank in "012"])
        common = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
        self.assertLessEqual(common.items(), ranks[0].items())

    def test_each_job_has_its_own_id_and_token(self) -> None:
        first, second = (environments("-n", "1", env={"TENSORCALL_JOB_ID": "outer"})[0] for _ in range(2))
        self.assertNotEqual(first["TENSORCALL_JOB_ID"], second["TENSORCALL_JOB_ID"])
        self.assertNotEqual(first["TENSORCALL_TOKEN"], second["TENSORCALL_TOKEN"])
        self.assertRegex(first["TENSORCALL_TOKEN"], "^[0-9a-f]{64}$")

    def test_the_users_port_and_token_win(self) -> None:
        own = {"MASTER_PORT": "1234", "TENSORCALL_TOKEN": "secret"}
        self.assertLessEqual(own.items(), environments("-n", "1", env=own)[0].items())
        self.assertEqual(environments("-n", "1", "--port", "4321", env=own)[0]["MASTER_PORT"], "4321")

    def test_the_port_is_reserved_yet_a_rank_can_listen_on_it(self) -> None:
        script = """
            address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
            try:
                socket.socket().bind(address)
            except OSError:
                say("reserved")
            socket.create_server(address)  # sets SO_REUSEADDR
        """
        self.assertEqual(Job("run", "-n", "1", *python(script)).finish(), (0, "reserved\n", ""))

    def test_ranks_inherit_no_held_signal(self) -> None:
        script = "say(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))"
        self.assertEqual(Job("run", "-n", "1", *python(script)).finish(), (0, "0\n", ""))


class Stopping(unittest.TestCase):
    def test_a_rank_that_succeeds_leaves_the_others_running(self) -> None:
        script = """
            if rank == 1:
                first = f"/proc/{input()}"
                while os.path.exists(first): time.sleep(0.01)
                say("outlived")
            else:
                say(os.getpid())
        """
        job = Job("run", "-n", "2", *python(script))
        self.assertEqual(job.finish(stdin=job.stdout.readline()), (0, "outlived\n", ""))

    def test_a_failed_rank_stops_the_job_and_gives_its_status(self) -> None:
        for failure, expected, report in [
            ("sys.exit(7)", 7, "rank 1 exited with status 7"),
            ("os.kill(os.getpid(), 9)", 137, "rank 1 was killed by signal 9"),
        ]:
            with self.subTest(failure=failure):
                status, _, errors = Job(
                    "run", "-n", "3", *python(f"{failure} if rank == 1 else wait()")
                ).finish()
                self.assertEqual(status, expected)
                self.assertIn(report, errors)

    def test_stops_the_ranks_children_even_orphans_in_other_sessions(self) -> None:
        script = f"""
            for own_session in (False, True):
                subprocess.Popen(["sleep", "{2 * WAIT_LIMIT}"], start_new_session=own_session)
            say("ready")
            sys.exit(input()) if rank == 0 else wait()
        """
        job = Job("run", "-n", "2", *python(script))
        job.expect("ready", "ready")
        status, _, errors = job.finish(stdin="failing\n")
        self.assertEqual(status, 1)
        self.assertNotIn("killing", errors)

    def test_spares_a_process_that_the_job_did_not_start(self) -> None:
        # The logger is the launcher's child, and writes only when the launcher has ended.
        shell = ("bash", "-c", 'exec "$@" 2> >(tac)', "bash")
        status, output, _ = Job("run", "-n", "1", "false", via=shell).finish()
        self.assertEqual((status, output), (1, "tensorcall: rank 0 exited with status 1\n"))

    def test_a_signal_lets_the_ranks_clean_up(self) -> None:
        script = """
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(say("clean")))
            say("ready")
            wait()
        """
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            with self.subTest(signal=number):
                job = Job("run", "-n", "2", *python(script), via=("env", "--default-signal"))
                job.expect("ready", "ready")
                job.send_signal(number)
                self.assertEqual(job.finish()[:2], (128 + number, "clean\nclean\n"))

    def test_survives_a_hangup_under_nohup(self) -> None:
        job = Job("run", "-n", "1", *python("say('ready'); input()"), via=("nohup",))
        job.expect("ready")
        job.send_signal(signal.SIGHUP)
        self.assertEqual(job.finish(stdin="\n"), (0, "", ""))

    def interrupt_a_stubborn_job(self) -> Job:
        script = "signal.signal(signal.SIGTERM, lambda *_: say('refused')); say('ready'); wait()"
        job = Job("run", "-n", "1", *python(script))
        job.expect("ready")
        job.send_signal(signal.SIGINT)
        job.expect("refused")
        return job

    def test_kills_a_rank_that_outstays_the_grace(self) -> None:
        status, _, errors = self.interrupt_a_stubborn_job().finish()
        self.assertEqual(status, 130)
        self.assertIn("killing what still runs", errors)

    def test_a_second_interrupt_kills_at_once(self) -> None:
        job = self.interrupt_a_stubborn_job()
        job.send_signal(signal.SIGINT)
        status, _, errors = job.finish()
        self.assertEqual(status, 130)
        self.assertIn("interrupted; killing the job", errors)

    def test_ranks_die_with_a_killed_launcher(self) -> None:
        job = Job("run", "-n", "2", *python("say('ready'); wait()"))
        job.expect("ready", "ready")
        job.kill()
        self.assertEqual(job.finish(), (-signal.SIGKILL, "", ""))

    def test_says_once_why_a_program_cannot_run(self) -> None:
        for program, status, reason in [
            ("no-such-program", 127, "No such file or directory"),
            (os.devnull, 126, "Permission denied"),
        ]:
            with self.subTest(program=program):
                report = f"tensorcall: cannot run '{program}': {reason}\n"
                self.assertEqual(Job("run", "-n", "3", program).finish(), (status, "", report))


def shell(line: str) -> tuple[str, ...]:
    """For `via`: "$@" stands for the launcher."""
    return ("bash", "-o", "pipefail", "-c", line, "bash")


class Labels(unittest.TestCase):
    def output_of(self, ranks: int, script: str) -> bytes:
        command = [TENSORCALL, "run", "-l", "-n", str(ranks), *python(script)]
        return subprocess.run(command, capture_output=True, timeout=WAIT_LIMIT, check=True).stdout

    def test_keeps_the_streams_apart_and_ends_a_last_line(self) -> None:
        job = Job("run", "--label", "-n", "11", "sh", "-c", "echo out $RANK; echo; printf 'err %s' $RANK >&2")
        status, output, errors = job.finish()
        self.assertEqual(status, 0)
        lines = [line for rank in range(11) for line in (f"{rank:2}: out {rank}\n", f"{rank:2}: \n")]
        self.assertCountEqual(output.splitlines(keepends=True), lines)
        self.assertCountEqual(
            errors.splitlines(keepends=True), [f"{rank:2}: err {rank}\n" for rank in range(11)]
        )

    def test_lines_that_come_in_pieces_or_are_huge_stay_whole(self) -> None:
        script = """
            for size in [1] * 200 + [300_000]:
                for _ in range(5): sys.stdout.write(str(rank) * size)
                print()
        """
        lines = self.output_of(3, script).decode().splitlines()
        wanted = [f"{rank}: " + str(rank) * 5 * size for rank in range(3) for size in [1] * 200 + [300_000]]
        self.assertTrue(sorted(lines) == sorted(wanted))

    def test_a_line_without_end_is_passed_on_as_it_comes(self) -> None:
        size = 17 << 20
        job = Job("run", "-l", "-n", "1", "sh", "-c", f"head -c {size} /dev/zero; read -r _")
        self.assertEqual(job.stdout.read(4), "0: \0")
        job.stdin.write("\n")
        job.stdin.flush()
        self.assertTrue(job.stdout.read() == "\0" * (size - 1) + "\n")
        self.assertEqual(job.finish()[0], 0)

    def test_passes_on_any_bytes(self) -> None:
        data = bytes(byte for byte in range(256) if byte not in b"\r\n")
        self.assertEqual(self.output_of(1, f"os.write(1, {data!r} + b'\\r\\n')"), b"0: " + data + b"\r\n")

    def test_shows_a_progress_bar_while_it_runs(self) -> None:
        job = Job("run", "-l", "-n", "1", *python(r"os.write(1, b'\r10%\r50%'); input(); say('\r100%')"))
        shown = b"0: \r0: 10%\r0: 50%"
        self.assertEqual(job.stdout.buffer.read(len(shown)), shown)
        job.stdin.write("\n")
        job.stdin.flush()
        self.assertEqual(job.stdout.buffer.read(), b"\r0: 100%\n")
        self.assertEqual(job.finish()[0], 0)

    def test_another_ranks_line_does_not_run_into_a_progress_bar(self) -> None:
        script = r"os.write(1, b'\r50%') if rank == 0 else say(input()); wait()"
        job = Job("run", "-l", "-n", "2", *python(script))
        self.assertEqual(job.stdout.buffer.read(10), b"0: \r0: 50%")
        job.stdin.write("news\n")
        job.stdin.flush()
        self.assertEqual(job.stdout.buffer.read(9), b"\n1: news\n")
        job.terminate()
        self.assertEqual(job.finish()[:2], (143, ""))

    def test_pythons_output_is_not_held_back(self) -> None:
        job = Job("run", "-l", "-n", "1", *python("print('ready'); os.kill(os.getpid(), 9)"))
        self.assertEqual(job.finish()[:2], (137, "0: ready\n"))

    def test_one_file_has_a_ranks_lines_in_order_and_then_the_report(self) -> None:
        script = "echo a; echo b >&2; echo c; printf d >&2; exit 3"
        job = Job("run", "-l", "-n", "1", "sh", "-c", script, via=shell('exec "$@" 2>&1'))
        report = "tensorcall: rank 0 exited with status 3\n"
        self.assertEqual(job.finish(), (3, "0: a\n0: b\n0: c\n0: d\n" + report, ""))

    def test_a_closed_pipe_reaches_the_ranks(self) -> None:
        for options in ([], ["--elastic", "--max-restarts=1"]):
            with self.subTest(options=options):
                job = Job("run", "-l", "-n", "1", *options, "yes", via=shell('"$@" | head -n 1'))
                status, output, errors = job.finish()
                self.assertEqual((status, output), (128 + signal.SIGPIPE, "0: y\n"))
                self.assertIn("rank 0 was killed by signal 13", errors)

    def test_a_full_disk_fails_the_job_and_a_closed_stream_does_not(self) -> None:
        status, _, errors = Job("run", "-l", "-n", "1", "echo", via=shell('"$@" >/dev/full')).finish()
        self.assertEqual(status, 1)
        self.assertIn("cannot write the ranks' output: No space left on device", errors)
        job = Job("run", "-l", "-n", "1", "sh", "-c", "echo a; echo b >&2", via=shell('"$@" >&-'))
        self.assertEqual(job.finish(), (0, "", "0: b\n"))

    def test_a_reader_that_has_stalled_holds_the_ranks_back_but_not_a_signal(self) -> None:
        script = r"""
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.set_blocking(1, False)
            import select
            while select.select([], [1], [], 0.2)[1]: os.write(1, (b"x" * 999 + b"\n") * 4)
            print("held back", file=sys.stderr)
            signal.sigtimedwait([signal.SIGTERM], 120)
            os.write(2, b"stopped\n")
        """
        job = Job("run", "-l", "-n", "1", *python(script))
        self.assertEqual(job.stderr.readline(), "0: held back\n")
        job.terminate()
        self.assertIn("received signal 15", job.stderr.readline())
        self.assertEqual(job.stderr.readline(), "0: stopped\n")
        status, output, _ = job.finish()
        self.assertEqual((status, set(output.splitlines())), (143, {"0: " + "x" * 999}))

    def test_needs_no_descriptors_of_the_ranks_limit(self) -> None:
        job = Job("run", "-l", "-n", "20", "sh", "-c", "ulimit -n", via=shell('ulimit -Sn 24; exec "$@"'))
        status, output, _ = job.finish()
        self.assertEqual((status, re.findall(r": (\d+)\n", output)), (0, ["24"] * 20))


class Restarts(unittest.TestCase):
    def start(self, ranks: int, script: str, most: int = 2) -> Job:
        return Job("run", "-n", str(ranks), "--elastic", f"--max-restarts={most}", *python(script))

    def test_a_group_of_fixed_size_is_refused(self) -> None:
        words = ("run", "-n", "1", "--max-restarts", "1", "true")
        status, _, errors = Job(*words).finish()
        self.assertEqual(status, 2)
        self.assertIn("add --elastic", errors)
        self.assertEqual(Job(*words, env={"TENSORCALL_ELASTIC": "yes"}).finish(), (0, "", ""))

    def test_only_the_failed_rank_starts_again_in_the_same_job(self) -> None:
        script = """
            names = ("MASTER_PORT", "TENSORCALL_JOB_ID", "TENSORCALL_TOKEN", "TENSORCALL_ELASTIC")
            say(json.dumps([rank, restarts, [os.environ[name] for name in names]]))
            if rank == 1: input()
            elif restarts == 0: sys.exit(7)
            elif restarts == 1: os.kill(os.getpid(), 9)
        """
        job = self.start(2, script)
        lives = sorted(json.loads(job.stdout.readline()) for _ in range(4))
        self.assertEqual(lives, [[*life, lives[0][2]] for life in [(0, 0), (0, 1), (0, 2), (1, 0)]])
        reports = (
            "tensorcall: rank 0 exited with status 7; restart 1 of 2\n"
            "tensorcall: rank 0 was killed by signal 9 (Killed); restart 2 of 2\n"
        )
        self.assertEqual(job.finish(stdin="\n"), (0, "", reports))

    def test_the_failure_after_the_last_restart_stops_the_job(self) -> None:
        status, _, errors = self.start(2, "sys.exit(10 + restarts) if rank == 1 else wait()").finish()
        self.assertEqual(status, 12)
        self.assertIn("rank 1 exited with status 12, and has no restart left", errors)

    def test_nobody_is_restarted_once_rank_0_has_finished(self) -> None:
        script = """
            if rank == 0: sys.exit(say(os.getppid()))
            supervisor = f"/proc/{input()}"
            while os.path.exists(supervisor): time.sleep(0.01)
            sys.exit(5)
        """
        job = self.start(2, script)
        status, _, errors = job.finish(stdin=job.stdout.readline())
        self.assertEqual(status, 5)
        self.assertIn("is not restarted: only rank 0 takes members in", errors)

    def test_what_a_failed_rank_left_goes_first_and_the_others_orphans_stay(self) -> None:
        script = f"""
            if restarts == 0:
                orphan = "env -i sleep {2 * WAIT_LIMIT} >/dev/null & echo $!"
                say(f"{{rank}} {{int(subprocess.check_output(orphan, shell=True, start_new_session=True))}}")
                sys.exit(input()) if rank == 1 else wait()
            say([os.path.exists(f"/proc/{{pid}}") for pid in input().split()])
            wait()
        """
        job = self.start(2, script)
        orphans = dict(sorted(job.stdout.readline().split() for _ in range(2)))
        print("failing", file=job.stdin, flush=True)
        self.assertEqual(job.stderr.readline(), "failing\n")
        print(*orphans.values(), file=job.stdin, flush=True)
        job.expect("[True, False]")
        job.terminate()
        self.assertEqual(job.finish()[0], 143)

    def test_a_signal_restarts_nobody(self) -> None:
        for number, status in [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]:
            with self.subTest(signal=number):
                job = self.start(2, "say('ready'); wait()")
                job.expect("ready", "ready")
                job.send_signal(number)
                ending = job.finish()
                self.assertEqual(ending[:2], (status, ""))
                self.assertNotIn("restart", ending[2])

    def test_a_missing_program_is_not_tried_again(self) -> None:
        job = Job("run", "-n", "2", "--elastic", "--max-restarts=3", "no-such-program")
        report = "tensorcall: cannot run 'no-such-program': No such file or directory\n"
        self.assertEqual(job.finish(), (127, "", report))


class OnATerminal(unittest.TestCase):
    def start(self, ranks: int, script: str, *options: str) -> None:
        self.pid, self.terminal = pty.fork()
        if self.pid == 0:
            os.execvp(
                "env",
                ["env", "--default-signal", TENSORCALL, "run", "-n", str(ranks), *options, *python(script)],
            )
        self.addCleanup(os.close, self.terminal)
        self.screen = ""

    def wait_for(self, text: str, times: int = 1) -> None:
        while self.screen.count(text) < times:
            self.screen += os.read(self.terminal, 4096).decode()

    def status(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def test_a_rank_can_read_write_and_configure_it(self) -> None:
        self.start(1, "subprocess.run(['stty', 'tostop'], check=True); say('ready'); say(input().upper())")
        self.wait_for("ready")
        os.write(self.terminal, b"typed\n")
        self.wait_for("TYPED")
        self.assertEqual(self.status(), 0)

    def test_a_labelled_prompt_shows_before_its_line_ends(self) -> None:
        self.start(1, "say(input('name? ').upper())", "--label")
        self.wait_for("0: name? ")
        os.write(self.terminal, b"typed\n")
        self.wait_for("TYPED")
        self.assertEqual(self.status(), 0)

    def test_ctrl_c_restarts_nobody(self) -> None:
        self.start(2, "say('ready'); wait()", "--label", "--elastic", "--max-restarts=1")
        self.wait_for("ready", times=2)
        os.write(self.terminal, b"\x03")
        with contextlib.suppress(OSError):  # It is raised once the job has closed the terminal.
            self.wait_for("restart 1")
        self.assertEqual(self.status(), 130)
        self.assertNotIn("restart 1", self.screen)

    def test_ctrl_c_reaches_each_rank_as_itself_and_nothing_follows(self) -> None:
        script = """
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            say("ready")
            for _ in range(2): say(signal.Signals(signal.sigwait([signal.SIGINT, signal.SIGTERM])).name)
        """
        self.start(2, script)
        self.wait_for("ready", times=2)
        os.write(self.terminal, b"\x03")
        self.wait_for("killing what still runs")
        self.assertEqual((self.screen.count("SIGINT"), self.screen.count("SIGTERM")), (2, 0))
        self.assertEqual(self.status(), 130)


if __name__ == "__main__":
    unittest.main()
