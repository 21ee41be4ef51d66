"""A table in state dicts and in copies of a model."""

import copy

import pytest
import torch
from support import group
from tables import tables
from torch import nn
from twins import BATCHES, DIM, ROWS, assert_alike, plain, sgd, through_a_file, twins

import tensorcall as tc
from tensorcall import training


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_checkpoints_pass_between_a_table_and_sparse_adam():
    with twins(sparse=True, optimizer="adam", lr=None) as models:
        optimizers = [torch.optim.SparseAdam(each.embedding.parameters(), lr=0.05) for each in models]
        for pair, batches in zip(zip(models, optimizers, strict=True), BATCHES.split([3, 5]), strict=True):
            plain(*pair, batches)
        saved = through_a_file(
            [(a.state_dict(), b.state_dict()) for a, b in zip(models, optimizers, strict=True)]
        )
        for states in saved:
            for model, optimizer in zip(models, optimizers, strict=True):
                model.load_state_dict(states[0])
                optimizer.load_state_dict(copy.deepcopy(states[1]))
                plain(model, optimizer, BATCHES[:3])
            assert_alike(*models)


def test_copies_of_the_rows_cannot_be_mistaken_for_the_table():
    with twins() as (ours, theirs):
        with pytest.raises(ValueError, match="read-only"):
            ours.state_dict()["embedding.weight"].numpy()[0] = 0
        with pytest.raises(AttributeError, match="has no weight"):
            nn.init.zeros_(ours.embedding.weight)
        with pytest.raises(RuntimeError, match=r"shape|size|dim"):
            torch.optim.swa_utils.AveragedModel(ours).update_parameters(ours)
        with pytest.raises(RuntimeError, match=r'Missing key.*"embedding.weight"'):
            ours.load_state_dict({f"head.{key}": each for key, each in ours.head.state_dict().items()})
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            ours.embedding.load_state_dict({"weight": torch.zeros(ROWS, DIM + 1)})
        assert_alike(ours, theirs, tolerance=0)


def test_a_state_dict_is_copied_saved_sent_and_averaged_as_plain_tensors(tmp_path):
    with twins() as (ours, theirs), group(1) as (agent,):
        state, average = ours.state_dict(), training.Average()
        tc.save(state, tmp_path / "state.pt")
        average.add(state)
        copies = copy.deepcopy(state), through_a_file(state), tc.load(tmp_path / "state.pt")
        for each in *copies, agent.call(0, "echo", state), average.result():
            assert type(each["embedding.weight"]) is torch.Tensor
            torch.testing.assert_close(dict(each), dict(theirs.state_dict()))


def test_a_large_table_is_in_a_state_dict_only_on_request(monkeypatch):
    monkeypatch.setattr("tensorcall.training._handle._MOST_BYTES_TO_COPY", 100)
    with tables(1, ROWS, DIM, optimizer="adam") as (_, (table,)):
        for copying in nn.Module.state_dict, copy.deepcopy:
            with pytest.raises(tc.UsageError, match="persistent=False"):
                copying(training.Embedding(table))
        assert list(training.Embedding(table, persistent=True).state_dict()) == ["weight"]
        left_out = training.Embedding(table, persistent=False)
        assert left_out.state_dict() == sgd(left_out).state_dict()["state"] == {}
        left_out.load_state_dict({})


def test_a_model_sync_leaves_the_table_to_its_servers():
    with twins() as (ours, theirs), group(1) as (agent,):
        sync = training.ModelSync(agent)
        sync.publish(ours)
        sync.pull(into=ours)
        sync.push(ours)
        for model in ours, theirs:
            plain(model, sgd(model.embedding))
        ours.load_state_dict(sync.collect([0]).model)
        assert_alike(ours, theirs)
