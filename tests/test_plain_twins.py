"""The plain twins agree with each other in every bit, and each optimizer agrees with them."""

import ast
import copy
import inspect
import re
import textwrap
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from course_lib import (
    adacons,
    compare,
    compression,
    data_parallel,
    local_sgd,
    muon,
    shampoo,
    soap,
    zero,
)
from course_lib.collectives import Trace
from course_lib.threads import one_thread
from tests.support import WORLD_SIZES

STEPS, H, BLOCK = 7, 3, 3
ADAMW = partial(torch.optim.AdamW, lr=0.05)
SHAMPOO = {"lr": 0.05, "start_preconditioning": 2, "precondition_frequency": 3}
SOAP = {"lr": 0.05, "precondition_frequency": 3}


def net(dtype, tiny=False):
    """Its 60 weights have a vector, a matrix and a kernel among them. A tiny one has 3."""
    torch.manual_seed(0)
    if tiny:
        return nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(2), nn.Linear(2, 1)).to(dtype)
    layers = nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Tanh(), nn.Linear(6, 5), nn.Linear(5, 2, False)
    return nn.Sequential(*layers).to(dtype)


def loss(model, step, rank):
    x = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(x.to(next(model.parameters()).dtype)) - 1).square().mean()


def two_buckets(model):
    params = list(model.parameters())[::-1]
    return [params[:1], params[1:]]


# Each takes one rank's model, and returns the arguments of the step that belong to that rank.


def data_parallel_rank(model, r, N):
    return [two_buckets(model), ADAMW(model.parameters())]


def zero_rank(model, r, N):
    shards = zero.own_shards(two_buckets(model), r, N)
    return [two_buckets(model), shards, ADAMW(shards)]


def shampoo_rank(model, r, N):
    return [list(model.parameters()), {}]


def matrices(model):
    return [p for p in model.parameters() if p.dim() > 1]


def muon_rank(model, r, N):
    return [matrices(model), {}]


def shared_arguments(name, model, N):
    """Those that follow a rank's own, for the methods in which they never change."""
    params = list(model.parameters())
    return {
        "shampoo": (shampoo.BlockOrder(params, N, BLOCK), shampoo.Settings(**SHAMPOO)),
        "soap": (shampoo.BlockOrder(params, N, 2, "trailing"), soap.Settings(**SOAP)),
        "muon": (
            muon.assign_matrices([p.shape for p in matrices(model)], N),
            muon.Settings(lr=0.05),
        ),
    }.get(name, ())


def whole_rank(model, r, N):
    return [list(model.parameters()), ADAMW(model.parameters())]


PLAIN = {  # simulated, real, and a rank's arguments
    "data_parallel": (
        data_parallel.simulated_data_parallel_step,
        data_parallel.data_parallel_step,
        data_parallel_rank,
    ),
    "zero": (zero.simulated_sharded_step, zero.sharded_step, zero_rank),
    "shampoo": (shampoo.simulated_shampoo_step, shampoo.shampoo_step, shampoo_rank),
    "muon": (muon.simulated_muon_step, muon.muon_step, muon_rank),
    "soap": (soap.simulated_soap_step, soap.soap_step, shampoo_rank),
    "local_sgd": (local_sgd.simulated_local_sgd_step, local_sgd.local_sgd_step, whole_rank),
    "adacons": (adacons.simulated_adacons_step, adacons.adacons_step, whole_rank),
}
INNER = {"optimizer_class": torch.optim.AdamW, "lr": 0.05}
OPTIMIZERS = {
    "data_parallel": partial(data_parallel.DataParallelOptimizer, **INNER),
    "zero": partial(zero.Zero, **INNER),
    "shampoo": partial(shampoo.Shampoo, block_size=BLOCK, **SHAMPOO),
    "muon": lambda model: muon.Muon(
        model, 0.05, params=[{"params": matrices(model), "muon": True}]
    ),
    "soap": partial(soap.Soap, block_size=2, **SOAP),
    "local_sgd": partial(local_sgd.LocalSGD, schedule=H, **INNER),
    "adacons": partial(adacons.AdaCons, alpha_momentum=0.5, **INNER),
}
each_algorithm = pytest.mark.parametrize("name", PLAIN)


def state_of(arguments):
    last = arguments[-1]
    if isinstance(last, dict):
        return {place: s if torch.is_tensor(s) else vars(s) for place, s in last.items()}
    return last.state_dict()["state"]


def snapshot(model, state=None):
    return copy.deepcopy([model.state_dict(), state])


@one_thread()
def train_plain_twin(name, N, make, simulated):
    """By rank in this process: its weights and state at every step. And the trace."""
    ranks = range(N) if simulated else [dist.get_rank()]
    models = [make() for _ in ranks]
    by_rank = [PLAIN[name][2](model, r, N) for model, r in zip(models, ranks, strict=True)]
    own = list(zip(*by_rank, strict=True)) if simulated else by_rank[0]
    result, histories = [None] * N if simulated else None, [[] for _ in ranks]
    shared = shared_arguments(name, models[0], N)
    with Trace() as trace:
        for step in range(1, STEPS + 1):
            for model, r in zip(models, ranks, strict=True):
                model.zero_grad()
                loss(model, step, r).backward()
            rest = {
                "local_sgd": (step % H == 0,),
                "adacons": (result, 0.5),
            }.get(name, shared)
            result = PLAIN[name][0 if simulated else 1](*own, *rest)
            for history, model, arguments in zip(histories, models, by_rank, strict=True):
                history.append(snapshot(model, state_of(arguments)))
    return histories, trace


def train_optimizer(name, make):
    model, history = make(), []
    optimizer = OPTIMIZERS[name](model)
    with Trace() as trace:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            loss(model, step, dist.get_rank()).backward()
            optimizer.step()
            history.append(snapshot(model)[0])
    return history, trace


def assert_twins_are_identical(cluster, name, make):
    N = cluster.world_size
    simulated, trace = train_plain_twin(name, N, make, simulated=True)
    real, traces = zip(*cluster.run(train_plain_twin, name, N, make, False), strict=True)
    compare(simulated, [own for (own,) in real], levels=["rank", "step"]).check(identical=True)
    assert Trace.merge(traces) == trace
    assert not compare(simulated[0][0], simulated[0][-1])  # it has trained


@each_algorithm
@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_the_plain_twins_are_identical(ranks, name, world_size):
    assert_twins_are_identical(ranks(world_size), name, partial(net, torch.float32))


@each_algorithm
def test_a_rank_may_own_nothing(ranks, name):
    assert_twins_are_identical(ranks(4), name, partial(net, torch.float32, tiny=True))


@each_algorithm
@pytest.mark.parametrize("world_size", [1, 3])
def test_the_optimizer_takes_the_plain_twins_steps(ranks, name, world_size):
    make = partial(net, torch.float64)
    plain, _ = train_plain_twin(name, world_size, make, simulated=True)
    tuned = [history for history, _ in ranks(world_size).run(train_optimizer, name, make)]
    weights = [[weights for weights, _ in history] for history in plain]
    # These add in another order: in stacks of blocks or matrices, or for AdaCons tensor by tensor.
    tolerance = {"shampoo": 1e-6, "soap": 1e-6, "muon": 1e-12, "adacons": 1e-12}.get(name, 0)
    report = compare(weights, tuned, rtol=tolerance, atol=tolerance, levels=["rank", "step"])
    report.check(identical=not tolerance)


@each_algorithm
def test_a_step_sends_what_one_all_reduce_would(name):
    N, psi = 4, 4096
    _, trace = train_plain_twin(
        name,
        N,
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 512, False), nn.Linear(512, 2, False)),
        simulated=True,
    )
    all_reduces = STEPS // H if name == "local_sgd" else STEPS
    expected = all_reduces * 2 * (N - 1) * psi * 4
    assert expected <= trace.total_bytes <= 1.01 * expected


@pytest.mark.parametrize("name", sorted(PLAIN.keys() - {"local_sgd"}))  # which sends no gradient
def test_a_missing_gradient_is_explained(name):
    model = net(torch.float32)
    rest = (None,) if name == "adacons" else shared_arguments(name, model, 1)
    with pytest.raises(ValueError, match=r"has no gradient\. Run backward first"):
        PLAIN[name][1](*PLAIN[name][2](model, 0, 1), *rest)


@pytest.mark.parametrize(
    "twins",
    [
        (zero.simulated_zero2_step, zero.zero2_step),
        (zero.simulated_zero3_step, zero.zero3_step),
        (zero.simulated_step_in_nodes, zero.step_in_nodes),
        (local_sgd.simulated_two_level_step, local_sgd.two_level_step),
        (local_sgd.simulated_streaming_step, local_sgd.streaming_step),
        (compression.simulated_top_k_mean, compression.top_k_mean),
        (compression.simulated_quantized_mean, compression.quantized_mean),
        (compression.simulated_power_sgd_mean, compression.power_sgd_mean),
        *(entry[:2] for entry in PLAIN.values()),
    ],
    ids=lambda twins: twins[1].__name__,
)
def test_plain_twins_fit_a_screen_and_read_side_by_side(twins):
    def body(function):
        source = textwrap.dedent(inspect.getsource(function))
        docstring = ast.parse(source).body[0].body[0]
        return [line.strip() for line in source.splitlines()[docstring.end_lineno :]]

    def calls(lines, module):
        return re.findall(rf" {module}\.(\w+)", "\n".join(lines))

    simulated, real = map(body, twins)
    assert len(simulated) <= 30 and len(real) <= 30
    assert [s for s in simulated if s.startswith("#")] == [s for s in real if s.startswith("#")]
    assert calls(simulated, "simulated") == calls(real, "real") != []
