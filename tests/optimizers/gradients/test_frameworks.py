"""Under the real Accelerate, which `make test-slow` installs."""

import pytest
import torch
from torch import nn

from course_lib.zero import Zero


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2])
def test_accelerates_clipping_works(stage):
    from accelerate import Accelerator

    model, accelerator = nn.Linear(1, 1, bias=False), Accelerator(cpu=True)
    nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, Zero(model, torch.optim.SGD, stage, lr=1.0))
    for _ in range(2):
        accelerator.backward(model(torch.tensor([10.0])).sum())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert model.weight.item() == pytest.approx(-2)
