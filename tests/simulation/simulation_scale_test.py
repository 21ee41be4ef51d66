"""Simulates groups of a few hundred ranks, and checks how the coordinator's traffic grows."""

import functools
import os
import re
import subprocess
import unittest
from typing import NamedTuple

PHASES = ["join", "idle", "members_die", "rank_0_dies", "shutdown"]


class Traffic(NamedTuple):
    sent: int
    read: int


@functools.cache
def simulate(ranks: int, *arguments: str) -> dict[str, Traffic]:
    """The program itself checks that every member joins, hears the right news and shuts down."""
    command = [os.environ["SIMULATION"], "--ranks", str(ranks), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise AssertionError(result.stdout + result.stderr)
    rows = re.findall(r"^(\w+) +[\d.]+ +[\d.]+ +(\d+) +(\d+)$", result.stdout, re.MULTILINE)
    return {phase: Traffic(int(sent), int(read)) for phase, sent, read in rows}


class ScaleTest(unittest.TestCase):
    def check_grows_linearly(self, phases: list[str], *arguments: str) -> None:
        small, large = simulate(128, *arguments), simulate(512, *arguments)
        for phase in phases:
            with self.subTest(phase):
                self.assertGreater(sum(large[phase]), 3 * sum(small[phase]))
                self.assertLess(sum(large[phase]), 5 * sum(small[phase]))

    def test_four_times_the_ranks_cost_the_coordinator_about_four_times_the_bytes(self) -> None:
        self.check_grows_linearly(PHASES)

    def test_an_elastic_group_costs_it_no_more_than_that(self) -> None:
        """Its first 64 members cost the same in any larger group."""
        for arguments in ["--elastic"], ["--elastic", "--join-every", "5"]:
            small, large = simulate(128, *arguments), simulate(512, *arguments)
            for phase in "join", "members_die", "rank_0_dies":
                with self.subTest(phase, arguments=arguments):
                    self.assertLess(sum(large[phase]), 5 * sum(small[phase]))

    def test_dial_only_members_fetch_the_roster_from_those_that_listen(self) -> None:
        for arguments in [], ["--elastic", "--join-every", "1"]:
            with self.subTest(arguments=arguments):
                small, large = (simulate(ranks, *arguments, "--relays", "few") for ranks in (128, 512))
                self.assertLess(large["join"].sent, 5 * small["join"].sent)

    def test_real_agents_relay_for_each_other_in_an_elastic_group(self) -> None:
        """Sent to every member, the news of each newcomer alone would take more than this."""
        traffic = simulate(96, "--agents", "96", "--elastic", "--join-every", "2")
        self.assertLess(traffic["join"].sent, 50 * 96 * 96)

    def test_rank_0_serves_an_elastic_groups_members_whose_relay_fails(self) -> None:
        """With silent relays, the program also checks that a request to dial back waits for the roster."""
        arguments = "--elastic", "--join-every", "1"
        for relays in ["unreachable", "hanging_up", "silent", "dying", "dial_only"]:
            with self.subTest(relays):
                failing = simulate(128, *arguments, "--relays", relays)
                self.assertGreater(failing["join"].sent, simulate(128, *arguments)["join"].sent)

    def test_an_entry_takes_under_50_bytes_when_rank_0_serves_everyone(self) -> None:
        self.assertLess(simulate(128, "--relays", "unreachable")["join"].sent, 50 * 128 * 128)

    def test_stand_ins_cost_rank_0_about_as_much_as_real_agents(self) -> None:
        real, mostly_stand_ins = simulate(72, "--agents", "72"), simulate(72)
        for phase in ["idle", "shutdown"]:
            self.assertAlmostEqual(real[phase].sent / mostly_stand_ins[phase].sent, 1, delta=0.25)

    def test_rank_0_serves_those_whose_relay_fails(self) -> None:
        for relays in ["unreachable", "hanging_up", "silent", "dying", "dial_only"]:
            with self.subTest(relays):
                self.assertGreater(simulate(128, "--relays", relays)["join"].sent, simulate(128)["join"].sent)


if __name__ == "__main__":
    unittest.main()
