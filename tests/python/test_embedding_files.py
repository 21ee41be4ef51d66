"""Checkpoints of embedding tables."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from support import joined, meeting, with_short_timeout, worker
from tables import contents, tables

import tensorcall as tc
from tensorcall import training

# With Adam's state, that is three pieces.
ROWS, DIM = 50_003, 64


def train(table, seed):
    random = np.random.default_rng(seed)
    for _ in range(3):
        table.push(random.integers(table.rows - 300, table.rows, 500), random.normal(size=(500, table.dim)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint from two servers, and the rows after training on from it."""
    folder = tmp_path_factory.mktemp("saved") / "new" / "table é"
    with tables(3, ROWS, DIM, servers=[0, 1], optimizer="adam") as (_, (_, _, table)):
        table.save(folder)
        train(table, 0)
        table.save(folder)
        train(table, 1)
        return folder, contents(table)


@pytest.mark.parametrize("servers", [1, 3])
def test_training_goes_on_alike_on_another_number_of_servers(saved, servers):
    folder, expected = saved
    with tables(servers, ROWS, DIM, servers=range(servers), trainers=0, optimizer="adam", seed=9) as (
        _,
        each,
    ):
        each[-1].load(folder)
        train(each[0], 1)
        assert np.array_equal(contents(each[0]), expected)


def test_the_files_are_as_documented_and_replace_the_older_ones(saved):
    manifest = tc.load(saved[0] / "table.pt")
    pieces = manifest.pop("pieces")
    assert manifest == {
        "format": "tensorcall.embedding",
        "version": 1,
        "name": "items",
        "rows": ROWS,
        "dim": DIM,
        "optimizer": "adam",
        "steps": 3,
    }
    assert sorted(path.name for path in saved[0].iterdir()) == ["table.pt", *pieces]
    assert [list(tc.load(saved[0] / name)) for name in pieces] == [
        ["first_row", "weight", "exp_avg", "exp_avg_sq"]
    ] * 3


def test_a_checkpoint_of_format_version_1_loads():
    with tables(2, 3, 2, servers=[0, 1], trainers=0, optimizer="adagrad", lr=1) as (_, (table, _)):
        table.load(Path(__file__).with_name("table_saved_by_0_3_0"))
        assert contents(table).tolist() == [[0, 1], [1, 2], [4, 5]]
        table.push([1], [[4, 4]])
        np.testing.assert_allclose(table.pull(1), [1 - 4 / 5, 2 - 4 / 5], rtol=1e-6)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def rewrite(path, **changes):
    tc.save({**tc.load(path), **changes}, path)


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda manifest, last: flip_a_bit(last), "cannot load .*00002.pt"),
        (lambda manifest, last: last.unlink(), "No such file.*00002.pt"),
        (lambda manifest, last: rewrite(last, first_row=0), "should have the rows from"),
        (lambda manifest, last: rewrite(manifest, pieces=[]), "only 0 rows"),
        (lambda manifest, last: rewrite(manifest, pieces=["../x.pt"]), "outside its folder"),
        (lambda manifest, last: rewrite(manifest, version=2), "later release"),
        (lambda manifest, last: rewrite(manifest, dim=3), "it is 50003 x 3"),
        (
            lambda manifest, last: rewrite(manifest, optimizer="sgd"),
            "trained with sgd, and the table has adam",
        ),
        (lambda manifest, last: tc.save([1], manifest), "not from a table's checkpoint"),
    ],
)
def test_a_checkpoint_that_is_damaged_or_does_not_fit_changes_nothing(saved, tmp_path, damage, text):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    damage(folder / "table.pt", max(folder.iterdir()))
    with tables(1, ROWS, DIM, optimizer="adam", init_std=0) as (_, (table,)):
        with pytest.raises((tc.SerializationError, FileNotFoundError), match=text):
            table.load(folder)
        assert not contents(table).any()
        train(table, 0)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_fails_leaves_the_old_checkpoint_and_frees_the_table(tmp_path, is_killed):
    options = meeting()
    source = f"""
        import resource, signal
        from tensorcall import training
        table = training.EmbeddingTable(agent, "items", 100_000, 8, synchronous=False)

        @agent.serve
        def save():
            table.pull([0])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGXFSZ])
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
            table.save({str(tmp_path)!r})

        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if is_killed else "SIG_IGN"})
    """
    with (
        worker(options, source, rank=1, world_size=2, transports=["tcp"]),
        joined(options, rank=0, world_size=2, transports=["tcp"], call_timeout=30) as agent,
    ):
        table = training.EmbeddingTable(agent, "items", 100_000, 8, synchronous=False)
        table.save(tmp_path)
        before, files = contents(table), set(tmp_path.iterdir())
        train(table, 0)
        with pytest.raises(tc.PeerLostError if is_killed else OSError):
            agent.call(1, "save")
        train(table, 1)
        assert is_killed or set(tmp_path.iterdir()) == files
        table.load(tmp_path)
        assert np.array_equal(contents(table), before)


def test_a_table_does_not_replace_anothers_checkpoint(tmp_path):
    with tables(1, 3, 2) as ((agent,), (table,)):
        table.save(tmp_path)
        before = sorted(tmp_path.iterdir())
        with pytest.raises(tc.UsageError, match="has the checkpoint of the table 'items'"):
            training.EmbeddingTable(agent, "users", 3, 2).save(tmp_path)
        assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("synchronous", [True, False])
def test_a_push_that_times_out_during_a_checkpoint_does_not_count(synchronous):
    def attempt(timeout):
        options = {"init_std": 0, "lr": 1, "synchronous": synchronous}
        with tables(1, 3, 1, agent_options={"call_timeout": timeout}, **options) as ((agent,), (table,)):
            agent.call(0, "tensorcall:table/items/hold", 7)
            with pytest.raises(tc.TimeoutError):
                table.push([0], [[1]])
            time.sleep(0.05)  # The server's clock for deadlines is coarse.
            agent.call(0, "tensorcall:table/items/release", 7)
            table.push([1], [[1]])
            assert contents(table).tolist() == [[0], [-1], [0]]

    with_short_timeout(attempt)
