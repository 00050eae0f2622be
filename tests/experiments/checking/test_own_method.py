from functools import partial

import pytest
import torch

from course_lib.cluster import RankError
from course_lib.collectives import real, simulated
from course_lib.experiments import digits_mlp
from course_lib.experiments.checking.own_method import try_method


@pytest.mark.parametrize(
    ("twin", "message"),
    [
        (real.all_reduce, None),
        (lambda g: real.all_reduce(g) / 3, "step 1 › rank 0"),
        (lambda g: real.all_reduce(real.send_right(g) * 0 + g), "send different things"),
        (lambda g: torch.distributed.all_reduce(g) or g, "So use real.all_reduce"),
    ],
)
def test_a_method_of_ones_own_is_held_to_its_twin(ranks, twin, message):
    attempt = partial(try_method, simulated.all_reduce, twin, ranks(3), digits_mlp(hidden=4), 3)
    if message:
        with pytest.raises(AssertionError, match=message):
            attempt()
    else:
        assert attempt().trace.operations == ["all_reduce"] * 3


def test_twins_that_both_forget_to_communicate_match_but_their_ranks_do_not_agree(ranks):
    rest = ranks(3), digits_mlp(hidden=4), 3
    assert try_method(simulated.all_reduce, real.all_reduce, *rest).ranks_agree
    assert not try_method(lambda g: g, lambda g: g, *rest).ranks_agree
    with pytest.raises(ValueError, match="a list of 3 directions"):
        try_method(lambda g: g[0], lambda g: g, *rest)


@pytest.fixture
def attempt(ranks):
    return partial(try_method, cluster=ranks(3), workload=digits_mlp(hidden=4), steps=3)


def test_each_rank_has_fresh_state_in_each_trial_and_knows_the_shapes(attempt):
    def signs_with_error_feedback(g, state, shapes):
        assert [tuple(shape) for shape in shapes[:2]] == [(4, 64), (4,)]
        x = g + state.get("error", 0)
        parts = x.split([shape.numel() for shape in shapes])
        sent = torch.cat([part.sign() * part.abs().mean() for part in parts])
        state["error"] = x - sent
        return sent

    def simulated_twin(g, state=None, shapes=None):
        pairs = zip(g, state, strict=True)
        return simulated.all_reduce([signs_with_error_feedback(*pair, shapes) for pair in pairs])

    def real_twin(g, shapes, state):
        return real.all_reduce(signs_with_error_feedback(g, state, shapes))

    first, second = (attempt(simulated_twin, real_twin) for _ in range(2))
    assert first.losses == second.losses and first.ranks_agree
    forgetful = attempt(
        lambda g, shapes: simulated_twin(g, [{}, {}, {}], shapes),
        lambda g, shapes: real_twin(g, shapes, {}),
    )
    assert forgetful.losses[0] == first.losses[0] and forgetful.losses[1] != first.losses[1]


def test_twins_that_keep_momentum_in_a_variable_start_afresh_too(attempt):
    kept = {"momentum": 0}

    def simulated_twin(g):
        kept["momentum"] = 0.9 * kept["momentum"] + simulated.all_reduce(g)[0]
        return [kept["momentum"]] * len(g)

    def real_twin(g):
        kept["momentum"] = 0.9 * kept["momentum"] + real.all_reduce(g)
        return kept["momentum"]

    assert attempt(simulated_twin, real_twin).losses == attempt(simulated_twin, real_twin).losses


def test_a_simulated_twin_may_use_the_cluster_and_a_real_one_be_built_in(attempt, ranks):
    cluster = ranks(3)
    assert attempt(lambda g: [g[r].sign() for r in range(cluster.world_size)], torch.sign).match


@pytest.mark.parametrize(
    ("twins", "error", "message"),
    [
        ((lambda g: None, torch.sign), ValueError, "simulated twin returned None"),
        ((lambda g: g, lambda g: None), RankError, "real twin returned None"),
        ((lambda g: [x / x for x in g], torch.sign), ValueError, "step 1, the simulated.*0 by 0"),
        ((lambda g: g, lambda g: g / g), RankError, "real twin's direction on rank 0 has NaN"),
        ((lambda g: [x * 1e30 for x in g], torch.sign), ValueError, "lr too high"),
    ],
)
def test_nan_and_a_missing_return_are_named(attempt, twins, error, message):
    with pytest.raises(error, match=message):
        attempt(*twins)
