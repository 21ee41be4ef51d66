"""`tensorcall run`: its command line, the ranks' environment, and how a job is stopped."""

import contextlib
import json
import os
import pty
import signal
import unittest

from jobs import TENSORCALL, WAIT_LIMIT, Job, python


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
