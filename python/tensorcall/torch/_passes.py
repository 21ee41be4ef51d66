"""One worker's share of a backward pass.

First the pass finds its graph: each worker walks from the messages that others have reached to those that it
has received. So a result that is not used is never waited for. A result with a small graph says where that
leads, which spares the round trip. Then each worker runs PyTorch's engine once,
from all of its messages that were reached, and so every node and hook runs once.

A sent message's node blocks until the receiver has its gradients. Such nodes run only when no other is ready,
and the latest first. That cannot deadlock: the latest of all waits for nothing that was sent before it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import Error, UsageError
from .._native import Responder
from ._compiling import refuse_compiled_autograd
from ._contexts import Context, this_thread
from ._leaves import Gradients, Leaves
from ._recording import NOTHING, RECEIVED, Message, Part, Record

# Parts of one worker's messages: each one's number, its place, and its receiver.
Reached = list[tuple[int, int, int]]

_ACCUMULATES: Any = torch._C._functions.AccumulateGrad
_ENGINE: Any = torch.autograd.Variable._execution_engine
# The sequence numbers below this one are left to the nodes of sent messages.
_FIRST_ORDINARY = 1 << 48


class Pass:
    """One thread at a time finds the graph and runs it. Any thread may ask for gradients, or abort."""

    def __init__(self, context: Context, pass_id: int, ask: Callable[[int, int], Gradients]) -> None:
        """`ask` gets a receiver's rank and a message's number, and waits for the gradients."""
        self._context = context
        self._id = pass_id
        self._ask = ask
        self._seen: set[Any] = set()
        self._accumulators: list[Any] = []
        self._receivers: dict[int, int] = {}
        self._ends: list[Tensor] = []
        self._collected: dict[int, dict[int, Tensor | None]] = {}
        # For received parts that have been reached, what their senders have said of their graphs.
        self.sources: dict[Part, list[Part]] = {}
        # Gradients that need not be asked for, by the message's number.
        self.at_hand: dict[int, Gradients] = {}
        # Takes gradients that have a quicker way to their sender than being asked for, or returns False.
        self.offer: Callable[[int, int, Gradients], bool] = lambda sender, number, gradients: False

        self._lock = threading.Lock()
        self._unclaimed: dict[Message, Gradients] = {}
        self._claims: dict[Message, Responder] = {}
        self._has_run = False
        self._failure: str | None = None
        context.passes[pass_id] = self

    def walk(self, edges: Iterable[tuple[Any, int]]) -> list[Part]:
        """From nodes, each with one of its outputs. Returns the received parts that it reaches."""
        reached = []
        stack = list(edges)
        while stack:
            node, place = stack.pop()
            kind: Any = type(node)
            if kind is RECEIVED:
                reached.append(self._part_of(node.record, place))
            if node is None or node in self._seen:
                continue
            self._seen.add(node)
            if kind is _ACCUMULATES:
                self._accumulators.append(node)
                continue
            if (sequence := node._sequence_nr()) < _FIRST_ORDINARY:
                node._set_sequence_nr(sequence + _FIRST_ORDINARY)
            if kind.__name__ == "CheckpointFunctionBackward":
                raise UsageError(
                    "the graph has a checkpoint that hides what is in it from a distributed pass: "
                    "make it with use_reentrant=False"
                )
            if kind is not RECEIVED:
                stack += node.next_functions
        return reached

    def _part_of(self, record: Record, place: int) -> Part:
        context_id, sender, number, _, sources = record
        if context_id != self._context.id:
            raise UsageError(
                f"the graph has a tensor that came from rank {sender} in another autograd context: detach "
                "what is kept from one context to the next"
            )
        if sources is not None:
            self.sources[sender, number, place] = sources[place]
        return sender, number, place

    def reach(self, parts: Reached) -> list[Part]:
        """Walks on from parts that this worker has sent. Each comes once in a pass."""
        self._receivers.update((number, receiver) for number, _, receiver in parts)
        ends: list[Any] = [self._context.sent[number][place] for number, place, _ in parts]
        self._ends += ends
        return self.walk(edge for end in ends for edge in end.grad_fn.next_functions)

    def run(self, roots: Sequence[Tensor], retain_graph: bool) -> None:
        ends, self._ends = self._ends, []
        seeds = (*map(torch.ones_like, roots), *[NOTHING] * len(ends))
        leaves = Leaves(self._context, lambda: this_thread.running is self)
        outer, this_thread.running = this_thread.running, self
        try:
            refuse_compiled_autograd()
            leaves.attach(self._accumulators)
            with torch.autograd.set_multithreading_enabled(False):
                # `torch.autograd.backward` would take as long again to check what is known here.
                _ENGINE.run_backward((*roots, *ends), seeds, retain_graph, False, (), True, True)
            leaves.store()
        except BaseException as error:
            failure = f"backward failed on rank {self._context.rank} with {type(error).__name__}: {error}"
            self.abort(failure)
            if isinstance(error, Error) or not isinstance(error, Exception):
                raise
            raise Error(failure) from error
        finally:
            this_thread.running = outer
            leaves.detach()
            self._seen, self._accumulators = set(), []
        with self._lock:
            self._has_run = True
            self._retire_if_done()

    def collect(self, number: int, place: int) -> Tensor | None:
        """For the node of a sent part. A message's gradients all come at once."""
        if number not in self._collected:
            gradients = self.at_hand.pop(number, None) or self._ask(self._receivers[number], number)
            self._collected[number] = dict(enumerate(gradients))
        return self._collected[number].pop(place)

    def deliver(self, sender: int, number: int, gradients: Gradients) -> None:
        """For the node of a received message."""
        if sender == self._context.rank:
            self.at_hand[number] = gradients
        elif not self.offer(sender, number, gradients):
            with self._lock:
                if (claim := self._claims.pop((sender, number), None)) is None:
                    self._unclaimed[sender, number] = gradients
                    return
            claim.reply(gradients)

    def claim(self, message: Message, responder: Responder) -> None:
        """For a sender that asks for its gradients."""
        with self._lock:
            gradients = self._unclaimed.pop(message, None)
            if gradients is None and self._failure is None:
                self._claims[message] = responder
                return
            self._retire_if_done()
        if gradients is None:
            responder.fail("tensorcall.Error", self._failure or "", "")
        else:
            responder.reply(gradients)

    def abort(self, failure: str) -> None:
        with self._lock:
            self._failure = failure
            claims, self._claims = self._claims, {}
        for responder in claims.values():
            responder.fail("tensorcall.Error", failure, "")

    def _retire_if_done(self) -> None:
        if self._has_run and not self._unclaimed:
            self._context.passes.pop(self._id, None)
