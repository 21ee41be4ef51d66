"""Where a graph leaves one worker and enters another: a node at each end of a message."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._errors import UsageError
from ._contexts import Context, this_thread
from ._data_parallel import has_replicas

# Its sender's rank, and its number there.
Message = tuple[int, int]
# The same, and the place of one of its tensors among those that need a gradient.
Part = tuple[int, int, int]
# The context's id, the sender's rank, the message's number, which of its values need a gradient, and perhaps
# for each of those the received parts to which its graph leads on the sender.
Record = tuple[int, int, int, tuple[int, ...], list[list[Part]] | None]
# In place of the number, for a call that is made with grad mode off. Neither it nor its reply is recorded.
NO_GRAD = -1

# Walking a graph of so many nodes takes less time than asking for that would.
_SMALL_GRAPH = 32

_numbers = itertools.count()
# An output needs a gradient only if an input does. Received tensors cannot be that input, since PyTorch would
# then take the outputs for views, which must not be changed in place.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
    NOTHING = _ANCHOR.detach()


class Sent(torch.autograd.Function):
    """Its output only stands for the node, whose gradient comes from the receiver. Each tensor of a message
    has one, so that a pass runs nothing that lies only behind an unused one."""

    @staticmethod
    def forward(node: Any, tensor: Tensor, number: int, place: int) -> Tensor:
        node.device, node.number, node.place = tensor.device, number, place
        return _ANCHOR.detach()

    @staticmethod
    def backward(node: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        assert this_thread.running
        gradient = this_thread.running.collect(node.number, node.place)
        return None if gradient is None else gradient.to(node.device), None, None


class Received(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, _: Tensor, record: Record, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        node.set_materialize_grads(False)
        node.record = record
        node.overlapping = []
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(node: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        sender, number = node.record[1:3]
        if this_thread.running is None:
            raise UsageError(
                f"this graph goes on to rank {sender}: use the backward of distributed autograd, or detach "
                "what came from there"
            )
        if any(tensor._version != version for tensor, version in node.overlapping):
            raise UsageError(
                f"tensors that overlap came from rank {sender}, and one was then changed in place, which the "
                "gradient of the others cannot follow: change a clone, or send only their base"
            )
        this_thread.running.deliver(sender, number, gradients)
        return None, None, None


RECEIVED: Any = Received._backward_cls


def is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def record_sending(context: Context, parts: Sequence[object], is_result: bool = False) -> Record:
    wanting = {i: part for i, part in enumerate(parts) if isinstance(part, Tensor) and part.requires_grad}
    if not wanting:
        return context.id, context.rank, 0, (), None
    number = next(_numbers)
    ends = [_apply(Sent, tensor, number, place) for place, tensor in enumerate(wanting.values())]
    for end in ends:
        # Of the nodes that are ready, the engine takes the one with the highest number. See `Pass`.
        end.grad_fn._set_sequence_nr(number)
    context.sent[number] = ends
    return context.id, context.rank, number, tuple(wanting), _sources(ends, context) if is_result else None


def _sources(ends: Sequence[Any], context: Context) -> list[list[Part]] | None:
    """None unless the graph is small, and has no node that a pass might refuse."""
    # A pass learns of those when it asks.
    if has_replicas():
        return None
    found: list[list[Part]] = []
    room = _SMALL_GRAPH
    for end in ends:
        found.append([])
        edges = list(end.grad_fn.next_functions)
        for node, place in edges:
            if (room := room - 1) < 0:
                return None
            if type(node) is RECEIVED and node.record[0] == context.id:
                found[-1].append((node.record[1], node.record[2], place))
            elif isinstance(node, BackwardCFunction):
                return None
            else:
                edges += [edge for edge in node.next_functions if edge[0] is not None and edge not in edges]
    return found


def record_receipt(record: Record, parts: Sequence[Any]) -> Sequence[Any]:
    """The parts, with those that need a gradient tied to their sender."""
    if not (indices := record[3]):
        return parts
    tied = list(parts)
    for index, tensor in zip(
        indices, _apply(Received, _ANCHOR, record, [parts[i] for i in indices]), strict=True
    ):
        tied[index] = tensor
    return tied


def watch_overlapping(parts: Sequence[Tensor]) -> None:
    """For received tensors that share memory, which autograd does not know."""
    if node := next((part.grad_fn for part in parts if part.grad_fn), None):
        watched = [(part.detach(), part._version) for part in parts if not part.is_inference()]
        cast("Any", node).overlapping += watched


# The mode in which a call was made decides whether it is recorded, and not that of the thread which sends or
# reads its reply. The base's `apply` is the same, less the checks for functorch.
def _apply(function: Any, *inputs: object) -> Any:
    apply = super(torch.autograd.Function, function).apply
    if is_recording():
        return apply(*inputs)
    with torch.inference_mode(False), torch.enable_grad():
        return apply(*inputs)
