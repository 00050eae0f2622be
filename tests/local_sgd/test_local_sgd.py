import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.optim import SGD, Adam

from course_lib import compare
from course_lib.collectives import Trace
from course_lib.experiments import by_step, digits_conv, digits_mlp, train_plain, train_simulated
from course_lib.local_sgd import LocalSGD, QuadraticRule, SimulatedLocalSGD
from tests.optimizers.checkpoints.test_state_dicts import resume, save_after, through_a_file
from tests.optimizers.kinds import KINDS
from tests.optimizers.scenarios import layers, net
from tests.optimizers.worlds import play, play_real, public
from tests.support import reference, replay, replay_simulated


def test_both_twins_meet_the_published_program(ranks):
    data, built = reference("local_sgd"), []
    settings = {"optimizer_class": SGD, "schedule": QuadraticRule(**data["rule"])}
    settings |= {"momentum": data["sgd_momentum"], "average_state": data["average_state"]}
    task = data["params"], data["grads"], data["lrs"]

    def run(replay, kind):
        history = replay(lambda m: built.append(kind(m, **settings)) or built[-1], *task)
        assert built[-1].sync_steps == data["expected_sync_steps"]
        return history

    expected = [
        [
            [torch.tensor(p, dtype=torch.float64) for p in step[r]]
            for step in data["expected_params"]
        ]
        for r in range(3)
    ]
    compare(expected, ranks(3).run(run, replay, LocalSGD), rtol=0, atol=1e-8).check()
    compare(expected, run(replay_simulated, SimulatedLocalSGD), rtol=0, atol=1e-8).check()


def test_a_constant_h_is_pytorchs_periodic_averager(ranks):
    workload = digits_mlp(hidden=8, dtype=torch.float64)

    def job():
        model, history = workload.model(), []
        # Its steps count from 0, and it first averages at warmup_steps.
        optimizer, averager = Adam(model.parameters()), PeriodicModelAverager(3, warmup_steps=2)
        for step in range(1, 11):
            workload.loss(model, workload.batch(step, dist.get_rank(), 4)).backward()
            optimizer.step()
            averager.average_parameters(model.parameters())
            optimizer.zero_grad()
            history.append(copy.deepcopy(model.state_dict()))
        return history

    runs = train_simulated(workload, lambda m: SimulatedLocalSGD(m, Adam, 3), 4, range(1, 11))
    compare(ranks(4).run(job), [[state["model"] for state in run.states] for run in runs]).check()


@pytest.mark.parametrize(("inner", "same"), [(partial(SGD, momentum=0.9), True), (Adam, False)])
def test_h_of_1_is_data_parallel_only_for_a_linear_optimizer(inner, same):
    workload, kind = digits_mlp(hidden=8, dtype=torch.float64), getattr(inner, "func", inner)
    keywords = getattr(inner, "keywords", {})
    runs = train_simulated(workload, lambda m: SimulatedLocalSGD(m, kind, 1, **keywords), 3, [1, 2])
    plain = train_plain(workload, inner, 3, [1, 2])
    assert bool(compare(plain.states[-1]["model"], runs[0].states[-1]["model"])) == same


def test_outer_sgd_at_lr_1_is_plain_averaging():
    def models(outer):
        make = partial(SimulatedLocalSGD, optimizer_class=Adam, outer=outer)
        runs = train_simulated(digits_mlp(hidden=8, dtype=torch.float64), make, 3, range(1, 10))
        return [[state["model"] for state in step] for step in by_step(runs)]

    compare(models(None), models(partial(SGD, lr=1))).check()


def test_nothing_is_sent_between_syncs_and_buffers_are_left_alone(ranks):
    workload = digits_conv(channels=2)

    def job():
        model, log = workload.model(), []
        optimizer = LocalSGD(model, Adam, 3, ["exp_avg", "exp_avg_sq"], start_step=10)
        assert (optimizer.h, optimizer.steps_done, optimizer.just_synced) == (3, 10, False)
        model[2].num_batches_tracked += dist.get_rank()
        for step in range(4):
            with Trace() as trace:
                workload.loss(model, workload.batch(step, dist.get_rank(), 3)).backward()
                optimizer.clip_grad_norm_(1.0)
                optimizer.step()
            log.append((trace.operations, *copy.deepcopy(list(model.buffers()))))
        for _ in range(2):
            optimizer.synchronize()
        assert optimizer.sync_steps == [13, 14] and optimizer.just_synced
        return log

    first, second, _ = ranks(3).run(job)
    assert [entry[0] for entry in first] == [[], [], ["all_reduce", "broadcast"], []]
    assert [bool(compare(a, b)) for a, b in zip(first, second, strict=True)] == [0, 0, 1, 0]
    assert second[2][-1] == 3


def test_state_that_only_one_rank_has_averages_with_zeros(ranks):
    def scenario(world):
        optimizer = world.build(layers(3)).optimize(average_state=["exp_avg", "exp_avg_sq"])
        world.train(range(2), forward=lambda m, x, rank: m[1](m[0](x)) if rank == 1 else m[0](x))
        world.note([own["state"] for own in world.each(optimizer.local_state())])
        world.train(range(2), forward=lambda model, x, rank: model[1](x))  # Adam can use it

    logs, _ = play_real(ranks(3), scenario, KINDS["diloco"])
    compare(play(scenario, KINDS["diloco"], "simulated", 3)[0], logs).check(identical=True)
    states = [log[2] for log in public(logs)]
    assert all(sorted(state) == [0, 1, 2, 3] for state in states)
    assert [state[2]["step"].item() for state in states] == [0, 2, 0]
    compare([states[1][2]["exp_avg"]] * 3, [state[2]["exp_avg"] for state in states]).check(True)


@pytest.mark.parametrize("name", ["local sgd", "diloco"])
def test_mid_round_on_another_number_of_ranks_is_refused(name):
    saved = play(save_after(3), KINDS[name], "simulated", 3)[0][0][3]["public"]
    with pytest.raises(ValueError, match=r"mid-round.*synchronize"):
        play(resume(saved, 3), KINDS[name], "simulated", 2)
    other = KINDS["diloco" if name == "local sgd" else "local sgd"]
    with pytest.raises(ValueError, match="outer optimizer"):
        play(resume(saved, 3), other, "simulated", 3)


def test_resuming_keeps_the_rounds_length_although_the_rate_has_moved():
    def train(optimizer, steps):
        for t in steps:
            optimizer.param_groups[0]["lr"] = 1 / (1 + t)
            optimizer.step()
        return optimizer

    def build():
        return LocalSGD(net(), SGD, QuadraticRule(1.5, 40, power=1))

    resumed = build()
    resumed.load_state_dict(train(build(), range(6)).state_dict())
    assert train(resumed, range(6, 40)).sync_steps == [1, 4, 11, 29, 40]


def test_a_plain_checkpoint_loads_with_a_warning_and_the_reverse_without():
    model = net()
    plain = Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    plain.step()
    optimizer = LocalSGD(model, Adam, 2, start_step=7)
    with pytest.warns(UserWarning, match="new round starts from step 7"):
        optimizer.load_state_dict(plain.state_dict())
    compare(plain.state_dict()["state"], optimizer.local_state()["state"]).check(identical=True)
    optimizer.step()
    plain.load_state_dict(optimizer.state_dict())
    assert plain.state[model[0].bias]["step"] == 2 and optimizer.sync_steps == []


def test_ranks_that_disagree_about_h_are_told(ranks):
    def job():
        optimizer = LocalSGD(net(), SGD, lambda t, lr: 2 + dist.get_rank() % 2)
        with pytest.raises(RuntimeError, match=r"different numbers of steps: \[2, 3, 2\]"):
            for _ in range(3):
                optimizer.step()

    ranks(3).run(job)


class Adaptive(SGD):
    """It keeps a running estimate in its group, as Prodigy and D-Adaptation do."""

    def step(self):
        for group in self.param_groups:
            size = sum(p.grad.square().sum().item() for p in group["params"])
            group["estimate"] = 0.5 * group.get("estimate", 0) + size
            for p in group["params"]:
                p.grad /= 1 + group["estimate"]
        super().step()


def test_each_simulated_rank_keeps_its_own_groups_and_a_checkpoint_has_them(ranks):
    def scenario(world, stop):
        optimizer = world.build(net).optimize(optimizer_class=Adaptive, lr=torch.tensor(0.05))
        world.train(range(3))
        if stop:
            saved = through_a_file(optimizer.state_dict(all_ranks=True))
            world.build(net).optimize(optimizer_class=Adaptive).load_state_dict(saved)
        for number in range(3, 6):
            world.optimizer.param_groups[0]["lr"].fill_(0.1 / number)  # as a scheduler does
            world.train([number])

    kind = KINDS["local sgd"]
    real, _ = play_real(ranks(3), partial(scenario, stop=False), kind)
    for stop in (False, True):
        compare(play(partial(scenario, stop=stop), kind, "simulated", 3)[0], real).check(True)


def test_a_schedule_with_state_gives_both_twins_the_same_rounds(ranks):
    def sync_steps(twin, model):
        lengths = iter([1, 2, 3, 4])
        optimizer = twin(model, SGD, lambda steps_done, lr: next(lengths))
        for _ in range(10):
            optimizer.step()
        return optimizer.sync_steps

    assert sync_steps(SimulatedLocalSGD, [net() for _ in range(3)]) == [1, 3, 6, 10]
    assert ranks(3).run(sync_steps, LocalSGD, net()) == [[1, 3, 6, 10]] * 3


def test_simulated_ranks_that_disagree_about_h_are_told():
    class OwnRate(SGD):
        def step(self):
            self.param_groups[0]["lr"] = self.param_groups[0]["params"][0].grad.item()

    replicas = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    optimizer = SimulatedLocalSGD(replicas, OwnRate, lambda steps_done, lr: int(lr), lr=1)
    for rank, replica in enumerate(replicas):
        replica.weight.grad = torch.full((1, 1), rank + 1.0)
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"different numbers of steps.*\[1, 2\]"):
        optimizer.step()


def test_a_bfloat16_model_is_averaged_without_losing_bits():
    replicas = [nn.Linear(50, 50).bfloat16() for _ in range(7)]
    optimizer, before = SimulatedLocalSGD(replicas, SGD, 1), replicas[0].weight.clone()
    optimizer.step()
    assert torch.equal(before, replicas[6].weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"average_state": ["momentum"]}, "'momentum'.*Adam is: exp_avg, exp_avg_sq, step"),
        ({"schedule": 0}, "schedule"),
        ({"schedule": 2.5}, "schedule"),
        ({"start_step": -1}, "start_step"),
        ({"outer": SGD(net().parameters())}, "outer must build"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LocalSGD(net(), Adam, **settings)
