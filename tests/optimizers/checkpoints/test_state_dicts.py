import copy
import io

import pytest
import torch
from torch import nn

from course_lib import compare
from tests.optimizers.scenarios import Scale, net
from tests.optimizers.worlds import World, play, play_real, public


def build():
    model = nn.Sequential(net(), Scale())
    model[0][0].bias.requires_grad_(False)
    return model


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def save_after(steps):
    def scenario(world):
        world.build(build).optimize()
        world.optimizer.param_groups[0]["lr"] *= 0.5
        world.train(range(steps))
        saved = world.weights()[0], world.optimizer.state_dict(all_ranks=True)
        world.note([through_a_file(saved)] * len(world.ranks))
        world.train(range(steps, steps + 4))

    return scenario


def resume(saved, steps):
    def scenario(world):
        for model in world.build(build).models:
            model.load_state_dict(saved[0])
        world.optimize().load_state_dict(saved[1])
        world.train(range(steps, steps + 4))

    return scenario


@pytest.mark.parametrize("steps", [0, 3, 4])
def test_resuming_gives_the_same_bits_as_never_stopping(ranks, kind, steps):
    logs, _ = play_real(ranks(3), save_after(steps), kind)
    saved, rest = logs[0][steps]["public"], [log[steps + 1 :] for log in logs]
    untouched = copy.deepcopy(saved)
    compare(rest, play_real(ranks(3), resume(saved, steps), kind)[0]).check(identical=True)
    compare(rest, play(resume(saved, steps), kind, "simulated", 3)[0]).check(identical=True)
    compare(untouched, saved).check(identical=True)
    simulated, _ = play(save_after(steps), kind, "simulated", 3)
    for log in (*logs, *simulated):
        compare(saved[1], log[steps]["public"][1]).check(identical=True)


@pytest.mark.filterwarnings("ignore:.*ranks")
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_resuming_on_another_number_of_ranks(ranks, kind, world_size):
    if kind.depends_on_chunks:
        pytest.skip("each owner rounds its own chunk; tests/compression checks the residuals")

    def same_batch_everywhere(scenario):
        def run(world):
            world.batch = lambda rank, *args: World.batch(world, 0, *args)
            scenario(world)

        return run

    (log, *_), _ = play(same_batch_everywhere(save_after(4)), kind, "simulated", 3)
    resumed = same_batch_everywhere(resume(log[4]["public"], 4))
    for own in play_real(ranks(world_size), resumed, kind)[0]:
        compare([e["public"] for e in log[5:]], [e["public"] for e in own]).check()


def test_state_that_was_loaded_for_a_frozen_layer_is_used_once_it_is_unfrozen(ranks, kind):
    def scenario(world, frozen):
        for model in world.build(build).models:
            model.load_state_dict(saved[0])
            model[0][2].requires_grad_(not frozen)
        world.optimize().load_state_dict(saved[1])
        for model in world.models:
            model[0][2].requires_grad_(True)
        world.train(range(4, 8))
        world.note([world.optimizer.state_dict(all_ranks=True)] * len(world.ranks))

    saved = play(save_after(4), kind, "simulated", 3)[0][0][4]["public"]
    expected, _ = play(lambda world: scenario(world, False), kind, "simulated", 3)
    real, _ = play_real(ranks(3), lambda world: scenario(world, True), kind)
    compare(public(expected), public(real)).check()


def test_an_optimizer_that_has_gained_a_group_resumes_in_one_that_was_built_with_it(kind):
    def groups(model):
        return [{"params": list(model[2:].parameters())}, {"params": list(model[0].parameters())}]

    grown, built = (World(kind, "simulated", 3).build(net) for _ in range(2))
    grown.optimize(lambda model: groups(model)[:1])
    grown.train(range(2))
    grown.add_group(lambda model, rank: groups(model)[1])
    grown.train(range(2, 5))
    built.models[0].load_state_dict(grown.weights()[0])
    built.optimize(groups).load_state_dict(
        through_a_file(grown.optimizer.state_dict(all_ranks=True))
    )
    for world in (grown, built):
        world.train(range(5, 8))
    compare(grown.weights(), built.weights()).check()


def test_consolidating_on_one_rank(ranks, kind):
    def scenario(world):
        optimizer = world.build(build).optimize()

        def refuses():
            with pytest.raises(RuntimeError, match="consolidate_state_dict"):
                optimizer.state_dict()

        world.train(range(3))
        whole = optimizer.state_dict(all_ranks=True)
        if not kind.sharded:
            return compare(whole, optimizer.state_dict()).check(identical=True)
        refuses()
        with pytest.raises(ValueError, match="recipient_rank=3"):
            optimizer.consolidate_state_dict(3)
        optimizer.consolidate_state_dict(recipient_rank=2)
        if 2 in world.ranks:
            compare(whole, optimizer.state_dict()).check(identical=True)
        else:
            refuses()
        world.train([3])
        refuses()

    play_real(ranks(3), scenario, kind)
    play(scenario, kind, "simulated", 3)


def another_model(kind, make_model):
    world = World(kind, "simulated", 3).build(make_model)
    world.optimize()
    world.train(range(2))
    return world.optimizer.state_dict(all_ranks=True)


def wider():
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 3), Scale())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda kind, own: another_model(kind, net), "another model.*6"),
        (lambda kind, own: another_model(kind, wider), r"another model.*\(6, 4\)"),
        (lambda kind, own: own | {"format_version": 2}, "format version 2"),
        (lambda kind, own: own | {"algorithm": "nonesuch"}, "is for nonesuch"),
        (lambda kind, own: build().state_dict(), "not an optimizer's state dict"),
    ],
)
def test_a_wrong_checkpoint_changes_nothing(ranks, kind, spoil, message):
    def run(attempt):
        def scenario(world):
            world.build(build).optimize()
            world.train(range(3))
            own = world.optimizer.state_dict(all_ranks=True)
            own["param_groups"][0]["lr"] = 100.0
            if attempt:
                with pytest.raises(ValueError, match=message):
                    world.optimizer.load_state_dict(spoil(kind, own))
            world.train(range(3, 5))

        return scenario

    real, _ = play_real(ranks(3), run(attempt=True), kind)
    compare(play(run(attempt=False), kind, "simulated", 3)[0], real).check(identical=True)
