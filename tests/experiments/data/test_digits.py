import torch

from course_lib.experiments import load_digits


def test_ranks_split_one_batch_that_changes_every_step():
    digits = load_digits()
    parts = [digits.batch(5, rank, 3, size=4)[0] for rank in range(3)]
    assert torch.equal(torch.cat(parts), digits.batch(5, 0, 1, size=12)[0])
    assert len(torch.cat(parts).unique(dim=0)) == 12
    assert not torch.equal(parts[0], digits.batch(6, 0, 3, size=4)[0])
    assert digits.batch(1, 63, 64)[0].shape == (32, 64)


def test_held_out_images_are_not_trained_on():
    digits = load_digits()
    assert len(torch.cat([digits.x, digits.held_out_x]).unique(dim=0)) == 1797
    assert digits.accuracy(digits.held_out_y) == 1
    assert digits.accuracy(digits.held_out_y.roll(1, dims=1)) == 0
