"""How a table follows the optimizer that has its parameter, or refuses to."""

from functools import partial

import pytest
import torch
from loops import scheduled
from support import group
from torch import nn
from torch.optim import lr_scheduler
from twins import BATCHES, RATE, assert_alike, plain, sgd, twins

import tensorcall as tc
from tensorcall import training


def test_a_table_with_a_rate_of_its_own_keeps_it_and_its_optimizer():
    with twins(optimizer="adagrad") as (ours, theirs):
        dense = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
        own = torch.optim.Adagrad(theirs.embedding.parameters(), lr=RATE)
        halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
        scheduled(ours, dense(ours.parameters()), halving)
        optimizer = dense(theirs.head.parameters())
        optimizer.register_step_post_hook(lambda *_: (own.step(), own.zero_grad()))
        scheduled(theirs, optimizer, halving)
        assert_alike(ours, theirs)


def test_a_step_that_fails_leaves_no_gradient_behind():
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    with twins() as (ours, theirs):
        failing = Failing(ours.parameters(), lr=RATE)
        with pytest.raises(KeyboardInterrupt):
            plain(ours, failing)
        plain(ours, torch.optim.SGD(ours.parameters(), lr=RATE))
        plain(theirs, torch.optim.SGD(theirs.embedding.parameters(), lr=RATE), BATCHES[:1])
        plain(theirs, torch.optim.SGD(theirs.parameters(), lr=RATE))
        assert_alike(ours, theirs)


def test_a_group_with_no_rate_freezes_a_table_that_has_its_own():
    with twins() as models:
        for model in models:
            groups = [{"params": model.embedding.parameters(), "lr": 0}, {"params": model.head.parameters()}]
            plain(model, torch.optim.SGD(groups, lr=RATE))
        assert_alike(*models)


@pytest.mark.parametrize(
    ("kind", "make", "text"),
    [
        (None, lambda model: torch.optim.Adam(model.parameters()), "those of Adam"),
        (None, lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), "SGD with momentum"),
        (None, lambda model: torch.optim.SGD(model.parameters(), weight_decay=0.1), "SGD with weight_decay"),
        ("adam", lambda model: torch.optim.Adam(model.parameters(), betas=(0.5, 0.9)), "has betas"),
        ("adagrad", lambda model: torch.optim.Adagrad(model.parameters(), eps=0.1), "has eps"),
        ("adagrad", lambda model: torch.optim.Adagrad(model.parameters(), lr_decay=0.1), "has lr_decay"),
    ],
)
def test_a_table_does_not_depart_from_its_optimizer_unasked(kind, make, text):
    with twins(optimizer=kind, lr=None) as (ours, theirs):
        with pytest.raises(tc.UsageError, match=text):
            plain(ours, make(ours))
        assert_alike(ours, theirs, tolerance=0)


def test_a_table_that_was_given_nothing_follows_sgd():
    with twins(lr=None) as models:
        for model in models:
            plain(model, sgd(model))
        assert_alike(*models)


def test_a_new_optimizer_does_not_inherit_the_state_of_another():
    with twins(optimizer="adagrad") as (ours, theirs):
        for model in ours, theirs:
            plain(model, torch.optim.Adagrad(model.parameters(), lr=RATE))
        second = torch.optim.Adagrad(ours.parameters(), lr=RATE)
        with pytest.raises(tc.UsageError, match="that of another optimizer"):
            plain(ours, second)
        rows = ours.embedding.state_dict()
        ours.embedding.table.reset()
        ours.embedding.load_state_dict(rows)
        plain(ours, second)
        plain(theirs, torch.optim.Adagrad(theirs.parameters(), lr=RATE))
        assert_alike(ours, theirs)


def test_one_table_that_refuses_a_step_keeps_another_from_it():
    with group(1) as (agent,):
        modules = nn.ModuleList(
            training.Embedding(training.EmbeddingTable(agent, name, 2, 1, init_std=0)) for name in "ab"
        )
        optimizer = sgd(modules)
        (modules[0](torch.tensor(0)) + modules[1](torch.tensor(0)) * float("inf")).backward()
        with pytest.raises(tc.UsageError, match="'b' have an infinity"):
            optimizer.step()
        assert not any(each.any() for each in modules.state_dict().values())


def test_a_gradient_that_nobody_reads_is_not_added_up_on_the_trainer(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "unique", lambda *_, **__: pytest.fail("the push does that"))
    with twins() as models:
        for model in models:
            plain(model, sgd(model))
        assert_alike(*models)
