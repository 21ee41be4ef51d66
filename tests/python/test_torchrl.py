"""TorchRL's own inference server, on tensorcall.torchrl."""

import threading
from contextlib import closing

import pytest
import torch
from commands import address_of
from support import WAIT_LIMIT, eventually, group, joined, meeting, output_of, program, together
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import InteractionType, interaction_type
from torchrl.modules.inference_server import InferenceServer, PolicyClientModule
from workers import child, succeeds

import tensorcall as tc
from tensorcall.torchrl import PolicyClient, Transport


class Policy:
    """It sums three numbers, and notes what each batch held."""

    def __init__(self):
        self.batches = []

    def __call__(self, td):
        td["action"] = td["observation"] @ torch.ones(3)
        self.batches.append((td["action"] / 3).tolist())
        return td


def request(number, **more):
    return TensorDict(observation=torch.full([3], float(number)), **more)


@pytest.fixture
def served():
    with group() as agents, Transport(agents[1]) as transport:
        yield agents, transport, PolicyClient(agents[0], 1)


def until_queued(transport, count):
    eventually(lambda: len(transport._queue) == count)


def test_requests_of_another_process_are_batched_for_a_member_and_a_client():
    options = meeting()

    def act():
        with (
            joined(options, rank=1, world_size=2) as member,
            tc.connect(address_of(options), token=options["token"]) as outsider,
        ):
            futures = [PolicyClient(each, 0).submit(request(i)) for i, each in enumerate([member, outsider])]
            for number, future in enumerate(futures):
                assert (future.result()["action"], future.result()["policy_version"]) == (3 * number, 7)

    policy = Policy()
    with child(act) as actors, closing(tc.ProcessGroupAgent(rank=0, world_size=2, **options)) as agent:
        transport = Transport(agent)
        agent.join()
        until_queued(transport, 2)
        with InferenceServer(policy, transport, policy_version=7):
            assert succeeds(actors)
    assert [sorted(batch) for batch in policy.batches] == [[0, 1]]


@pytest.mark.parametrize("collate", [None, torch.stack])
def test_nested_tensordicts_keep_their_batch_sizes_and_other_data(served, collate):
    _, transport, client = served

    def nested(number):
        inner = TensorDict(pixels=torch.full([2, 5, 4], number, dtype=torch.uint8), batch_size=[2, 5])
        td = TensorDict(observation=torch.ones(2, 3), camera=inner, task=f"task {number}", batch_size=[2])
        return td.set("names", NonTensorStack("left", f"right {number}"))

    futures = [client.submit(nested(number)) for number in range(2)]
    until_queued(transport, 2)
    with InferenceServer(Policy(), transport, collate_fn=collate) as server:
        for number, reply in enumerate(future.result() for future in futures):
            assert (reply.batch_size, reply["camera"].batch_size) == ((2,), (2, 5))
            assert torch.equal(reply["camera", "pixels"], nested(number)["camera", "pixels"])
            assert (reply[0]["task"], reply["names"]) == (f"task {number}", ["left", f"right {number}"])
            # A row must not bring the other callers' rows with it.
            assert reply["action"].tolist() == [3, 3] and reply["action"].untyped_storage().nbytes() == 8
        assert server.stats()["batches"] == 1


def test_each_request_runs_under_its_own_interaction_type(served):
    _, transport, client = served
    modes = [InteractionType.RANDOM, InteractionType.MODE] * 2
    futures = [PolicyClientModule(client, interaction_type=mode).submit(request(0)) for mode in modes]
    until_queued(transport, 4)

    def policy(td):
        return td.set("is_random", torch.full(td.batch_size, interaction_type() == InteractionType.RANDOM))

    with InferenceServer(policy, transport) as server:
        assert [bool(future.result()["is_random"]) for future in futures] == [True, False] * 2
        assert server.stats()["batches"] == 2


def test_the_servers_own_client_sees_a_new_policy_version(served):
    with InferenceServer(Policy(), served[1]) as server:
        server.update_model(lambda policy: None)
        assert server.client()(request(2))["policy_version"] == 1


@pytest.mark.parametrize("min_batch_size", [1, 8])
def test_malformed_requests_fail_alone(served, min_batch_size):
    agents, transport, client = served
    first = client.submit(request(1))
    observations = torch.ones(4), torch.ones(3, dtype=torch.int64), "text"
    malformed = [client.submit(TensorDict(observation=each)) for each in observations]
    malformed += [client.submit(TensorDict()), agents[0].call_async(1, "torchrl.infer", "no TensorDict")]
    last = client.submit(request(2))
    until_queued(transport, 6)
    with InferenceServer(Policy(), transport, min_batch_size=min_batch_size):
        assert (first.result()["action"], last.result()["action"]) == (3, 6)
        assert all(isinstance(future.exception().__cause__, tc.RemoteError) for future in malformed)


def test_cancelled_and_expired_requests_never_reach_the_policy(served):
    agents, transport, client = served
    kept, cancelled = client.submit(request(1)), client.submit(request(2))
    until_queued(transport, 2)
    assert cancelled.cancel()
    with pytest.raises(tc.TimeoutError):
        PolicyClient(agents[0].with_options(timeout=0.1), 1)(request(3))
    eventually(lambda: sum(not each.call.cancelled for each in list(transport._queue)) == 1)
    policy = Policy()
    with InferenceServer(policy, transport):
        assert kept.result()["action"] == 3
    assert policy.batches == [[1]]


def test_queued_requests_fail_when_the_server_stops(served):
    _, transport, client = served
    running, stop = threading.Event(), threading.Event()

    def policy(td):
        running.set()
        assert stop.wait(WAIT_LIMIT)
        return td

    with InferenceServer(policy, transport, shutdown_event=stop):
        started = client.submit(request(1))
        assert running.wait(WAIT_LIMIT)
        queued = [client.submit(request(2)), client.submit(request(3, other=torch.ones(1)))]
        until_queued(transport, 2)
    assert started.result()["observation"].tolist() == [1, 1, 1]
    assert all("shutting down" in str(future.exception()) for future in queued)


def test_a_closed_transport_refuses_requests_and_holds_up_no_shutdown(served):
    agents, transport, client = served
    queued = client.submit(request(1))
    until_queued(transport, 1)
    transport.close()
    for future in queued, client.submit(request(2)):
        with pytest.raises(RuntimeError, match="is closed"):
            future.result()
    together(*(lambda agent=agent: agent.shutdown(WAIT_LIMIT) for agent in agents))


def test_the_package_does_not_import_it():
    with program(
        "import sys, tensorcall; print([name for name in sys.modules if 'torchrl' in name])"
    ) as process:
        assert output_of(process) == "[]\n"
