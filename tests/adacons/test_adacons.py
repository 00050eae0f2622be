import itertools
import time
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

from course_lib import compare
from course_lib.adacons import AdaCons, SimulatedAdaCons, compute_alphas, consensus
from course_lib.collectives import Trace
from course_lib.experiments import deep_linear
from course_lib.experiments.data.regression import Regression
from tests.support import reference, replay, replay_simulated

both_exchanges = pytest.mark.parametrize("exchange", ["one_pass", "two_pass"])
double = partial(torch.tensor, dtype=torch.float64)


def aggregates(ranks, grads, **settings):
    """From both twins, as [twin and rank][step][parameter]. SGD at lr 1 subtracts each of them."""
    params = [torch.zeros_like(double(g)) for g in grads[0][0]]
    settings |= {"optimizer_class": SGD, "lr": 1}
    real = ranks(len(grads[0])).run(replay, partial(AdaCons, **settings), params, grads)
    return [
        [
            [before - after for before, after in zip(*pair, strict=True)]
            for pair in itertools.pairwise([params, *history])
        ]
        for history in (
            *real,
            *replay_simulated(partial(SimulatedAdaCons, **settings), params, grads),
        )
    ]


@both_exchanges
def test_both_twins_meet_the_published_program(ranks, exchange):
    data = reference("adacons")
    expected = [[double(g) for g in step] for step in data["expected_aggregate"]]
    results = aggregates(
        ranks, data["grads"], exchange=exchange, **data["settings"] | {"unsort": "published"}
    )
    compare([expected] * 8, results, rtol=0, atol=1e-8).check()


@both_exchanges
@pytest.mark.parametrize("seed", range(5))
def test_inverse_follows_a_permutation_of_the_ranks(seed, exchange):
    generator = torch.Generator().manual_seed(seed)
    g, order = torch.randn(5, 7, generator=generator).double() + 1, torch.tensor([3, 0, 4, 1, 2])

    def run(rows, unsort):
        replicas = [nn.Linear(7, 1, bias=False).double() for _ in rows]
        optimizer = SimulatedAdaCons(replicas, SGD, 0.0, unsort, exchange)
        optimizer.backward([model(row).sum() for model, row in zip(replicas, rows, strict=True)])
        optimizer.aggregate()
        return optimizer.alphas, replicas[0].weight.grad

    (alphas, aggregate), permuted = run(g, "inverse"), run(g[order], "inverse")
    compare((alphas[order], aggregate), permuted).check()
    published = [run(g[[*some, 3, 4]], "published")[1] for some in itertools.permutations(range(3))]
    assert not compare(published[:1] * 6, published)


@pytest.mark.parametrize(("n", "agreeing"), [(2, 2), (3, 4), (4, 10)])
def test_how_often_the_unsorts_agree(n, agreeing):
    raws = map(double, itertools.permutations(range(1, n + 1)))
    assert (
        sum(torch.equal(compute_alphas(raw, unsort="published").handed_back, raw) for raw in raws)
        == agreeing
    )


def test_by_default_each_rank_gets_the_value_of_its_own_place():
    replicas, g = (
        [nn.Linear(2, 1, bias=False) for _ in range(3)],
        torch.tensor([[1.0, 0], [3, 1], [0, 1]]),
    )
    optimizer = SimulatedAdaCons(replicas, SGD)
    optimizer.backward([model(own).sum() for model, own in zip(replicas, g, strict=True)])
    optimizer.aggregate()
    assert torch.equal(optimizer.stages.handed_back, optimizer.stages.raw)
    assert not torch.equal(
        compute_alphas(optimizer.stages.raw, unsort="published").handed_back, optimizer.stages.raw
    )


def test_gradients_that_are_scaled_after_ddps_hook_has_summed_them(ranks):
    def job(wrap):
        model = wrap(build())
        optimizer = AdaCons(model, SGD, exchange="two_pass")
        loss(model, 0, dist.get_rank(), 0).backward()
        for p in model.parameters() if dist.get_rank() == 1 else ():
            p.grad.data *= 9
        optimizer.aggregate()
        return optimizer.alphas

    compare(ranks(3).run(job, lambda m: m), ranks(3).run(job, DistributedDataParallel)).check()


def test_conflict_makes_the_aggregate_large():
    assert consensus(double([[2, 0], [-1, 0.1]]))[0].norm() == pytest.approx(133, abs=1)


@both_exchanges
@pytest.mark.parametrize("rows", [[[0, 0]] * 3, [[1, 2], [-1, -2]]], ids=["zero", "opposite"])
def test_no_consensus_is_finite_and_warns_once(ranks, rows, exchange):
    def job():
        with warnings.catch_warnings(record=True, action="always") as caught:
            make = partial(AdaCons, optimizer_class=SGD, exchange=exchange)
            history = replay(make, [[1.0, 1.0]], [[[row] for row in rows]] * 3)
        return history[-1][0].tolist(), ["equal weights" in str(w.message) for w in caught]

    assert ranks(len(rows)).run(job) == [([1, 1], [True])] * len(rows)


def test_aggregate_runs_once_for_each_set_of_gradients():
    replicas = [nn.Linear(2, 1, bias=False) for _ in range(3)]
    optimizer = SimulatedAdaCons(replicas, SGD, alpha_momentum=0.5)
    assert optimizer.alphas is None

    def give(rows):
        for model, row in zip(replicas, rows, strict=True):
            model.weight.grad = torch.tensor([row])

    with Trace() as trace:
        give([[1.0, 0], [1, 1.0], [0, 3.0]])
        optimizer.aggregate()
        first = optimizer.stages
        optimizer.clip_grad_norm_(0.1)
        optimizer.aggregate()
        assert optimizer.stages is first
        give([[torch.inf, 0]] * 3)  # a step that the caller then skips
        optimizer.aggregate()
        give([[2.0, 0], [1, 1.0], [0, 3.0]])
        optimizer.aggregate()
        torch.nn.utils.clip_grad_norm_(replicas[0].parameters(), 0.1)
        optimizer.step()
    assert trace.operations.count("all_to_all") == 3
    compare((first.sorted + optimizer.stages.sorted) / 2, optimizer.stages.smoothed).check()


@pytest.mark.parametrize(("exchange", "passes"), [("one_pass", 1), ("two_pass", 2)])
def test_traffic(exchange, passes):
    replicas = [deep_linear(2, 128) for _ in range(4)]
    optimizer = SimulatedAdaCons(replicas, SGD, exchange=exchange)
    with Trace() as trace:
        optimizer.backward([model(torch.ones(128)).sum() for model in replicas])
        optimizer.step()
    all_reduce = 1.5 * sum(p.nbytes for p in replicas[0].parameters())
    assert trace.bytes_by_rank == [pytest.approx(passes * all_reduce, rel=1e-3)] * 4


def build():
    torch.manual_seed(0)
    convolve = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
    return nn.Sequential(convolve, nn.Flatten(), deep_linear(4, 16), nn.Tanh()).double()


def loss(model, step, rank, number):
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + number)
    return (model(torch.randn(3, 2, 3, 3, generator=generator).double()) - 1).square().mean()


@pytest.mark.parametrize("quiet", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize(
    ("options", "exchange"),
    [({}, None), ({"gradient_as_bucket_view": True, "find_unused_parameters": True}, "two_pass")],
)
def test_as_ddps_hook(ranks, quiet, options, exchange):
    settings = {"optimizer_class": SGD, "alpha_momentum": 0.5, "lr": 0.1, "momentum": 0.9}

    def job():
        model = DistributedDataParallel(build(), bucket_cap_mb=0.002, **options)
        optimizer, rank, early = AdaCons(model, exchange=exchange, **settings), dist.get_rank(), []
        for step in range(4):
            with Trace() as trace:
                for number in range(2):
                    time.sleep(0.02 * (rank == step))
                    with model.no_sync() if number in quiet else nullcontext():
                        loss(model, step, rank, number).backward()
            early.append(len(trace.events))
            with Trace() as trace:
                optimizer.step()
            optimizer.zero_grad()
            assert trace.operations.count("all_reduce") == (2 if 1 in quiet else 1)
        assert (early[-1] >= 3) == (len(quiet) < 2)  # several buckets, during backward
        return model.module.state_dict(), optimizer.alphas

    replicas = [build() for _ in range(3)]
    optimizer = SimulatedAdaCons(replicas, **settings)
    for step in range(4):
        for number in range(2):
            optimizer.backward([loss(model, step, r, number) for r, model in enumerate(replicas)])
        optimizer.step()
        optimizer.zero_grad()
    compare([(m.state_dict(), optimizer.alphas) for m in replicas], ranks(3).run(job)).check()


def test_a_ddp_model_takes_a_second_optimizer_and_averages_again_once_closed(ranks):
    def job():
        model, rank, seen = DistributedDataParallel(build()), dist.get_rank(), []
        for exchange in ("two_pass", "one_pass"):
            optimizer = AdaCons(model, SGD, exchange=exchange, lr=0)
            loss(model, 0, rank, 0).backward()
            optimizer.step()
            seen.append(model.module[0].bias.grad)
            optimizer.zero_grad()
        compare(*seen).check()
        optimizer.close()
        loss(model, 0, rank, 0).backward()
        with pytest.raises(ValueError, match=r"must include module\.2"):
            AdaCons(model, SGD, params=model.module[0].parameters())
        hooked = DistributedDataParallel(build())
        hooked.register_comm_hook(None, lambda state, bucket: None)
        with pytest.raises(ValueError, match="already has one"):
            AdaCons(hooked, SGD)
        return model.module[0].bias.grad

    plain = build()
    (sum(loss(plain, 0, rank, 0) for rank in range(3)) / 3).backward()
    compare([plain[0].bias.grad] * 3, ranks(3).run(job)).check()


def test_the_alphas_restart_on_another_number_of_ranks():
    def trained(n):
        replicas = [build() for _ in range(n)]
        optimizer = SimulatedAdaCons(replicas, SGD)
        optimizer.backward([loss(model, 0, r, 0) for r, model in enumerate(replicas)])
        optimizer.step()
        return optimizer

    saved, resumed = trained(3).state_dict(), trained(2)
    assert len(saved["smoothed_alphas"]) == 3
    with pytest.warns(UserWarning, match="for 3 ranks, so on 2 they start again"):
        resumed.load_state_dict(saved)
    assert resumed.state_dict()["smoothed_alphas"] is None


@pytest.mark.parametrize("unsort", ["published", "inverse"])
def test_the_regression_experiment_on_real_ranks(ranks, unsort):
    problem = Regression(4, batch=16, size=30)

    def job():
        model = nn.ParameterList([problem.start()])
        optimizer, (w,), losses = AdaCons(model, SGD, unsort=unsort), model, []
        for step in range(1, 11):
            for x in problem.inputs(step)[dist.get_rank()]:
                ((x @ w).square().mean() / 2).backward()
            optimizer.aggregate()
            optimizer.param_groups[0]["lr"] = (w.grad @ w / (w.grad @ w.grad)).item()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(problem.loss(w))
        return losses

    compare([problem.train(unsort, 10)] * 4, ranks(4).run(job)).check()


@pytest.mark.parametrize("wrong", [{"alpha_momentum": 1}, {"unsort": "no"}, {"exchange": "three"}])
def test_a_bad_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must"):
        AdaCons(build(), SGD, **wrong)


@pytest.mark.filterwarnings("ignore:The alphas add up", "ignore:torch.distributed is disabled")
def test_torchs_distributed_checkpoint_keeps_the_smoothed_alphas(ranks, tmp_path):
    def job():
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        def build():
            torch.manual_seed(0)
            model = torch.nn.Linear(3, 2)
            return model, AdaCons(model, torch.optim.Adam)

        def train(model, optimizer):
            for step in range(3):
                model(torch.full((3,), step + dist.get_rank() + 1.0)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            return model.state_dict(), optimizer.local_state(), sorted(optimizer.param_groups[0])

        first, second = build(), build()
        train(*first)
        checkpoint.save(
            dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path
        )
        loaded = dict(zip("mo", get_state_dict(*second), strict=True))
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
        return train(*first), train(*second)

    for never_stopped, resumed in ranks(3).run(job):
        compare(never_stopped, resumed).check(identical=True)
