"""A backward pass across workers: what the one that starts it does, and what it asks of the others."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from threading import Thread
from typing import cast

from torch import Tensor

from .._errors import Error
from .._future import Future
from .._native import Responder
from .._serving import fail
from .._streams import on_current_streams
from ._contexts import Context
from ._data_parallel import has_replicas
from ._leaves import Gradients
from ._passes import Pass, Reached
from ._recording import Message, Part
from ._worker import Deferred, Worker

_count = itertools.count()
_RANKS = 1 << 16


class Conductor:
    """For one pass, on one thread."""

    def __init__(self, worker: Worker, context: Context, retain_graph: bool) -> None:
        self._worker = worker
        self._rank = context.rank
        self._key = context.id, next(_count) * _RANKS + context.rank
        self._retain_graph = retain_graph
        self._own = Pass(context, self._key[1], self._ask)
        self._own.offer = self._start_with
        # By rank, the numbers of its messages that were reached.
        self._unstarted: defaultdict[int, set[int]] = defaultdict(set)
        # By rank, the parts of those that it has not been asked about.
        self._untold: defaultdict[int, Reached] = defaultdict(list)
        self._seen: set[Part] = set()
        self._started: dict[int, Future[dict[int, Gradients]]] = {}
        # Those that got all their gradients at the start. They wait for nobody, so they answer with ours.
        self._answering: set[int] = set()
        # These may wait for other replicas, and so for the gradients that they have given us.
        self._replicating: set[int] = set()

    def conduct(self, roots: Sequence[Tensor]) -> None:
        try:
            self._find_graph(roots)
            if has_replicas():
                self._start_the_rest()
            try:
                self._own.run(roots, self._retain_graph)
            finally:
                self._start_the_rest()
        except Error:
            for run in self._started.values():
                run.wait()
            raise
        finally:
            # It refers to this object, and a failed one stays in its context.
            del self._own
        for error in [run.exception() for run in self._started.values()]:
            if error:
                raise error

    def _find_graph(self, roots: Sequence[Tensor]) -> None:
        reached = {self._rank: self._own.walk((root.grad_fn, root.output_nr) for root in roots)}
        while senders := self._senders_to_ask(reached):
            reached = {self._rank: self._own.reach(senders.pop(self._rank))} if self._rank in senders else {}
            caller = self._worker.caller
            if len(senders) == 1:
                replies = [caller.call(rank, "reach", *self._key, each) for rank, each in senders.items()]
            else:
                calls = [caller.call_async(rank, "reach", *self._key, each) for rank, each in senders.items()]
                replies = [call.result() for call in calls]
            for rank, (parts, replicates) in zip(senders, replies, strict=True):
                reached[rank] = parts
                if replicates:
                    self._replicating.add(rank)

    def _senders_to_ask(self, reached: dict[int, list[Part]]) -> dict[int, Reached]:
        """From parts by receiver, returns the new ones by sender."""
        senders: defaultdict[int, Reached] = defaultdict(list)
        arrivals = [(receiver, part) for receiver, parts in reached.items() for part in parts]
        for receiver, part in arrivals:
            if part in self._seen:
                continue
            self._seen.add(part)
            sender, number, place = part
            if sender != self._rank:
                self._unstarted[sender].add(number)
            if sender == self._rank or (sources := self._own.sources.get(part)) is None:
                senders[sender].append((number, place, receiver))
            else:
                self._untold[sender].append((number, place, receiver))
                arrivals += [(sender, source) for source in sources]
        return senders

    # A worker can do nothing before its first gradients, so they go with the call that starts it.
    def _start_with(self, rank: int, number: int, gradients: Gradients) -> bool:
        if rank not in self._unstarted:
            return False
        self._start(rank, {number: gradients})
        return True

    def _start_the_rest(self) -> None:
        for rank in list(self._unstarted):
            self._start(rank, {})

    def _start(self, rank: int, at_hand: dict[int, Gradients]) -> None:
        answers = self._unstarted.pop(rank) == at_hand.keys() and rank not in self._replicating
        if answers:
            self._answering.add(rank)
        request = *self._key, self._untold[rank], at_hand, self._retain_graph, self._rank if answers else None
        self._started[rank] = self._worker.caller.call_async(rank, "run", *request)

    def _ask(self, receiver: int, number: int) -> Gradients:
        self._start_the_rest()
        if receiver in self._answering:
            return self._started[receiver].result().pop(number)
        return _ask(self._worker, *self._key, receiver, number)


def serve_passes(worker: Worker) -> None:
    def share_of(context_id: int, pass_id: int) -> Pass:
        context = worker.contexts.find(context_id)
        with context.lock:
            known = cast("Pass | None", context.passes.get(pass_id))
            return known or Pass(context, pass_id, partial(_ask, worker, context_id, pass_id))

    def reach(context_id: int, pass_id: int, parts: Reached) -> tuple[list[Part], bool]:
        return share_of(context_id, pass_id).reach(parts), has_replicas()

    def run(
        context_id: int,
        pass_id: int,
        untold: Reached,
        at_hand: dict[int, Gradients],
        retain_graph: bool,
        answer_to: int | None,
    ) -> dict[int, Gradients] | Deferred:
        answer = {}

        def add_to_answer(sender: int, number: int, gradients: Gradients) -> bool:
            if sender == answer_to:
                answer[number] = gradients
            return sender == answer_to

        share = share_of(context_id, pass_id)
        share.reach(untold)
        share.at_hand, share.offer = at_hand, add_to_answer

        def run_share() -> dict[int, Gradients]:
            share.run((), retain_graph)
            return answer

        # With a pool, this may be the agent's only thread for handlers, which `claim` needs meanwhile.
        return _on_own_thread(run_share) if worker.pool and has_replicas() else run_share()

    def claim(context_id: int, pass_id: int, message: Message) -> Deferred:
        return Deferred(partial(share_of(context_id, pass_id).claim, message))

    for function in reach, run, claim:
        worker.offer(function)


def _on_own_thread(function: Callable[[], object]) -> Deferred:
    def run(responder: Responder) -> None:
        try:
            responder.reply(function())
        except BaseException as error:
            fail(responder, error)

    return Deferred(
        lambda responder: Thread(target=on_current_streams(partial(run, responder)), daemon=True).start()
    )


def _ask(worker: Worker, context_id: int, pass_id: int, receiver: int, number: int) -> Gradients:
    gradients: Gradients = worker.caller.call(receiver, "claim", context_id, pass_id, (worker.rank, number))
    return gradients
