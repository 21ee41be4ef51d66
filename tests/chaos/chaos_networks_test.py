"""One fault at a time, with real processes on hosts in network namespaces. CHAOS_RANK names the program."""

import re
import tempfile
import time
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import sandbox
from check import History
from group import WAIT_LIMIT, Group, Rank, eventually
from network import Host, Network


def changes_of(rank: Rank, kind: str) -> int:
    return rank.journal.read_text().count(f" {kind} member=")


def members_of(rank: Rank) -> set[str]:
    """As its watcher has been told."""
    members: set[str] = set()
    for member in re.findall(r" (?:joined|left) member=(\S+)", rank.journal.read_text()):
        members ^= {member}
    return members


class NetworksTest(unittest.TestCase):
    @contextmanager
    def group(
        self,
        hosts: list[Host],
        elastic: bool = False,
        last: dict[str, object] | None = None,
        violation: str | None = None,
        **settings: object,
    ) -> Iterator[list[Rank]]:
        """Yields ranks that have joined and made no call. In the end they must be whole, and shut down."""
        with tempfile.TemporaryDirectory() as folder:
            group = self.latest = Group(hosts, Path(folder), elastic=elastic, **settings)
            group.own_settings[len(hosts) - 1] = last or {}
            try:
                eventually(group.disagreement)
                yield group.present()
                group.settle()
                group.shut_down()
                eventually(group.straggler)
            except Exception:
                for rank in group.started:
                    print(f"--- {rank.life}\n{rank.journal.read_text()[-3000:]}")
                raise
            finally:
                lives = group.bury()
        found = "\n".join(History(lives).violations(slack=WAIT_LIMIT))
        self.assertIn(violation, found) if violation else self.assertEqual(found, "")

    def assert_recovers(self, caller: Rank, callee: Rank) -> None:
        """A call may meet the end of a connection. None may wait until a dial is given up, after 20 s."""

        def attempt() -> str | None:
            problem = caller.call(callee, 100_000, 100_000, timeout=15)
            self.assertNotIn("TimeoutError", problem or "")
            return problem

        eventually(attempt)

    def test_a_silent_partition_is_found_by_heartbeats_and_heals_by_itself(self) -> None:
        network = Network(2)
        with self.group(network.hosts, heartbeat_timeout=0.5, eviction_timeout=0.5) as (one, other):
            eventually(lambda: one.call(other))
            heal = network.drop(network.hosts[:1], network.hosts[1:])
            self.assertRegex(one.call(other), r"PeerLostError .* \(heartbeat_timeout\)")
            eventually(
                lambda: None if changes_of(one, "left") and changes_of(other, "left") else "no eviction"
            )
            heal()

    def test_only_the_coordinators_side_of_a_split_elastic_group_goes_on(self) -> None:
        network = Network(2)
        home, far = network.hosts
        timeouts = {"heartbeat_timeout": 0.5, "eviction_timeout": 0.5}
        for failover in False, True:
            with (
                self.subTest(failover=failover),
                self.group([home, far, far], elastic=True, failover=failover, **timeouts) as ranks,
            ):
                expected = [[ranks[0].member], *[[one.member for one in ranks[1:] if failover]] * 2]
                heal = network.drop([home], [far])
                eventually(
                    lambda ranks=ranks, expected=expected: (
                        None
                        if [sorted(members_of(one)) for one in ranks] == expected
                        else "the sides have not settled"
                    )
                )
                heal()

    def test_a_connection_that_was_reset_works_again_by_itself(self) -> None:
        network = Network(2)
        with self.group(network.hosts) as ranks:
            for host in network.hosts:
                self.assert_recovers(*ranks)
                self.assert_recovers(*reversed(ranks))
                self.assertGreater(host.reset_connections(), 0)
            self.assert_recovers(*ranks)
            self.assertEqual([changes_of(rank, "left") for rank in ranks], [0, 0])

    def test_a_transfer_that_outlasts_the_heartbeat_timeout_is_no_death(self) -> None:
        network, rate, heartbeat = Network(2), 500_000, 2
        network.throttle(rate)
        size = 2 * heartbeat * rate
        with self.group(network.hosts, heartbeat_timeout=heartbeat, eviction_timeout=0.1) as (one, other):
            for request, reply in [(size, 0), (0, size)]:
                began = time.monotonic()
                self.assertIsNone(other.call(one, request, reply))
                self.assertGreater(time.monotonic() - began, 1.5 * heartbeat, "the link is not slow")
            self.assertEqual([changes_of(rank, "left") for rank in (one, other)], [0, 0])

    def test_a_member_behind_nat_can_be_called_also_after_a_reset(self) -> None:
        network = Network(2)
        hosts = [*network.hosts, network.add_host_behind_nat()]
        for elastic, dial_only in product([False, True], repeat=2):
            with (
                self.subTest(elastic=elastic, dial_only=dial_only),
                self.group(hosts, elastic, last={"dial_only": dial_only}) as (founder, caller, hidden),
            ):
                for host in [hosts[2], hosts[1], hosts[0], None]:
                    self.assert_recovers(caller, hidden)
                    self.assert_recovers(founder, hidden)
                    if host:
                        self.assertGreater(host.reset_connections(), 0)
                self.assertEqual([changes_of(rank, "left") for rank in (founder, caller, hidden)], [0, 0, 0])

    def test_members_keep_their_ranks_if_rank_0_restarts_out_of_their_reach(self) -> None:
        network = Network(2)
        home, far = network.hosts
        with self.group([home, far], elastic=True, heartbeat_timeout=1) as (founder, member):
            heal = network.drop([home], [far])
            founder.kill()
            self.latest.add_seat(home)
            self.latest.tend()
            newcomer = self.latest.ranks[2]
            eventually(lambda: None if newcomer.has_joined() else "the newcomer has not joined")
            self.assertEqual(newcomer.member.split(":")[1], member.member.split(":")[1])
            heal()
            self.latest.settle()
            self.assertEqual([member.is_running(), newcomer.is_running()], [True, False])

    def test_ranks_on_one_host_share_memory_and_the_others_do_not(self) -> None:
        first, second = Network(2).hosts
        with self.group([first, first, second]) as (one, near, far):
            for peer, transport in [(near, "shm"), (far, "tcp")]:
                self.assertIsNone(one.call(peer))
                self.assertEqual(one.ask("transport", peer.name), transport)

    def test_one_wrong_bit_fails_the_check(self) -> None:
        with self.group(Network(1).hosts, violation="request with a wrong byte") as (rank,):
            self.assertIn("RemoteError", rank.ask("garble", rank.name, 1 << 20, 0, WAIT_LIMIT))


if __name__ == "__main__":
    sandbox.enter()
    unittest.main()
