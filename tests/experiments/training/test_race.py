"""A race's curves, and the timer. No test here asserts a time."""

from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

from course_lib import compare
from course_lib.adacons import MeanOfNormalized
from course_lib.cluster import RankError
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.experiments import (
    Race,
    by_step,
    digits_mlp,
    take_turns,
    train_plain,
    train_real,
    train_simulated,
)
from course_lib.experiments.training import timing
from course_lib.local_sgd import LocalSGD
from course_lib.optimizers import RealOptimizer, SimulatedOptimizer
from course_lib.zero import Zero

DIGITS = digits_mlp(hidden=8, dtype=torch.float64)
SGD = {"optimizer_class": torch.optim.SGD, "lr": 0.5}
MEAN = partial(DataParallelOptimizer, **SGD)


def test_a_race_trains_as_one_process_does_and_counts_its_bytes():
    racers = {
        "mean": MEAN,
        "zero": partial(Zero, overlap=True, **SGD),
        "local": partial(LocalSGD, schedule=4, **SGD),
    }
    race = Race(DIGITS, racers, 3, steps=7, clip=0.1, turns=3, link="Ethernet").run()

    model, losses = DIGITS.model(), []
    for step in range(1, 8):
        x, y = map(torch.cat, zip(*(DIGITS.batch(step, r, 3) for r in range(3)), strict=True))
        DIGITS.loss(model, (x, y)).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        torch.optim.SGD(model.parameters(), lr=0.5 * (1 - (step - 1) / 7)).step()
        model.zero_grad()
        losses.append(DIGITS.held_out_loss(model))
    for name in ("mean", "zero"):
        assert [point.step for point in race.curves[name]] == [3, 5, 7]
        compare(losses[2::2], [point.loss for point in race.curves[name]]).check()
        compare(model.state_dict(), race.models[name].state_dict()).check()

    all_reduce = 2 * 2 / 3 * sum(p.nbytes for p in model.parameters())
    assert race.curves["mean"][-1].sent == pytest.approx(7 * all_reduce, rel=0.01)
    syncs = [round(point.sent / all_reduce) for point in race.curves["local"]]
    assert syncs == [0, 1, 2]  # the race's end cuts the second round short
    assert race.peaks == dict.fromkeys(racers, 0.5)


def test_a_racer_leaves_at_the_goal():
    plain = train_plain(DIGITS, partial(torch.optim.SGD, lr=0.5), 2, range(1, 7))
    goal = min(plain.losses[:5]) + 1e-6
    needed = 1 + plain.losses.index(min(plain.losses[:5]))
    racers = {"quick": MEAN, "still": partial(MEAN, lr=0)}
    race = Race(DIGITS, racers, 2, 6, decay="constant", stop_at=goal).run()
    assert race.reached("quick", goal) == race.curves["quick"][-1]
    assert [len(curve) for curve in race.curves.values()] == [needed, 6]
    assert race.reached("still", goal) is None and list(race.models) == ["still"]
    with pytest.raises(ValueError, match=r"No racer called 'slow'.*'quick', 'still'"):
        race.reached("slow", goal)


@pytest.mark.parametrize(
    ("racer", "message"),
    [
        (lambda model: torch.optim.SGD(model.parameters()), "This one built a SGD"),
        (partial(MEAN, learning_rate=1), "learning_rate"),
    ],
)
def test_a_racer_that_fails_is_named_and_leaves_no_rank(racer, message):
    Race(DIGITS, {"good": MEAN}, 1, 1).run()  # so that the shared launcher is there already
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(RankError, match=rf"(?s){message}.*the racer 'bad'"):
        Race(DIGITS, {"good": MEAN, "bad": racer}, 2, 3).run()
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"racers": {}}, "at least one entry"),
        ({"racers": {"a": 0.1}}, "'a' has a float"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"warmup_steps": 5}, "more than its 5 steps of warm-up"),
        ({"decay": "fast"}, "decay must be one of"),
    ],
)
def test_bad_settings_are_refused_before_any_rank_starts(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(Race(DIGITS, {"mean": MEAN}, 2, 5), **settings)


def test_take_turns_gives_the_slowest_ranks_median_of_the_timed_calls(ranks):
    def job():
        from unittest import mock

        now, costs = [0], iter([100, 1, 3, 100, 50, 50, 100, 4, 4])  # each turn begins untimed

        def spend(amount):
            now[0] += amount * (1 + dist.get_rank())

        work = {"a": lambda: spend(next(costs)), "b": lambda: spend(7)}
        with mock.patch.object(timing, "clock", lambda device: now[0]):
            return take_turns(work)

    assert ranks(2).run(job) == [{"a": 8, "b": 14}] * 2


def test_the_mean_of_normalized_gradients(ranks):
    parts = {"rule": torch.optim.SGD, "exchange": MeanOfNormalized(), "lr": 1}
    simulated = train_simulated(DIGITS, partial(SimulatedOptimizer, **parts), 3, range(1, 4))
    real = ranks(3).run(train_real, DIGITS, partial(RealOptimizer, **parts), range(1, 4))
    compare(by_step(simulated), by_step(real)).check(identical=True)

    model, flat = DIGITS.model(), torch.nn.utils.parameters_to_vector
    losses = [DIGITS.loss(model, DIGITS.batch(1, r, 3)) for r in range(3)]
    g = [flat(torch.autograd.grad(loss, [*model.parameters()])) for loss in losses]
    expected = flat(model.parameters()) - sum(own / own.norm() for own in g) / 3
    compare(expected, flat(real[0].states[0]["model"].values()), atol=1e-7).check()
