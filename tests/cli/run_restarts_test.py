"""`tensorcall run --max-restarts`."""

import json
import signal
import unittest

from jobs import WAIT_LIMIT, Job, python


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


if __name__ == "__main__":
    unittest.main()
