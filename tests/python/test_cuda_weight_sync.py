"""ModelSync with models on a GPU. The stand-in has no kernels, so there the host compares and hashes."""

import pytest
import torch
from cuda_support import hold_back, remote
from cuda_tensors import idle_gpus, needs_kernels, needs_two_gpus, paths, side_stream  # noqa: F401
from support import eventually, group

from tensorcall.training import ModelSync, Slice

MIB = 1 << 20
# Tensors of several windows, of less than a stripe, with no axis and with no element.
SHAPES = {"large": (700, 1000), "odd": (333, 7), "small": (5,), "scalar": (), "empty": (0, 3)}


@pytest.fixture
def syncs(pair):
    return [ModelSync(agent) for agent in pair]


def bytes_of(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


def noise(shape, dtype=torch.bfloat16):
    """Any bits, so there are NaNs among them."""
    tensor = torch.empty(shape, dtype=dtype)
    bytes_of(tensor).random_(2 if dtype == torch.bool else 256)
    return tensor


def new_model(shapes=SHAPES):
    return {name: noise(shape) for name, shape in shapes.items()}


def on(device, model):
    return {name: tensor.to(device, copy=True) for name, tensor in model.items()}


def step(model, share=0.02):
    """Changes the lowest bit of some elements, in place."""
    for tensor in model.values():
        bits = bytes_of(tensor).clone()
        bits[:: tensor.element_size()] ^= torch.rand(tensor.numel()) < share
        tensor.copy_(bits.view(tensor.dtype).view(tensor.shape))


def size_of(model):
    return sum(tensor.nbytes for tensor in model.values())


def assert_same(model, wanted):
    assert model.keys() == wanted.keys()
    assert [name for name in model if not torch.equal(bytes_of(model[name]), bytes_of(wanted[name]))] == []


def pull(agent, sync, model):
    """Returns the bytes that it took."""
    before = agent.stats(0).received.wire_bytes
    sync.pull(into=model)
    return agent.stats(0).received.wire_bytes - before


@pytest.mark.parametrize(("here", "there"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_each_version_arrives_in_place_and_a_step_as_a_delta(pair, syncs, here, there):
    publisher, receiver = syncs
    source, model = on(here, new_model()), on(there, new_model())
    addresses = [tensor.data_ptr() for tensor in model.values()]
    for version, (share, most) in enumerate(
        [(0, 1.1), (0.02, 0.1), (0, 0.01), (1, 1.1), (0.02, 0.1)], start=1
    ):
        step(source, share)
        assert publisher.publish(source) == version
        assert pull(pair[1], receiver, model) < most * size_of(model)
        assert_same(model, source)
    assert [tensor.data_ptr() for tensor in model.values()] == addresses


def test_a_receiver_skips_versions_that_change_the_same_elements(syncs):
    publisher, receiver = syncs
    source, model = on("cuda", new_model()), on("cuda", new_model())
    publisher.publish(source)
    receiver.pull(into=model)
    for seed in 1, 1, 1, 2:
        torch.manual_seed(seed)
        step(source, 0.01)
        publisher.publish(source)
    fetched = receiver.prefetch(model)
    assert (fetched.apply(), fetched.bytes < 0.2 * size_of(model)) == (5, True)
    assert_same(model, source)


@pytest.mark.parametrize("share", [0.02, 1])
def test_a_prefetch_leaves_the_model_alone_and_applies_without_the_publisher(pair, syncs, share):
    publisher, receiver = syncs
    old = new_model()
    source, model = on("cuda", old), on("cuda", new_model())
    publisher.publish(source)
    receiver.pull(into=model)
    step(source, share)
    publisher.publish(source)
    fetched = receiver.prefetch(model)
    assert_same(model, old)
    pair[0].close()
    assert fetched.apply() == 2
    assert_same(model, source)


@pytest.mark.parametrize("when", ["before the prefetch", "after it"])
def test_weights_that_are_not_a_deltas_base_are_noticed(syncs, when):
    publisher, receiver = syncs
    source, model = on("cuda", new_model()), on("cuda", new_model())
    publisher.publish(source)
    receiver.pull(into=model)
    step(source)
    publisher.publish(source)
    fetched = receiver.prefetch(model) if when == "after it" else None
    model["large"][650, 3].copy_((~model["large"][650, 3].cpu().view(torch.int16)).view(torch.bfloat16))
    (fetched or receiver.prefetch(model)).apply()
    assert_same(model, source)


@pytest.mark.parametrize(
    "devices", [("cpu", "cuda"), pytest.param(("cuda:1", "cuda:0"), marks=needs_two_gpus)]
)
def test_a_model_may_lie_on_several_devices(syncs, devices):
    def spread(first):
        return {f"w{i}": noise((100, 300 + i)).to(devices[(first + i) // 2 % 2]) for i in range(8)}

    publisher, receiver = syncs
    source, model = spread(0), spread(1)
    for share in 0, 0.02, 1:
        step(source, share)
        publisher.publish(source)
        receiver.pull(into=model)
        assert_same(model, source)


def test_every_dtype_arrives_whether_or_not_the_gpu_has_kernels_for_it(syncs):
    names = (
        "bool uint8 int16 uint16 uint32 int64 float8_e4m3fn float8_e5m2 float16 float64 complex64 complex128"
    )
    publisher, receiver = syncs
    source, model = (
        {name: noise((31, 37), getattr(torch, name)).cuda() for name in names.split()} for _ in range(2)
    )
    for share in 0, 0.02, 1:
        step(source, share)
        publisher.publish(source)
        receiver.pull(into=model)
        assert_same(model, source)


def test_tied_weights_travel_once(pair, syncs):
    publisher, receiver = syncs
    source, model = (dict.fromkeys(["embedding", "head"], noise((500, 300)).cuda()) for _ in range(2))
    for most in 1.1, 0.1:
        step({"head": source["head"]})
        publisher.publish(source)
        assert pull(pair[1], receiver, model) < most * model["head"].nbytes
        assert_same(model, source)


def test_a_generator_may_yield_the_same_memory_again(syncs):
    def through_one_buffer():
        for name, tensor in source.items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    publisher, receiver = syncs
    source, model, buffer = new_model(), on("cuda", new_model()), noise(MIB).cuda()
    for _ in range(2):
        step(source)
        publisher.publish(through_one_buffer())
        receiver.pull(into=model)
        assert_same(model, source)
    assert_same(dict(receiver.stream()), source)


@pytest.mark.parametrize(
    "axis", [0, pytest.param(1, marks=needs_kernels)], ids=["rows of rows", "rows of columns"]
)
def test_a_slice_comes_from_the_ranks_that_hold_it(axis):
    """Each publisher holds half of the rows or columns, and the receiver the middle third of the rows."""
    whole = {"w": noise((600, 600))}
    rows = noise((200, 600)).cuda()
    with group(3) as agents:
        *publishers, receiver = (ModelSync(agent, server=[0, 1]) for agent in agents)
        for version, most in enumerate([1.1, 0.1], 1):
            step(whole)
            for rank, (publisher, shard) in enumerate(
                zip(publishers, whole["w"].chunk(2, axis), strict=True)
            ):
                offset = [300 * rank * (each == axis) for each in range(2)]
                publisher.publish(
                    {"w": Slice(shard.contiguous().cuda(), offset, (600, 600))}, version=version
                )
            fetched = receiver.prefetch({"w": Slice(rows, (200, 0), (600, 600))})
            fetched.apply()
            assert fetched.bytes < most * rows.nbytes
            assert_same({"w": rows}, {"w": whole["w"][200:400]})


def test_columns_come_from_a_publisher_that_has_whole_rows(syncs):
    publisher, receiver = syncs
    source, columns = {"w": noise((600, 600)).cuda()}, noise((600, 150)).cuda()
    for _ in range(2):
        step(source)
        publisher.publish(source)
        receiver.pull(into={"w": Slice(columns, (0, 300), (600, 600))})
        assert_same({"w": columns}, {"w": source["w"].cpu()[:, 300:450]})


@needs_kernels
def test_views_with_gaps_are_read_and_written_and_their_neighbours_are_not(syncs):
    def views(base):
        return {"columns": base[:300, 100:400], "transposed": base[300:].t()}

    publisher, receiver = syncs
    source, base = views(noise((600, 500)).cuda()), noise((600, 500)).cuda()
    wanted = base.cpu().clone()
    for share in 0, 0.02, 1:
        step(source, share)
        publisher.publish(source)
        receiver.pull(into=views(base))
        for name, view in views(wanted).items():
            view.view(torch.int16).copy_(source[name].view(torch.int16))
        assert_same({"base": base}, {"base": wanted})


def test_a_publish_waits_for_the_work_on_its_stream(syncs):
    publisher, receiver = syncs
    source, model = on("cuda", new_model()), on("cuda", new_model())
    for _ in range(2):
        later = on("cuda", source)
        step(later)
        torch.cuda.synchronize()
        with side_stream():
            hold_back()
            for name, tensor in source.items():
                tensor.copy_(later[name])
            publisher.publish(source)
        receiver.pull(into=model)
        assert_same(model, later)


@pytest.mark.parametrize("share", [0.02, 1])
def test_work_on_the_stream_of_an_apply_sees_the_old_version_before_it_and_the_new_after(syncs, share):
    publisher, receiver = syncs
    old = new_model()
    source, model = on("cuda", old), on("cuda", old)
    publisher.publish(source)
    receiver.pull(into=model)
    step(source, share)
    publisher.publish(source)
    fetched = receiver.prefetch(model)
    torch.cuda.synchronize()
    with side_stream():
        hold_back()
        before = on("cuda", model)
        fetched.apply()
        after = on("cuda", model)
        assert_same(before, old)
        assert_same(after, source)


@pytest.mark.parametrize("there", ["cuda:0", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_a_live_version_goes_from_gpu_to_gpu_through_two_windows(there):
    shapes = SHAPES | {"larger": (3000, 2500)}
    source, model = on("cuda:0", new_model(shapes)), on(there, new_model(shapes))
    with group(receive_cuda_on=there) as agents:
        publisher, receiver = map(ModelSync, agents)
        later = on("cuda:0", new_model(shapes))
        torch.cuda.synchronize()
        with side_stream():
            hold_back()
            for name, tensor in source.items():
                tensor.copy_(later[name])
            with publisher.publish_live(source, keep=False):
                assert pull(agents[1], receiver, model) < 0.01 * size_of(model)
                # The pool's blocks are of 2 MiB.
                assert agents[0].stats().cuda_pool_bytes <= size_of(model) / 4 + 4 * MIB
        assert agents[1].stats().cuda_pool_bytes == 0
        assert "host" not in paths(agents[1].stats(0).received)
        assert_same(model, later)


def test_a_live_version_of_many_small_tensors_arrives_whole(syncs):
    shapes = {f"w{number}": (number % 7 + 1, number + 1) for number in range(400)}
    source, model = on("cuda", new_model(shapes)), on("cuda", new_model(shapes))
    with syncs[0].publish_live(source, keep=False):
        syncs[1].pull(into=model)
    assert_same(model, source)


def test_a_live_version_follows_a_tensor_whose_memory_has_moved(syncs):
    wanted = new_model({"w": (300, 100)})
    source, model = on("cuda", wanted), on("cuda", new_model({"w": (300, 100)}))
    storage = source["w"].untyped_storage()
    with syncs[0].publish_live(source, keep=False):
        size, address = storage.nbytes(), storage.data_ptr()
        storage.resize_(2 * size)
        assert storage.data_ptr() != address
        # These take the memory that it has left.
        others = [noise((300, 100)).cuda() for _ in range(8)]
        syncs[1].pull(into=model)
    del others
    assert_same(model, wanted)


def test_a_live_version_reaches_another_process_by_ipc():
    source = on("cuda", new_model())
    setup = """
from tensorcall.training import ModelSync
model = {name: torch.empty(shape, dtype=torch.bfloat16, device="cuda") for name, shape in shapes.items()}
sync = ModelSync(agent)
"""
    with remote("import torch") as there, there.agent() as agent:
        there.run(setup, shapes=SHAPES)
        publisher = ModelSync(agent)
        for _ in range(2):
            step(source)
            with publisher.publish_live(source, keep=False):
                there.run("sync.pull(into=model, newer=True)")
            assert_same(there.run("result = {name: each.cpu() for name, each in model.items()}"), source)
        assert paths(agent.stats(1).sent).keys() == {"shared"}
        assert agent.stats(1).sent.wire_bytes < 0.05 * size_of(source)


def test_a_worker_without_a_gpu_gets_a_live_version_from_a_copy(syncs):
    publisher, receiver = syncs
    source, model = on("cuda", new_model()), new_model()
    with publisher.publish_live(source, keep=False):
        receiver.pull(into=model)
    assert_same(model, source)


def test_a_newcomer_catches_up_from_a_peers_gpu():
    shapes = {"w": (2048, 1100)}
    source, model = new_model(shapes), on("cuda", new_model(shapes))

    def catch_up(agent):
        assert_same(ModelSync(agent).pull(into=new_model(shapes)), source)
        return agent.stats(1).received.wire_bytes

    with group(3, transports=["tcp"]) as agents:
        publisher, veteran = map(ModelSync, agents[:2])
        publisher.publish(source)
        with veteran.seeding():
            veteran.pull(into=model)
            close = "tensorcall:internal/model/model/close"
            eventually(lambda: (calls := agents[0].stats().functions.get(close)) and calls.served.calls)
            # On a busy machine, the publisher may stand in for all of a pull.
            eventually(lambda: catch_up(agents[2]) > 100_000)


@needs_kernels
def test_pytorchs_operations_are_used_on_the_gpu():
    from tensorcall.training._accelerator import Accelerator

    assert Accelerator([("w", noise(1).cuda())]).computes(0)


@needs_kernels
def test_neither_side_needs_much_more_of_the_gpu(syncs):
    def peak_of(work):
        torch.cuda.reset_peak_memory_stats()
        at_rest = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - at_rest

    publisher, receiver = syncs
    source, model = (on("cuda", new_model({f"w{i}": (250, 1000) for i in range(300)})) for _ in range(2))
    for share in 0, 0.02, 1:
        step(source, share)
        assert peak_of(lambda: publisher.publish(source)) < 0.3 * size_of(source)
        assert peak_of(lambda: receiver.pull(into=model)) < 0.3 * size_of(model)
        assert_same(model, source)
