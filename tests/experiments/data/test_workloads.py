from functools import partial

import pytest
import torch

from course_lib.experiments import (
    char_transformer,
    digits_conv,
    digits_mlp,
    train_plain,
)


@pytest.mark.parametrize("make", [digits_mlp, digits_conv, char_transformer])
def test_a_workload_learns_and_splits_one_batch(make):
    losses = train_plain(make(), partial(torch.optim.Adam, lr=0.01), 2, 30).losses
    assert losses[-1] < 0.8 * make().held_out_loss(make().model())
    halves = [make(batch_size=4).batch(1, rank, 2)[0] for rank in range(2)]
    assert torch.equal(torch.cat(halves), make(batch_size=8).batch(1, 0, 1)[0])


def test_the_transformer_is_tied_and_cannot_see_ahead():
    workload = char_transformer()
    model, (x, y) = workload.model(), workload.batch(1, 0, 1)
    assert model.head.weight is model.embedding.weight and torch.equal(x[:, 1:], y[:, :-1])
    changed = torch.cat([x[:, :-1], (x[:, -1:] + 1) % 96], dim=1)
    assert torch.allclose(model(x)[:, :-1], model(changed)[:, :-1], atol=1e-6)
    assert not torch.allclose(model(x)[:, -1], model(changed)[:, -1], atol=1e-6)
