"""The checker passes a sound history, and names what is wrong with each doctored one."""

import unittest
from copy import deepcopy

from check import History
from journal import Life
from schedule import Schedule


def start(time: int, call: int, function: str = "echo", style: str = "async") -> str:
    plan = f"peer=w1 function={function} style={style} reply_bytes=7 timeout=1 retried=0"
    return f"{time}.000000 start call={call} {plan}"


CALLER = f"""\
1.000000 member rank=0 incarnation=11
1.100000 joined member=w1:1:22
{start(2, 1)}
2.200000 end call=1 outcome=result answers=1 from=2 bytes=7
{start(3, 2)}
4.100000 end call=2 outcome=TimeoutError may_have_run=1 | the call timed out
{start(5, 3, "serial")}
{start(6, 4, "serial")}
6.300000 end call=3 outcome=result answers=3 from=2 bytes=7
6.400000 end call=4 outcome=result answers=4 from=2 bytes=7
{start(7, 5, style="cancelled")}
7.100000 cancel call=5 in_time=1
7.200000 end call=5 outcome=CancelledError may_have_run=0
8.000000 left member=w1:1:22
9.000000 shutdown
"""
CALLEE = """\
2.100000 ran call=1 caller=0
3.100000 ran call=2 caller=0
6.100000 ran call=3 caller=0
6.110000 returned call=3
6.200000 ran call=4 caller=0
6.210000 returned call=4
"""


class CheckTest(unittest.TestCase):
    def setUp(self) -> None:
        self.caller = Life(1, "w0", status=0)
        self.callee = Life(2, "w1", status=-9, killed_at=7.5)
        self.journals = [CALLER, CALLEE, "9.000000 shutdown\n"]

    def doctor(self, old: str, new: str) -> None:
        self.assertIn(old, "".join(self.journals))
        self.journals = [journal.replace(old, new) for journal in self.journals]

    def assert_finds(self, *problems: str) -> None:
        lives = deepcopy([self.caller, self.callee, Life(3, "w1", status=0)])
        found = list(History(list(map(Life.read, lives, self.journals))).violations(slack=1))
        self.assertEqual(len(found), len(problems), found)
        for problem, violation in zip(problems, found, strict=True):
            self.assertIn(problem, violation)

    def test_a_sound_history_passes(self) -> None:
        self.assert_finds()

    def test_each_false_line_is_found(self) -> None:
        for old, new, problem in [
            ("4.100000 end", "5.100000 end", "1.100 s past its deadline"),
            ("4.100000 end", "4.100000 other", "never ended"),
            ("8.000000 left", "4.200000 end call=2 outcome=PeerLostError\n8.000000 left", "ended twice"),
            ("TimeoutError may_have_run=1", "TimeoutError may_have_run=0", "says that it did not"),
            ("TimeoutError", "SerializationError", "no fault explains"),
            ("TimeoutError", "RemoteError", "no fault explains"),
            ("in_time=1", "in_time=0", "otherwise than cancel() said"),
            ("result answers=1", "garbled answers=1", "reply with a wrong byte"),
            ("ran call=2", "garbled call=2", "request with a wrong byte"),
            ("ran call=2", "ran call=99", "nobody made"),
            ("call=2 caller=0", "call=2 caller=5", "another rank's"),
            ("call=2 peer=w1", "call=2 peer=w2", "wrong member"),
            ("answers=1 ", "answers=2 ", "another call's reply"),
            ("answers=1 from=2", "answers=1 from=3", "incarnation that did not run it"),
            ("returned call=3", "other", "two serial calls at once"),
            ("5.000000 start", "6.050000 start", "serial call after a later one"),
            ("left member", "joined member", "change that is none"),
            ("6.210000 returned call=4", "==1==ERROR: AddressSanitizer", "AddressSanitizer"),
        ]:
            with self.subTest(new):
                self.setUp()
                self.doctor(old, new)
                self.assert_finds(problem)

    def test_a_second_run_is_found_in_another_incarnation(self) -> None:
        self.journals[2] += "8.000000 ran call=2 caller=0\n"
        self.assert_finds("ran twice")

    def test_a_crash_is_not_taken_for_the_kill_that_came_later(self) -> None:
        self.callee.status = -11
        self.assert_finds("crashed, with status -11")

    def test_only_a_freeze_during_the_call_excuses_lateness(self) -> None:
        self.doctor("4.100000 end", "8.500000 end")
        self.caller.freezes = [(0, 3), (4, 7), (8.5, 20)]
        self.assert_finds("1.500 s past")
        self.caller.freezes = [(4, 8)]
        self.assert_finds()

    def test_a_kill_excuses_an_open_call_only_until_its_deadline(self) -> None:
        self.doctor("4.100000 end", "4.100000 other")
        self.caller.status, self.caller.killed_at = -9, 4.5
        self.assert_finds()
        self.caller.killed_at = 9
        self.assert_finds("5.000 s past")

    def test_only_a_newcomer_with_an_older_members_rank_may_be_put_out(self) -> None:
        self.callee.status = 3
        for member, problems in [
            ("1.500000 member rank=0", []),
            ("1.500000 member rank=1", ["put out for no reason"]),
            ("0.500000 member rank=0", ["put out for no reason"]),
            ("1.500000 refused", ["could not join", "put out for no reason"]),
        ]:
            self.journals[1] = f"{member}\n{CALLEE}7.000000 expelled\n"
            self.assert_finds(*problems)

    def test_a_line_that_the_kill_cut_short_is_no_crash(self) -> None:
        self.journals[1] += "7.4"
        self.assert_finds()

    def test_the_seed_decides_the_faults(self) -> None:
        one, same, other = (Schedule(seed, 10, 6, elastic=True).next_round(10) for seed in (1, 1, 2))
        self.assertEqual(one, same)
        self.assertNotEqual(one, other)


if __name__ == "__main__":
    unittest.main()
