"""What is particular to `Zero`. The common suite is in tests/optimizers."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import optim

from course_lib import compare
from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.experiments import (
    by_step,
    char_transformer,
    deep_linear,
    digits_conv,
    digits_mlp,
    train_plain,
    train_real,
    train_simulated,
)
from course_lib.zero import SimulatedZero, Zero, assign_tensors
from tests.optimizers.checkpoints.test_state_dicts import through_a_file
from tests.optimizers.scenarios import net
from tests.support import in_turns

INNER = {
    optim.SGD: {"lr": 0.1, "momentum": 0.9},
    optim.Adam: {"lr": 0.01, "amsgrad": True},
    optim.AdamW: {"lr": 0.01},
    optim.RMSprop: {"lr": 0.001, "momentum": 0.5, "centered": True},
    optim.Adagrad: {"lr": 0.01, "initial_accumulator_value": 0.1},
    optim.NAdam: {"lr": 0.01},
    optim.Adafactor: {"lr": 0.01},
}
LAYOUTS = list(itertools.product((1, 2), ("flat", "tensor")))
MLP = digits_mlp(hidden=11, batch_size=4, dtype=torch.float64)


def weights(run):
    return [state["model"] for state in run.states]


@pytest.mark.parametrize(
    ("inner", "layout"),
    [
        *in_turns([inner for inner in INNER if inner is not optim.Adafactor], LAYOUTS),
        (optim.Adafactor, (1, "tensor")),
        (optim.Adafactor, (2, "tensor")),
    ],
)
def test_weights_and_state_are_those_of_one_process_on_the_joined_batch(ranks, inner, layout):
    stage, partition = layout

    def job():
        built = []

        def make(model):
            built.append(Zero(model, inner, stage, partition, bucket_bytes=500, **INNER[inner]))
            return built[0]

        return weights(train_real(MLP, make, 6)), built[0].state_dict(all_ranks=True)["state"]

    plain = train_plain(MLP, partial(inner, **INNER[inner]), 3, 6)
    compare([(weights(plain), plain.states[-1]["state"])] * 3, ranks(3).run(job)).check()


@pytest.mark.parametrize("collectives", ["ordered", "native"])
@pytest.mark.parametrize("partition", ["flat", "tensor"])
def test_tensors_large_enough_to_travel_alone_and_be_stepped_in_pieces(
    ranks, partition, collectives
):
    workload = digits_mlp(hidden=601, batch_size=4, dtype=torch.float64)
    options = {"partition": partition, "bucket_bytes": 2**25, **INNER[optim.SGD]}

    def job():
        run = train_real(
            workload, lambda m: Zero(m, optim.SGD, collectives=collectives, **options), 2
        )
        first = Zero(workload.model(), optim.SGD, **options)
        first.load_state_dict(saved)
        return run, first.state_dict(all_ranks=True)["state"]

    plain = train_plain(workload, partial(optim.SGD, **INNER[optim.SGD]), 3, 2)
    saved = optim.SGD(workload.model().parameters()).state_dict() | plain.states[-1]
    real, states = zip(*ranks(3).run(job), strict=True)
    simulated = train_simulated(workload, lambda m: SimulatedZero(m, optim.SGD, **options), 3, 2)
    compare(by_step(simulated), by_step(real)).check(identical=collectives == "ordered")
    compare(weights(plain), weights(real[2])).check()
    compare([saved["state"]] * 3, states).check(identical=True)


@pytest.mark.parametrize("ours", [DataParallelOptimizer, Zero, partial(Zero, stage=1)])
@pytest.mark.parametrize("workload", [digits_conv, partial(char_transformer, 16, 1)])
def test_it_trains_as_pytorchs_ddp_does(ranks, workload, ours):
    workload = workload(batch_size=4, dtype=torch.float64)

    def job():
        model = torch.nn.parallel.DistributedDataParallel(workload.model())
        optimizer = optim.SGD(model.parameters(), **INNER[optim.SGD])
        for step in range(1, 9):
            optimizer.zero_grad()
            workload.loss(model, workload.batch(step, dist.get_rank(), 3)).backward()
            optimizer.step()
        run = train_real(workload, lambda m: ours(m, optim.SGD, **INNER[optim.SGD]), 8)
        return model.module.state_dict(), weights(run)[-1]

    compare(*ranks(3).run(job)[0], sides=("DDP", "ours")).check()


def test_a_checkpoint_passes_through_every_kind_of_optimizer():
    def plain(replicas):
        optimizer = optim.Adam(replicas[0].parameters())
        optimizer.backward = lambda losses: losses[0].backward()
        return optimizer

    def train(makers):
        model, saved = MLP.model(), optim.Adam(MLP.model().parameters(), lr=0.02).state_dict()
        for step, (world_size, make) in enumerate(makers):
            replicas = [MLP.model() for _ in range(world_size)]
            replicas[0].load_state_dict(model.state_dict())
            optimizer, model = make(replicas), replicas[0]
            optimizer.load_state_dict(saved)
            optimizer.backward([MLP.loss(m, MLP.batch(step, 0, 1)) for m in replicas])
            optimizer.step()
            whole = (
                optimizer.state_dict() if make is plain else optimizer.state_dict(all_ranks=True)
            )
            saved = through_a_file(whole)
        return model.state_dict(), saved["state"]

    zero = partial(SimulatedZero, optimizer_class=optim.Adam)
    relay = [
        (4, zero),
        (3, partial(zero, stage=1, partition="tensor")),
        (1, plain),
        (5, partial(zero, bucket_bytes=0)),
        (2, partial(SimulatedDataParallelOptimizer, optimizer_class=optim.Adam)),
        (8, partial(zero, stage=1)),
        (1, plain),
    ]
    compare(train([(1, plain)] * len(relay)), train(relay)).check()


def stepped(optimizer, model):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("inner", "partition"), [(optim.Adam, "flat"), (optim.Adafactor, "tensor")]
)
def test_plain_checkpoints_that_do_not_fit(inner, partition):
    ours = SimulatedZero([deep_linear(1, 4) for _ in range(3)], inner, partition=partition)
    other, same = torch.nn.Linear(4, 5), deep_linear(1, 4)
    with pytest.raises(ValueError, match=r"another model: 0\.weight"):
        ours.load_state_dict(stepped(inner(other.parameters()), other))
    with pytest.raises(ValueError, match=f"not {inner.__name__}'s"):
        ours.load_state_dict(stepped(optim.SGD(same.parameters(), momentum=0.9), same))
    ours.load_state_dict(stepped(inner(same.parameters()), same))


def test_the_state_of_a_frozen_parameter_is_kept():
    replicas = [net(), net()]
    saved = stepped(optim.Adam(replicas[0].parameters()), replicas[0])
    for replica in replicas:
        replica[0].requires_grad_(False)
    optimizer = SimulatedZero(replicas, optim.Adam)
    optimizer.load_state_dict(saved)
    compare(saved["state"], optimizer.state_dict(all_ranks=True)["state"]).check(identical=True)


def test_whole_tensors_go_in_order_to_the_emptiest_rank():
    assert assign_tensors([6, 2, 2, 1, 5, 1], 3) == [0, 1, 2, 1, 2, 1]
    replicas = [net() for _ in range(3)]  # 20, 5, 20, 4, 12 and 3 elements
    optimizer = SimulatedZero(replicas, optim.Adam, partition="tensor")
    optimizer.backward([replica(torch.ones(4)).sum() for replica in replicas])
    optimizer.step()
    assert [list(own["state"]) for own in optimizer.local_state()] == [[0, 5], [1, 3, 4], [2]]


@pytest.mark.parametrize(
    ("inner", "keywords", "message"),
    [
        (optim.Adafactor, {}, 'partition="tensor"'),
        (optim.Muon, {}, 'partition="tensor"'),
        (type("Mine", (optim.Adafactor,), {}), {}, 'partition="tensor"'),
        (optim.LBFGS, {}, "all the parameters at once"),
        (optim.LBFGS, {"partition": "tensor"}, "all the parameters at once"),
        (optim.Adam, {"stage": 4}, "stage must be 1, 2 or 3"),
        (optim.Adam, {"partition": "rows"}, "partition must be"),
        (optim.Adam, {"bucket_bytes": -1}, "bucket_bytes"),
    ],
)
def test_refusals(inner, keywords, message):
    with pytest.raises(ValueError, match=message):
        Zero(net(), inner, **keywords)
