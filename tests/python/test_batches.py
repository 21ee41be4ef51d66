"""Functions that get concurrent calls stacked."""

import asyncio
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, group, together

import tensorcall as tc

Step = namedtuple("Step", "action value")
THREE = tc.Batch(max_size=3, max_wait=WAIT_LIMIT)


@dataclass
class Observation:
    pixels: torch.Tensor
    task: str


@pytest.fixture
def agents():
    with group(allow=[Step, Observation]) as agents:
        yield agents


def three_calls(agent, make):
    futures = [agent.call_async(1, "act", *make(number)) for number in range(3)]
    return [future.result() for future in futures]


def test_nested_tensors_and_arrays_are_stacked_and_split(agents):
    @agents[1].serve(batch=THREE)
    def act(nest, scalar):
        assert nest["x"].shape == (3, 2, 4) and nest["pair"][0].shape == (3, 5) and scalar.shape == (3,)
        return {
            "sum": nest["x"].sum((1, 2)),
            "pair": nest["pair"],
            "scalar": scalar,
            "names": [f"n{each:g}" for each in scalar],
            "size": 3,
        }

    def make(number):
        return {"x": torch.full((4, 2), number).t(), "pair": (np.full(5, number), "same")}, np.float32(number)

    for number, row in enumerate(three_calls(agents[0], make)):
        assert row["sum"].shape == () and row["sum"] == 8 * number
        assert row["pair"][0].tolist() == [number] * 5 and row["pair"][1] == "same"
        assert type(row["scalar"]) is np.float32 and (row["scalar"], row["names"], row["size"]) == (
            number,
            f"n{number}",
            3,
        )


def test_dataclasses_and_named_tuples_are_nests_too(agents):
    agents[1].serve(lambda seen: Step(seen.pixels + 1, seen.task), name="act", batch=THREE)
    rows = three_calls(agents[0], lambda number: [Observation(torch.tensor([number]), "walk")])
    assert rows == [Step(torch.tensor([number + 1]), "walk") for number in range(3)]


def test_calls_that_differ_in_anything_but_elements_go_apart(agents):
    sizes = []

    @agents[1].serve(batch=tc.Batch(max_size=2, max_wait=WAIT_LIMIT))
    def act(rows, scale=1):
        sizes.append(len(rows))
        return rows * scale

    forms = [
        (torch.ones(2), {}),
        (torch.ones(3), {}),
        (torch.ones(2).double(), {}),
        (np.ones(2, "f"), {}),
        (torch.ones(2), {"scale": 2}),
        (torch.ones(2), {"scale": 3}),
    ]
    futures = [agents[0].call_async(1, "act", rows, **keywords) for rows, keywords in forms * 2]
    for future, (rows, keywords) in zip(futures, forms * 2, strict=True):
        torch.testing.assert_close(future.result(), rows * keywords.get("scale", 1))
    assert sizes == [2] * len(forms)


def test_a_malformed_call_fails_alone(agents):
    agents[1].serve(lambda rows: rows @ torch.ones(2), name="act", batch=tc.Batch(max_wait=0.01))
    sound = agents[0].call_async(1, "act", torch.ones(2))
    malformed = {
        RuntimeError: [torch.ones(3)],
        tc.WrongArgumentsError: [torch.ones(2), 1],
        TypeError: [torch.ones(2).to_sparse()],
        tc.SerializationError: [torch.ones(2), pytest.approx(1)],
    }
    futures = {error: agents[0].call_async(1, "act", *args) for error, args in malformed.items()}
    assert all(isinstance(future.exception(), error) for error, future in futures.items())
    assert sound.result() == 2


@pytest.mark.parametrize("result", [torch.tensor(1), torch.ones(2), [1, 2], np.array(["a", "b", "c"])])
def test_a_result_with_no_row_for_each_is_refused(agents, result):
    agents[1].serve(lambda rows: result, name="act", batch=THREE)
    with pytest.raises(tc.SerializationError, match="one row for each of the batch's 3 calls"):
        three_calls(agents[0], lambda number: [torch.ones(1)])


def test_a_coroutine_may_be_batched_and_its_result_kept(agents):
    @agents[1].serve(batch=THREE)
    async def act(rows):
        await asyncio.sleep(0)
        return rows + 1

    kept = agents[0].remote(1, "act", torch.tensor(0))
    agents[0].send(1, "act", torch.tensor(1))
    assert agents[0].call(1, "act", torch.tensor(2)) == 3 and agents[0].fetch(kept) == 1
    together(*(agent.shutdown for agent in agents))


def test_rows_of_a_reused_buffer_are_not_torn(agents):
    buffer = torch.zeros(4, 50_000)
    agents[1].serve(
        lambda rows: buffer[: len(rows)].copy_(rows),
        name="act",
        serial=True,
        batch=tc.Batch(max_size=4, max_wait=0),
    )

    def caller(number):
        return lambda: all(
            (agents[0].call(1, "act", torch.tensor([number + i])) == number + i).all() for i in range(40)
        )

    assert all(together(*map(caller, range(0, 600, 100))))


def test_bad_settings_are_named(agents):
    for keywords in {"max_size": 0}, {"max_size": 2.5}, {"max_wait": -1}, {"max_wait": float("inf")}:
        with pytest.raises(tc.UsageError, match=next(iter(keywords))):
            tc.Batch(**keywords)
    with pytest.raises(tc.UsageError, match=r"must be a tc\.Batch"):
        agents[1].serve(len, batch=64)
    with pytest.raises(tc.UsageError, match="cannot be batched"):
        agents[1].serve(lambda: (yield), name="items", batch=THREE)


def test_a_serial_function_gets_its_senders_rows_in_order(agents):
    seen = []

    @agents[1].serve(serial=True, batch=tc.Batch(max_size=3, max_wait=0.01))
    def append(rows):
        seen.extend(rows[:, 0].tolist())

    sizes = [1, 2, 2, 1, 1, 1, 1, 2, 1, 2, 2, 2] * 20
    for future in [agents[0].call_async(1, "append", np.full(size, i)) for i, size in enumerate(sizes)]:
        future.result()
    assert seen == list(range(len(sizes)))


def test_the_sign_of_a_zero_sets_calls_apart(agents):
    agents[1].serve(np.copysign, name="sign", batch=tc.Batch(max_size=2, max_wait=0.05))
    futures = [agents[0].call_async(1, "sign", np.ones(1), zero) for zero in (0.0, -0.0)]
    assert [future.result()[0] for future in futures] == [1, -1]


def test_a_list_that_could_be_one_tensor_for_each_call_is_refused(agents):
    agents[1].serve(lambda rows: list(rows), name="rows", batch=tc.Batch(max_size=2, max_wait=30))
    for future in [agents[0].call_async(1, "rows", np.arange(2) + 10 * i) for i in range(2)]:
        with pytest.raises(tc.SerializationError, match="as long as the batch"):
            future.result()
