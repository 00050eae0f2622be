"""The planner's bytes, against those of real ranks."""

from functools import partial
from unittest import mock

import pytest
import torch

from course_lib.collectives import Trace, background, simulated
from course_lib.collectives.cost import LINKS, Link, fit_link, price
from course_lib.experiments import (
    CharTransformer,
    by_step,
    check_twins,
    digits_mlp,
    train_simulated,
)
from course_lib.experiments.planning.planner import GPUS, Machines, Model, plan
from course_lib.experiments.training.methods import METHODS, SHAMPOO_TOLERANCE
from course_lib.memory import Allocations
from course_lib.shampoo import SimulatedShampoo, tile

MODEL = Model(width=64, layers=6, vocabulary=100, context=16)
MACHINES = Machines(GPUS["A100, 80 GB"], LINKS["NVLink"], LINKS["Ethernet"])


def build():
    return CharTransformer(MODEL.vocabulary, MODEL.context, MODEL.width, MODEL.layers)


def measure(name):
    model, method = build(), METHODS[name]
    changes = {"local_sgd": {"schedule": 2}, "shampoo": {"block_size": 16}}.get(name, {})
    optimizer = method.real()(model, **changes)
    # The planner is for models whose tensors are large, and so travel without being packed.
    with mock.patch.object(background, "_ALONE_BYTES", 0), Trace() as trace, Allocations() as made:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randint(100, (1, 2))).square().mean().backward()
            held, first = optimizer.memory(), len(made.history) - 1
            optimizer.step()
    return held, trace.total_bytes / 2, max(made.history[first:]) - made.history[first]


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("name", METHODS)
def test_memory_and_traffic(ranks, name, world_size):
    held, sent, scratch = zip(*ranks(world_size).run(measure, name), strict=True)
    expected = plan(name, MODEL, 2, world_size, MACHINES, h=2, block_size=16)
    assert sum(sent) / world_size == pytest.approx(expected.sent, rel=0.002)
    for own in held:
        assert own == pytest.approx({kind: expected.memory[kind] for kind in own}, rel=0.01)
    whole = expected.memory["parameters"]
    assert expected.memory["scratch"] - 0.6 * whole <= max(scratch)
    assert max(scratch) <= expected.memory["scratch"] + 0.6 * whole


def test_activations():
    model, x = build(), torch.randint(100, (8, 16))
    with Allocations() as made:
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, 1), x.flatten())
    assert loss.requires_grad
    assert made.current == pytest.approx(MODEL.activations(x.numel(), itemsize=4), rel=0.05)


@pytest.mark.parametrize("size", [7, 16, 128])
def test_shampoos_state_is_the_sum_over_its_blocks(size):
    assert MODEL.shampoo_state(size) == sum(b.cost for s in MODEL.shapes for b in tile(s, size))


def test_within_one_node_a_step_waits_for_the_price_of_its_trace():
    with Trace() as trace:
        simulated.all_reduce([torch.zeros(MODEL.parameters)] * 8)
    waiting = [plan("adacons", MODEL, 1, n, MACHINES).waiting for n in (8, 16)]
    assert (
        waiting[0] == pytest.approx(price(trace, "NVLink").seconds) and waiting[1] > 3 * waiting[0]
    )
    with pytest.raises(ValueError, match="data_parallel, zero"):
        plan("nonesuch", MODEL, 1, 2, MACHINES)


def test_fitting_recovers_a_link():
    traces = [Trace() for _ in range(4)]
    for power, trace in enumerate(traces):
        with trace:
            simulated.all_reduce([torch.zeros(30**power)] * 3)
    link = fit_link(traces, [price(trace, Link(2e-5, 3e9)).seconds for trace in traces])
    assert (link.latency, link.bandwidth) == pytest.approx((2e-5, 3e9))
    with pytest.raises(ValueError, match="two sizes"):
        fit_link(traces[:1], [1.0])


def test_shampoos_tolerance_allows_for_rounding_and_not_for_a_wrong_factor():
    def run(scale):
        def make(replicas):
            for p in (p for model in replicas for p in model.parameters()):
                p.register_hook(lambda gradient: gradient * scale)
            return SimulatedShampoo(replicas, lr=3e-3, block_size=32)

        return by_step(train_simulated(digits_mlp(dtype=torch.float64), make, 2, range(1, 101)))[-1]

    match = partial(check_twins, run(1), device="cuda", tolerance=SHAMPOO_TOLERANCE)
    assert match(run(1 + 2**-52)).report.verdict == "within tolerance"
    with pytest.raises(AssertionError):
        match(run(1.0001))
