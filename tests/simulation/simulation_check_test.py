"""Tests the simulation itself: a seed repeats exactly, and its checks notice a broken network."""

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
        first = hashes("--seeds", "40")
        self.assertGreater(len(set(first.values())), 20)
        self.assertEqual(hashes("--seeds", "40"), first)

    def test_a_seed_has_that_schedule_alone_and_when_verbose(self) -> None:
        among_others = hashes("--seeds", "10")
        self.assertTrue(among_others)
        for seed, schedule in among_others.items():
            self.assertEqual(hashes("--seed", seed, "--verbose"), {seed: schedule})

    def check_is_noticed(self, sabotage: str, failure: str) -> None:
        without = [word for feature in FEATURES_WITH_ERRORS for word in ("--without", feature)]
        result = simulate("--seeds", "10", "--sabotage", sabotage, *without)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout, failure)

    def test_a_lost_frame_is_noticed(self) -> None:
        self.check_is_noticed("drop", "s: (stall|hang): ")

    def test_a_repeated_frame_is_noticed(self) -> None:
        self.check_is_noticed("duplicate", "s: (unexplained error|ran twice): ")

    def test_a_changed_byte_is_noticed(self) -> None:
        self.check_is_noticed("corrupt", "s: wrong (result|arguments): ")

    def test_an_unknown_feature_is_refused_with_the_choices(self) -> None:
        result = simulate("--without", "refrences")
        self.assertEqual(result.returncode, 2)
        self.assertIn("'refrences' is none of serial, references", result.stderr)


if __name__ == "__main__":
    unittest.main()
