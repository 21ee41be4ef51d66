"""Runs each Python snippet of the manual, with what it leaves to the reader.

Those for a GPU run on the CPU here. Another test file may run a snippet instead. It then has
`snippet("page", "words")` in its source or, if it runs all of a page's snippets, "page.md".
"""

import asyncio
import dataclasses
import os
import re
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gateways import SECRET, serving
from manual import ROOT, snippet, snippets
from support import environment, eventually, group, joined, meeting, together
from workers import child, succeeds

import tensorcall as tc
from tensorcall import training

# The first optimizer imports much of PyTorch. Made here, it spares each forked rank that time.
torch.optim.SGD([torch.ones(1)])

ONES = torch.ones(3)
# By snippet: how many ranks run it, and a function that each of them calls with a way to run it.
SETTINGS = {}


def around(page, words, ranks=1):
    def decorate(function):
        SETTINGS[snippet(page, words)] = ranks, function
        return function

    return decorate


def place_of(each):
    return f"{each.page_name}:{each.line}"


def test_every_snippet_is_run():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    named = re.findall(r'\bsnippet\(\s*"([^"]+)",\s*"([^"]*)"', sources)

    def is_run_elsewhere(each):
        return f'"{each.page_name}.md"' in sources or any(
            page == each.page_name and words in each.text for page, words in named
        )

    left = [each for each in snippets("python") if each not in SETTINGS and not is_run_elsewhere(each)]
    assert [place_of(each) for each in left] == []


def pytest_generate_tests(metafunc):
    if "each" in metafunc.fixturenames:
        metafunc.parametrize("each", SETTINGS, ids=place_of)


def test_a_snippet_works(each, tmp_path):
    ranks, setting = SETTINGS[each]
    options = meeting()

    def run(edit=lambda text: text, **names):
        names = {"tc": tc, "torch": torch, "training": training, "__name__": "__main__", **names}
        source = "\n" * (each.line - 1) + edit(each.text).replace('"cuda"', '"cpu"')
        exec(compile(source, each.page, "exec"), names)
        return SimpleNamespace(**names)

    def work(rank):
        os.chdir(tmp_path)
        os.environ.update(environment(options, rank, ranks))
        setting(run)

    with ExitStack() as stack:
        assert all(map(succeeds, [stack.enter_context(child(work, rank)) for rank in range(ranks)]))


@around("README", "def scale", ranks=2)
def scaling(run):
    after = run()
    assert after.agent.rank == 1 or after.future.result().tolist() == [6, 6, 6]


@contextmanager
def adders():
    with group(3) as agents:
        for agent in agents:
            agent.serve(lambda a, b: a + b, name="add")
        yield agents[0]


@around("calls", "agent.call_all")
def calling(run):
    with adders() as agent:
        after = run(agent=agent)
        assert [after.five, *(each.result() for each in (after.future, *after.futures))] == [5] * 4


@around("calls", "add_twice")
def futures(run):
    with adders() as agent:
        after = run(agent=agent)
        assert (after.half.result(), asyncio.run(after.add_twice())) == (2.5, 9)


@around("calls", "add_elsewhere")
def serving_now_and_later(run):
    with group(3) as agents:
        for agent in agents:
            run(agent=agent)
        assert agents[0].call(1, "add_elsewhere", 2, 3) == 5


@around("calls", "agent.barrier", ranks=3)
def collectives(run):
    with tc.ProcessGroupAgent() as agent:
        after = run(agent=agent, own_weights=agent.rank + 7, rows=agent.rank)
    assert (after.weights, after.parts) == (7, [0, 1, 2])


@around("configuration", "call_timeout")
def options(run):
    assert run().agent.name == "learner"


@around("faults", "may_have_run")
def trying_another_peer(run):
    applied = []
    with group(3) as agents:
        agents[2].serve(applied.append, name="apply")
        run(agent=agents[0], gradients=7)
    assert applied == [7]


@around("faults", "tc.Retry")
def retrying(run):
    fetched = []
    with group(1, name="server") as (agent,):
        agent.serve(fetched.append, name="fetch")
        run(agent=agent, key=7)
    assert fetched == [7]


def as_gen0():
    return joined(meeting(), rank=0, world_size=1, name="gen0")


@around("services", "serve_class")
def an_actor(run):
    with as_gen0() as agent:
        assert run(agent=agent).status == ("gpt2", 1)


@around("services", "agent.stream")
def a_stream(run):
    with as_gen0() as agent:
        assert run(agent=agent).words == ["to", "be", "or", "not"]


@around("services", "tc.Batch")
def a_batch(run):
    with as_gen0() as agent:
        assert run(agent=agent, policy=lambda rows: rows + torch.arange(4)).action == 3


@around("services", "PolicyClient")
def torchrls_server(run):
    from tensordict import TensorDict
    from torchrl.modules.inference_server import InferenceServer

    def policy(batch):
        return batch.set("action", batch["observation"].sum(1))

    with as_gen0() as agent:
        after = run(agent=agent, policy=policy, TensorDict=TensorDict, InferenceServer=InferenceServer)
        assert after.step["action"] == 3


@around("services", "tc.connect")
def a_client(run):
    with joined({}, name="gen0") as agent:
        agent.serve(lambda: "ready", name="status")
        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        assert run(lambda text: text.replace("node0:29500", address)).status == "ready"


@around("services", "mylib", ranks=2)
def a_named_group(run):
    with run().agent as agent:
        assert agent.all_gather(agent.rank) == [0, 1]


@around("cuda", "def forward")
def forward(run):
    with group() as (caller, callee):
        agent = SimpleNamespace(serve=callee.serve, call=caller.call)
        assert run(agent=agent, model=torch.nn.Linear(1024, 2)).y.shape == (64, 2)


@around("cuda", "receive_cuda_on")
def devices(run):
    with group() as (agent, _):
        run(agent=agent, local_rank=0)


@around("cuda", "agent.allocate")
def sharing_with_inference(run):
    options, loaded = {**meeting(), "world_size": 2}, []
    agent = tc.ProcessGroupAgent(rank=0, **options)
    inference = tc.ProcessGroupAgent(rank=1, name="inference", **options)
    inference.serve(loaded.append, name="load")
    together(agent.join, inference.join)
    run(agent=agent, layer=SimpleNamespace(weight=torch.tensor(1))).weights[0, 0] = 2
    assert loaded[0][0, :2].tolist() == [2, 1]


@around("memory", "with lock")
def returning_under_a_lock(run):
    with group() as (caller, callee):
        run(agent=callee, lock=threading.Lock(), weights=ONES)
        assert torch.equal(caller.call(1, "get"), ONES)


@around("memory", '"load", tc.borrow')
def borrowing(run):
    with group() as (agent, callee):
        callee.serve(list, name="load")
        assert run(agent=agent, model=torch.nn.Linear(1, 1)).future.result() == ["weight", "bias"]


@around("memory", "into=tc.borrow")
def in_place(run):
    source, model = torch.nn.Linear(200, 200), torch.nn.Linear(200, 200)
    with group(transports=["tcp"]) as (agent, callee):
        callee.serve(source.state_dict, name="weights")
        run(agent=agent, model=model)
    assert torch.equal(model.weight, source.weight)


@around("memory", "agent.allocate")
def sharing_and_giving(run):
    with group() as (agent, callee):
        callee.serve(lambda message: None, name="load")
        assert run(agent=agent).batch.numel() == 0


@around("embeddings", "EmbeddingTable", ranks=3)
def embedding(run):
    after = run(
        lambda text: text.replace("30_000_000", "3000"),
        batches=[(torch.tensor([1, 2999]), ONES[:2])],
        loss=lambda rows, clicks: rows.sum(1) @ clicks,
    )
    assert after.agent.rank < 2 or after.ids.tolist() == [1, 2999]


@around("embeddings", "clip_grad_norm_")
def clipping(run):
    with group(1) as (agent,):
        embedding = training.Embedding(training.EmbeddingTable(agent, "items", 100, 8))
        model = torch.nn.ModuleDict({"embedding": embedding, "head": torch.nn.Linear(8, 1, bias=False)})
        model.head.weight.grad = torch.ones(1, 8)
        assert run(model=model).dense[0].grad.norm().item() == pytest.approx(1)


@around("embeddings", "manifest")
def plain_weights(run):
    with group(1) as (agent,):
        table = training.EmbeddingTable(agent, "items", 100, 8)
        table.save("table")
        assert torch.equal(run(folder=Path("table")).weight, table.pull(torch.arange(100)))


@around("federated", "ModelSync", ranks=4)
def model_sync(run):
    def own_part(text):
        common, server, peer = text.split("\n\n")
        return f"{common}\n{server if agent.rank == 0 else peer}"

    model = torch.nn.Linear(1, 1)
    with tc.ProcessGroupAgent() as agent:
        after = run(
            own_part, agent=agent, model=model, data=ONES, train=lambda model: model.bias.data.fill_(7)
        )
    assert after.model.bias.item() == pytest.approx(7)


@around("federated", "training.Average")
def average(run):
    with group(3) as agents:
        for agent in agents:
            agent.serve(lambda weights, rank=agent.rank: ([weights[0] * rank], 1), name="train")
        assert run(agent=agents[0], weights=[ONES], workers=[1, 2]).weights[0].tolist() == [1.5] * 3


@around("federated", "sample_clients")
def clients(run):
    with group(1) as (agent,):
        after = run(
            agent=agent, number=0, sizes=[1] * 10_000, held_by_worker={0: []}, load_client=torch.tensor
        )
    assert after.shard == after.client


@around("federated", "share_dataset", ranks=2)
def shared_data(run):
    with tc.ProcessGroupAgent() as agent:
        assert torch.equal(run(agent=agent, load_everything=lambda: ONES).data, ONES)


@contextmanager
def weight_sync(published=None):
    with group(1) as (agent,):
        sync = training.ModelSync(agent)
        if published is not None:
            sync.publish(published)
        yield sync


@around("weight-sync", "rank 0 publishes")
def publishing(run):
    with group(1) as (agent,):
        assert run(agent=agent, model=torch.nn.Linear(2, 2)).sync.version == 1


@around("weight-sync", "sync.prefetch")
def prefetching(run):
    with weight_sync([ONES]) as sync:
        assert torch.equal(
            run(sync=sync, model=[torch.zeros(3)], engine_lock=threading.Lock()).model[0], ONES
        )


@around("weight-sync", "sync.publish_live")
def live_publishing(run):
    with group(1) as (agent,):
        sync, copy = training.ModelSync(agent), [torch.zeros(3)]
        agent.serve(lambda: sync.pull(into=copy) and None, name="refresh")
        run(agent=agent, sync=sync, model=[ONES], worker=0)
    assert torch.equal(copy[0], ONES)


@around("weight-sync", "sync.seeding")
def seeding(run):
    with weight_sync([ONES]) as sync:
        assert run(sync=sync, serve_and_refresh=sync.pull).sync.version == 1


@around("weight-sync", "own_rows")
def streamed_slices(run):
    loaded = {}
    with weight_sync({"weight": torch.arange(4).view(4, 1), "bias": ONES}) as sync:
        run(sync=sync, worker=1, workers=2, engine=SimpleNamespace(load_weights=loaded.update))
    assert (loaded["weight"].tolist(), len(loaded["bias"])) == ([[2], [3]], 3)


@around("weight-sync", "fsdp_model")
def sharded_publishing(run):
    with group(1) as (agent,):
        models = {"fsdp_model": [ONES], "tensor_parallel_model": [torch.zeros(3)]}
        assert run(lambda text: text.replace("(8)", "(1)"), agent=agent, step=5, **models).sync.version == 5


@around("weight-sync", "training.Slice")
def slices(run):
    qkv = SimpleNamespace(weight=torch.zeros(600, 4096))
    with weight_sync({"q_proj.weight": torch.arange(4096.0)[:, None].repeat(1, 4096), "other": ONES}) as sync:
        run(sync=sync, qkv=qkv)
    assert qkv.weight[510:514, 0].tolist() == [1534, 1535, 0, 0]


@around("weight-sync", "sync.stream(newer")
def weight_generators(run):
    loaded = {}
    with weight_sync() as sync:
        run(sync=sync, model=torch.nn.Linear(2, 2), engine=SimpleNamespace(load_weights=loaded.update))
    assert loaded["bias"].dtype == torch.bfloat16


@around("files", "tc.save")
def files(run):
    model = torch.nn.Linear(2, 2)
    after = run(model=model, optimizer=SimpleNamespace(state_dict=dict))
    assert after.checkpoint["epoch"] == 3
    assert after.arrays["model"]["bias"].tolist() == model.bias.tolist()


@around("gateway", "tc.Gateway")
def gateway(run):
    os.environ["TENSORCALL_GATEWAY_SECRET"] = SECRET
    no_wait = SimpleNamespace(Event=lambda: SimpleNamespace(wait=lambda: None))
    assert (
        run(lambda text: text.replace('["scale"])', '["scale"], port=0)'), threading=no_wait).agent.rank == 0
    )


@around("gateway", "client.login")
def gateway_client(run):
    def scale(x, k=2.0):
        return x * k

    os.environ["TENSORCALL_GATEWAY_SECRET"] = SECRET
    with serving(scale, agent_options={"tensors": "numpy"}) as gateway:
        assert (
            run(lambda text: text.replace("9090", str(gateway.port))).y.data == (3 * ONES).numpy().tobytes()
        )


@around("observing", "agent.stats")
def statistics(run):
    with group() as (agent, callee):
        callee.serve(lambda: None, name="train")
        agent.call(1, "train")
        assert run(agent=agent).train.calls == 1


@around("groups", "watch_members")
def members(run):
    printed = []
    with run(print=lambda *words: printed.append(words)).agent:
        eventually(lambda: printed == [("actor7", "joined")])


@around("python", "agent.allow")
def classes(run):
    with group(1) as (agent,):
        batch = run(agent=agent, dataclass=dataclasses.dataclass).Batch
        sys.modules["__main__"].Batch = batch
        assert agent.call(0, "echo", batch(torch.tensor(1))) == batch(torch.tensor(1))


@around("faults", "current_call")
def cancelling(run):
    with group(1) as (agent,):
        run(agent=agent)
        with pytest.raises(tc.TimeoutError):
            agent.with_options(timeout=0.05).call(0, "search", "")
        # This waits for the handler.
        agent.shutdown()


@around("python", "into=model")
def into(run):
    source, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    with group(1) as (agent,):
        agent.serve(source.state_dict, name="weights")
        run(agent=agent, model=model)
    assert torch.equal(model.weight, source.weight)


@around("calls", "agent.encode")
def encoding_once(run):
    with group(1) as (agent,):
        agent.serve(lambda weights, step: step, name="load")
        after = run(agent=agent, model=torch.nn.Linear(2, 2), step=5, workers=[0, 0])
        assert [future.result() for future in after.futures] == [5, 5]


@around("references", "agent.remote")
def references(run):
    class Table:
        def __init__(self, rows):
            self.rows = range(rows)

        def lookup(self, ids):
            return [self.rows[each] for each in ids]

    options = {**meeting(), "world_size": 2}
    agent = tc.ProcessGroupAgent(rank=0, name="server", **options)
    trainer = tc.ProcessGroupAgent(rank=1, name="trainer", **options)
    trainer.serve(lambda table: trainer.call(table, "lookup", [0]), name="train")
    together(agent.join, trainer.join)
    assert run(agent=agent, Table=Table, ids=[999]).rows == [999]


@around("guides/parameter-server", "def push", ranks=3)
def parameter_server(run):
    printed = []
    shown = snippet("guides/parameter-server", "def push").next("text").text
    rank = run(print=printed.append).agent.rank
    assert printed == (shown.splitlines() if rank == 0 else [])


@around("traces", "agent.span")
def spans(run):
    with group(1) as (agent,):
        assert run(agent=agent, model=sum, batch=[1, 2], loader=iter("a")).loss == 3
