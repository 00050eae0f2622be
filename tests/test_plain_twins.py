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

STEPS, H, BLOCK = 7, 3, 3
ADAMW = partial(torch.optim.AdamW, lr=0.05)
SHAMPOO = {"lr": 0.05, "start_preconditioning": 2, "precondition_frequency": 3}
OUTER = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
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


def matrices(model):
    return [p for p in model.parameters() if p.dim() > 1]


def vectors(model):
    return [p for p in model.parameters() if p.dim() < 2]


def blocks(tensors, size, fold):
    views = [(t.detach().view(shampoo.matrix_shape(t.shape, fold)), t.shape) for t in tensors]
    return [view[b.where] for view, shape in views for b in shampoo.tile(shape, size, fold)]


# Each takes one rank's model. It returns the arguments of the step that belong to that rank, with
# its state last, and then those that all ranks share.


def data_parallel_rank(model, r, N):
    return [two_buckets(model), ADAMW(model.parameters())], []


def zero_rank(model, r, N):
    shards = zero.own_shards(two_buckets(model), r, N)
    return [two_buckets(model), shards, ADAMW(shards)], []


def shampoo_rank(model, r, N):
    params = list(model.parameters())
    return [params, {}], [shampoo.BlockOrder(params, N, BLOCK), shampoo.Settings(**SHAMPOO)]


def soap_rank(model, r, N):
    params = list(model.parameters())
    return [params, {}], [shampoo.BlockOrder(params, N, 2, "trailing"), soap.Settings(**SOAP)]


def block_rank(params, size, fold, settings, N):
    """The blocks are views, so the gradients must be zeroed in place."""
    for p in params:
        p.grad = torch.zeros_like(p)
    W, G = blocks(params, size, fold), blocks([p.grad for p in params], size, fold)
    return [W, G, {}], [[i % N for i in range(len(W))], settings]


def shampoo_block_rank(model, r, N):
    return block_rank(list(model.parameters()), BLOCK, "leading", shampoo.Settings(**SHAMPOO), N)


def soap_block_rank(model, r, N):
    return block_rank(matrices(model), 2, "trailing", soap.Settings(**SOAP), N)


def muon_rank(model, r, N):
    owners = muon.assign_matrices([p.shape for p in matrices(model)], N)
    return [matrices(model), {}], [owners, muon.Settings(lr=0.05)]


def muon_adamw_rank(model, r, N):
    adamw = ADAMW(vectors(model), betas=(0.9, 0.95), weight_decay=0.1)
    return [matrices(model), vectors(model), adamw, {}], muon_rank(model, r, N)[1]


def whole_rank(model, r, N):
    return [list(model.parameters()), ADAMW(model.parameters())], []


def diloco_rank(model, r, N):
    start = zero.flatten(list(model.parameters()))
    return [list(model.parameters()), ADAMW(model.parameters()), start, OUTER([start])], []


def make_muon(model, with_adamw=False):
    rest = [{"params": vectors(model)}] if with_adamw else []
    return muon.Muon(model, 0.05, params=[{"params": matrices(model), "muon": True}, *rest])


INNER = {"optimizer_class": torch.optim.AdamW, "lr": 0.05}
SHAMPOO_CLASS = partial(shampoo.Shampoo, block_size=BLOCK, **SHAMPOO)
SOAP_CLASS = partial(soap.Soap, block_size=2, **SOAP)
LOCAL_SGD = partial(local_sgd.LocalSGD, schedule=H, **INNER)
ADACONS = partial(adacons.AdaCons, alpha_momentum=0.5, **INNER)
# By the real twin's name: its package, a rank's arguments, the optimizer, and how far that may
# differ, because it adds in another order: in stacks of blocks or matrices, or tensor by tensor.
PLAIN = {
    "data_parallel_step": (
        data_parallel,
        data_parallel_rank,
        partial(data_parallel.DataParallelOptimizer, **INNER),
        0,
    ),
    "sharded_step": (zero, zero_rank, partial(zero.Zero, **INNER), 0),
    "shampoo_block_step": (shampoo, shampoo_block_rank, SHAMPOO_CLASS, 1e-6),
    "shampoo_step": (shampoo, shampoo_rank, SHAMPOO_CLASS, 1e-6),
    "muon_adamw_step": (muon, muon_adamw_rank, partial(make_muon, with_adamw=True), 1e-12),
    "muon_step": (muon, muon_rank, make_muon, 1e-12),
    "soap_block_step": (soap, soap_block_rank, lambda m: SOAP_CLASS(m, params=matrices(m)), 1e-6),
    "soap_step": (soap, soap_rank, SOAP_CLASS, 1e-6),
    "local_sgd_step": (local_sgd, whole_rank, LOCAL_SGD, 0),
    "diloco_step": (local_sgd, diloco_rank, partial(LOCAL_SGD, outer=OUTER), 0),
    "two_pass_step": (adacons, whole_rank, partial(ADACONS, exchange="two_pass"), 1e-12),
    "adacons_step": (adacons, whole_rank, ADACONS, 1e-12),
}
each_algorithm = pytest.mark.parametrize("name", PLAIN)


def twins_of(package, name):
    return getattr(package, f"simulated_{name}"), getattr(package, name)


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
    package, arguments_of, _, _ = PLAIN[name]
    twin = twins_of(package, name)[0 if simulated else 1]
    by_rank, shared = zip(*map(arguments_of, models, ranks, [N] * len(ranks)), strict=True)
    own = list(zip(*by_rank, strict=True)) if simulated else by_rank[0]
    result, histories = [None] * N if simulated else None, [[] for _ in ranks]
    with Trace() as trace:
        for step in range(1, STEPS + 1):
            for model, r in zip(models, ranks, strict=True):
                model.zero_grad(set_to_none=False)
                loss(model, step, r).backward()
            rest = {local_sgd: [step % H == 0], adacons: [result, 0.5]}.get(package, shared[0])
            result = twin(*own, *rest)
            for history, model, arguments in zip(histories, models, by_rank, strict=True):
                history.append(snapshot(model, state_of(arguments)))
    return histories, trace


def train_optimizer(name, make):
    model, history = make(), []
    optimizer = PLAIN[name][2](model)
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
@pytest.mark.parametrize(
    "world_size", [1, 3, *(pytest.param(N, marks=pytest.mark.exhaustive) for N in (2, 4, 8))]
)
def test_the_plain_twins_are_identical(ranks, name, world_size):
    assert_twins_are_identical(ranks(world_size), name, partial(net, torch.float32))


@each_algorithm
def test_a_rank_may_own_nothing(ranks, name):
    assert_twins_are_identical(ranks(4), name, partial(net, torch.float32, tiny=True))


@each_algorithm
def test_the_optimizer_takes_the_plain_twins_steps(ranks, name):
    make, world_size = partial(net, torch.float64), 3
    plain, _ = train_plain_twin(name, world_size, make, simulated=True)
    tuned = [history for history, _ in ranks(world_size).run(train_optimizer, name, make)]
    weights = [[weights for weights, _ in history] for history in plain]
    tolerance = PLAIN[name][3]
    report = compare(weights, tuned, rtol=tolerance, atol=tolerance, levels=["rank", "step"])
    report.check(identical=not tolerance)


@each_algorithm
def test_a_step_sends_what_one_all_reduce_would(name):
    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Linear(8, 4, False))

    N, package = 4, PLAIN[name][0]
    stepped = matrices(make()) if name in ("muon_step", "soap_block_step") else make().parameters()
    all_reduces = STEPS // H if package is local_sgd else STEPS * (1 + (name == "two_pass_step"))
    expected = all_reduces * 2 * (N - 1) * sum(p.nbytes for p in stepped)
    small = STEPS * 2 * (N - 1) * 2 * N * 8 if package is adacons else 0  # 2N sums in float64
    assert expected <= train_plain_twin(name, N, make, True)[1].total_bytes <= expected + small


@pytest.mark.parametrize(  # local SGD sends no gradient, and a block's is an argument
    "name", [name for name in PLAIN if PLAIN[name][0] is not local_sgd and "block" not in name]
)
def test_a_missing_gradient_is_explained(name):
    package, arguments_of, _, _ = PLAIN[name]
    own, shared = arguments_of(net(torch.float32), 0, 1)
    with pytest.raises(ValueError, match=r"has no gradient\. Run backward first"):
        getattr(package, name)(*own, *([None] if package is adacons else shared))


def test_stage_3_runs_each_layer_once_and_holds_one_whole():
    layers, used = [nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4)], []

    def before_forward(layer, _):
        assert [weight.untyped_storage().nbytes() for weight in used] == [0] * len(used)
        used.append(layer.weight)

    shards = zero.own_shards([list(layer.parameters()) for layer in layers], 0, 1)
    nn.Sequential(*layers)(torch.arange(5)).square().sum().backward()
    for layer in layers:
        layer.register_forward_pre_hook(before_forward)
    zero.zero3_step(layers, shards, ADAMW(shards), torch.arange(5), lambda y: y.square().sum())
    assert len(used) == 3
    expected = [zero.flatten([p.grad for p in layer.parameters()]) for layer in layers]
    compare(expected, [shard.grad for shard in shards]).check(identical=True)


@pytest.mark.parametrize(
    "twins",
    [
        *(twins_of(zero, name) for name in ("zero2_step", "zero3_step", "step_in_nodes")),
        *(twins_of(local_sgd, name) for name in ("two_level_step", "streaming_step")),
        *(twins_of(compression, f"{name}_mean") for name in ("top_k", "quantized", "power_sgd")),
        *(twins_of(entry[0], name) for name, entry in PLAIN.items()),
    ],
    ids=lambda twins: twins[1].__name__,
)
def test_plain_twins_fit_a_screen_and_read_side_by_side(twins):
    def body(function):
        source = textwrap.dedent(inspect.getsource(function))
        docstring = ast.parse(source).body[0].body[0]
        return [line.strip() for line in source.splitlines()[docstring.end_lineno :]]

    def calls(lines, module):
        return re.findall(rf"[ (]{module}\.(\w+)", "\n".join(lines))

    simulated, real = map(body, twins)
    assert len(simulated) <= 30 and len(real) <= 30
    assert [s for s in simulated if s.startswith("#")] == [s for s in real if s.startswith("#")]
    assert calls(simulated, "simulated") == calls(real, "real") != []
