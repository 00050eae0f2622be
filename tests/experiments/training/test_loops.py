import warnings
from functools import partial

import pytest
import torch

from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.experiments import digits_mlp, train_plain, train_real, train_simulated
from course_lib.experiments.training import loops

ADAM = {"optimizer_class": torch.optim.Adam}
LOOPS = {
    "simulated": partial(
        train_simulated,
        make_optimizer=partial(SimulatedDataParallelOptimizer, **ADAM),
        world_size=4,
    ),
    "real": partial(train_real, make_optimizer=partial(DataParallelOptimizer, **ADAM)),
    "plain": partial(train_plain, make_optimizer=torch.optim.Adam, world_size=4),
}
each_loop = pytest.mark.parametrize("train", LOOPS.values(), ids=LOOPS)


@each_loop
def test_a_long_run_is_warned_after_its_first_step(train):
    workload, steps_seen = digits_mlp(hidden=256), []  # 1 MB a rank and step

    class Steps(list):
        def __iter__(self):
            return (steps_seen.append(step) or step for step in super().__iter__())

    for steps in (2000, Steps(range(1, 2001))):
        refuse = warnings.catch_warnings(action="error", category=UserWarning)
        with refuse, pytest.raises(UserWarning, match=r"2,000 steps take \d\.\d GB.*keep_states"):
            train(workload, steps=steps)
    assert steps_seen == [1]


@each_loop
def test_steps_of_unknown_number_are_warned_once_at_the_callers_line(train, monkeypatch):
    monkeypatch.setattr(loops, "MANY_BYTES", 300_000)  # a rank keeps about 100,000 a step
    with pytest.warns(loops.KeptStatesWarning) as caught:
        train(digits_mlp(), steps=iter(range(1, 10)))
    assert [warning.filename for warning in caught] == [__file__]


@each_loop
@pytest.mark.filterwarnings("error")
def test_a_short_run_or_one_that_keeps_nothing_is_not_warned(train, monkeypatch):
    train(digits_mlp(hidden=256), steps=3)
    monkeypatch.setattr(loops, "MANY_BYTES", 0)
    run = train(digits_mlp(), steps=3, keep_states=False)
    run = run[0] if isinstance(run, list) else run
    assert run.states == [] and len(run.losses) == 3


def test_rank_0_counts_for_all_the_real_ranks(ranks):
    def job():
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch.setattr(loops, "MANY_BYTES", 100_000)
            train_real(digits_mlp(), partial(DataParallelOptimizer, **ADAM), [1])
        return sum("keep_states" in str(warning.message) for warning in caught)

    assert ranks(2).run(job) == [1, 0]
