"""`tensorcall run --label`."""

import re
import signal
import subprocess
import unittest

from jobs import TENSORCALL, WAIT_LIMIT, Job, python, shell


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


if __name__ == "__main__":
    unittest.main()
