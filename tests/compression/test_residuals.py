"""What a loop does to the decoded `.grad` reaches the residuals, or leaves them, as it should."""

import copy
import pickle

import pytest
import torch
from torch import nn

from course_lib import compare
from course_lib.compression import PowerSGD, Quantize, TopK
from course_lib.data_parallel import SimulatedDataParallelOptimizer

each_compressor = pytest.mark.parametrize(
    "compress", [TopK(0.2), Quantize(4), PowerSGD(1)], ids=repr
)


class Job:
    """Its gradients are known beforehand, and SGD at a rate of 1 adds up what is stepped with."""

    def __init__(self, compress):
        self.models = [nn.ParameterList([torch.zeros(6, 7, dtype=torch.float64)]) for _ in range(3)]
        self.optimizer = SimulatedDataParallelOptimizer(
            self.models, torch.optim.SGD, compress=compress, lr=1
        )
        self.params = [model[0] for model in self.models]

    def backward(self, number, times=1, scale=lambda losses: losses):
        g = torch.randn(3, 6, 7, generator=torch.Generator().manual_seed(number)).double()
        self.optimizer.backward(
            scale([(p * own).sum() * times for p, own in zip(self.params, g, strict=True)])
        )
        return g.mean(0)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def result(self):
        """How far the weight has moved, and the mean residual."""
        kept = [own["residuals"][0]["residual"] for own in self.optimizer.local_state()]
        return 0 - self.params[0].detach(), sum(kept) / 3


def trained(compress, between=lambda job: None, times=1):
    job = Job(compress)
    for number in range(4):
        job.backward(number, times)
        between(job)
        job.step()
    return job.result()


@each_compressor
def test_grad_is_the_decoded_mean_and_can_be_kept(compress):
    job = Job(compress)
    job.backward(0)
    seen = [copy.deepcopy(job.params[0].grad), pickle.loads(pickle.dumps(job.params[1].grad))]
    seen.append(job.params[2].grad + 0)
    job.step()
    assert all(torch.equal(job.result()[0], own) for own in seen)
    assert {type(own) for own in seen} == {torch.Tensor}


@each_compressor
@pytest.mark.parametrize(
    "clip",
    [
        lambda job: job.optimizer.clip_grad_norm_(1.0),
        lambda job: [nn.utils.clip_grad_norm_(p, 1.0) for p in job.params],
        lambda job: [p.grad.data.mul_(1 / p.grad.data.norm()) for p in job.params],
        lambda job: [nn.utils.clip_grad_value_(p, 0.1) for p in job.params],
        lambda job: [p.grad.clamp_(-(top := torch.full_like(p, 0.1)), top) for p in job.params],
    ],
)
def test_clipping_scales_the_residuals(compress, clip):
    jobs = Job(compress), Job(compress)
    for job in jobs:
        job.backward(0, times=1e4)
    clip(jobs[1])
    for job in jobs:
        job.step()
    (moved, residual), (clipped, left) = (job.result() for job in jobs)
    assert clipped.norm() < 1.001
    compare(residual * clipped.norm() / moved.norm(), left).check()


@each_compressor
def test_logging_the_norm_and_dividing_by_a_count_leave_error_feedback_whole(compress):
    def divide(job):
        return [p.grad.norm() + p.grad.div_(64).norm() for p in job.params]

    compare(trained(compress)[0], trained(compress, divide, times=64)[0]).check()


@each_compressor
def test_a_mask_after_a_look_at_the_norm_is_not_clipping(compress):
    def mask(job):
        return [p.grad.norm() + p.grad.mul_(torch.arange(7) % 2) for p in job.params]

    compare(trained(compress)[1], trained(compress, mask)[1]).check()


@each_compressor
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_dropped_batch_leaves_no_residual(compress, set_to_none):
    def drop(job):
        for model in job.models:
            model.zero_grad(set_to_none)
        job.backward(7)

    plain = Job(compress)
    for _ in range(4):
        plain.backward(7)
        plain.step()
    compare(plain.result(), trained(compress, drop)).check(identical=True)


@each_compressor
def test_nothing_is_lost_to_micro_batches_new_tensors_or_a_changing_loss_scale(compress):
    job, owed = Job(compress), 0
    scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
    for number in range(8):
        total = sum(
            job.backward(2 * number + n, torch.inf if number == 3 else 1, scaler.scale)
            for n in (0, 1)
        )
        owed += total * (number != 3)
        for p in job.params if number == 5 else ():
            p.grad = p.grad + 0
        scaler.step(job.optimizer)
        scaler.update()
        for model in job.models:
            model.zero_grad()
    compare(owed, sum(job.result())).check()


@each_compressor
def test_a_steady_loss_scale_changes_no_bit_and_one_that_vanishes_is_refused(compress):
    job, scaler = Job(compress), torch.amp.GradScaler("cpu")
    for number in range(4):
        job.backward(number, scale=scaler.scale)
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
    compare(trained(compress), job.result()).check(identical=True)
    job.backward(4)
    with pytest.raises(RuntimeError, match="loss scale has fallen from 65536 to 1"):
        job.step()
    compare(trained(compress), job.result()).check(identical=True)
