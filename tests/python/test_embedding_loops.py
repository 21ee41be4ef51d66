"""Each ordinary PyTorch loop runs on nn.Embedding and on training.Embedding, and must give the same."""

import numpy as np
import pytest
import torch
from loops import LOOPS, clipped, scaled
from tables import contents
from twins import BATCHES, OPTIMIZERS, RATE, assert_alike, plain, twins

from tensorcall import training


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_what_it_does_on_nn_embedding(loop, kind):
    with twins(optimizer=kind) as models:
        before = contents(models[0].embedding.table)
        ours, theirs = (LOOPS[loop](each, OPTIMIZERS[kind](each.parameters(), lr=RATE)) for each in models)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
        assert_alike(*models, tolerance=2e-3 if "scaled" in loop else 1e-4)
        assert np.abs(contents(models[0].embedding.table) - before).max() > 0.01


@pytest.mark.parametrize("clips", [False, True])
def test_a_fused_optimizer_unscales_and_skips_for_the_table_too(clips):
    with twins() as models:
        for model in models:
            scaled(model, torch.optim.SGD(model.parameters(), lr=RATE, fused=True), clips)
        assert_alike(*models, tolerance=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision_trains_alike_within_its_rounding(dtype):
    with twins() as models:
        for model in models:
            plain(model.to(dtype), torch.optim.SGD(model.parameters(), lr=RATE), BATCHES[:3])
            assert model.embedding(BATCHES[0]).dtype == dtype
        assert_alike(*models, tolerance=4 * torch.finfo(dtype).eps)


def test_modules_of_one_table_are_as_tied_weights():
    with twins(optimizer="adagrad") as (ours, theirs):
        for model, other in (ours, training.Embedding(ours.embedding.table)), (theirs, theirs.embedding):
            model.other = other
            model.register_forward_hook(lambda own, ids, loss: loss + own.other(ids[0]).sin().mean())
            clipped(model, torch.optim.Adagrad(model.parameters(), lr=RATE))
        assert_alike(ours, theirs)
