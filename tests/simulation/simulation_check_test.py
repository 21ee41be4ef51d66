"""Tests the simulation itself: a seed repeats exactly, and its checks notice sabotage."""

import os
import re
import subprocess
import unittest

# Without these, few errors have an excuse, so the sabotage shows within a few seeds.
FEATURES_WITH_ERRORS = ["resets", "partitions", "freezes", "deaths", "small_credit", "elastic"]


def simulate(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [os.environ["SIMULATION"], *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def hashes(*arguments: str) -> dict[str, str]:
    return dict(re.findall(r"seed (\d+) has the schedule (\w+)", simulate("--hashes", *arguments).stdout))


class SimulationTest(unittest.TestCase):
    def test_a_seed_has_the_same_schedule_in_every_run(self) -> None:
        first = hashes("--seeds", "30")
        self.assertGreater(len(set(first.values())), 20)
        self.assertEqual(hashes("--seeds", "30"), first)

    def test_a_seed_has_that_schedule_alone_and_when_verbose(self) -> None:
        among_others = hashes("--seeds", "10")
        self.assertTrue(among_others)
        for seed, schedule in among_others.items():
            self.assertEqual(hashes("--seed", seed, "--verbose"), {seed: schedule})

    def check_is_noticed(self, sabotage: str, failure: str) -> None:
        """A seed may lack the feature that is sabotaged, so this goes on until one fails in that way."""
        without = [word for feature in FEATURES_WITH_ERRORS for word in ("--without", feature)]
        for seed in range(1, 201):
            result = simulate("--seed", str(seed), "--sabotage", sabotage, *without)
            if re.search(failure, result.stdout):
                self.assertEqual(result.returncode, 1)
                return
        self.fail(f"no seed has failed with {failure!r}")

    def test_a_lost_frame_is_noticed(self) -> None:
        self.check_is_noticed("drop", "s: (stall|hang): ")

    def test_a_repeated_frame_is_noticed(self) -> None:
        self.check_is_noticed("duplicate", "s: (unexplained error|ran twice): ")

    def test_a_changed_byte_is_noticed(self) -> None:
        self.check_is_noticed("corrupt", "s: wrong (result|arguments): ")

    def test_a_delay_without_a_cause_is_noticed(self) -> None:
        self.check_is_noticed("delay", "s: needless wait: ")

    def test_a_timeout_that_it_causes_is_noticed(self) -> None:
        self.check_is_noticed("delay", "s: needless timeout: .* waited for ")

    def test_blame_for_a_rank_that_was_on_time_is_noticed(self) -> None:
        self.check_is_noticed("late_rank", "s: wrong blame: .* was alive, within reach and on time")

    def test_methods_that_overlap_are_noticed(self) -> None:
        self.check_is_noticed("concurrent_actors", "s: not serial: .*method")

    def test_a_batch_that_is_too_large_is_noticed(self) -> None:
        self.check_is_noticed("large_batches", "s: large batch: ")

    def test_a_batch_that_does_not_wait_is_noticed(self) -> None:
        self.check_is_noticed("early_batches", "s: early batch: ")

    def test_an_unknown_feature_is_refused_with_the_choices(self) -> None:
        result = simulate("--without", "refrences")
        self.assertEqual(result.returncode, 2)
        self.assertIn("'refrences' is none of serial, references", result.stderr)


if __name__ == "__main__":
    unittest.main()
