"""Stage 3: its bits, its traffic, and the ways in which people use a model whose weights are freed.

The common suite in tests/optimizers takes it through every other kind of training loop.
"""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from course_lib import compare, zero
from course_lib.cluster import RankError
from course_lib.collectives import Trace
from course_lib.experiments import CharTransformer
from course_lib.optimizers.saved import snapshot
from course_lib.threads import one_thread
from course_lib.zero import SimulatedZero, Zero
from tests.optimizers.kinds import ADAMW, Kind
from tests.optimizers.scenarios import layers, net
from tests.optimizers.worlds import World, play, play_real, public
from tests.support import WORLD_SIZES, in_turns

STAGE_2, STAGE_3 = (Kind(Zero, SimulatedZero, ADAMW | {"stage": stage}) for stage in (2, 3))


def transformer():
    return CharTransformer(11, context=4, width=8, layers=3, heads=2)


def tokens(x):
    return (x * 100).long() % 11


def predict(model, x, rank):
    return model(tokens(x))


def assert_stage_2s_bits(cluster, scenario, **keywords):
    real, real_trace = play_real(cluster, scenario, STAGE_3, **keywords)
    simulated, trace = play(scenario, STAGE_3, "simulated", cluster.world_size, **keywords)
    compare(simulated, real).check(identical=True)
    assert trace == real_trace
    expected, _ = play(scenario, STAGE_2, "simulated", cluster.world_size)
    compare(public(expected), public(real)).check(identical=True)


@pytest.mark.parametrize(("world_size", "prefetch"), in_turns([2, 3, 4, 1], [0, 1, 3]))
def test_a_transformer_with_tied_weights_gets_stage_2s_bits(ranks, world_size, prefetch):
    def scenario(world):
        world.build(transformer, torch.float32).optimize()
        world.train(forward=predict)

    assert_stage_2s_bits(ranks(world_size), scenario, prefetch=prefetch)


FORWARDS = {
    "a unit twice": lambda m, x, r: m[2](m[1](m[1](m[0](x)).tanh())),
    "a unit twice, far apart": lambda m, x, r: m[0](m[2](m[1](m[0](x)))),
    "two branches": lambda m, x, r: m[0](x) * m[1](x) + m[2](x),
    "an output that is not used": lambda m, x, r: (m[1](x), m[2](m[0](x)))[1],
    "an output changed in place": lambda m, x, r: m[1](m[0](x[None]).relu_()).mul_(2),
    "a teacher": lambda m, x, r: m[1](m[0](x)) - torch.no_grad()(m[0])(x),
    "checkpointed": lambda m, x, r: m[2](checkpoint(m[1], m[0](x), use_reentrant=False)),
    "checkpointed in pairs": lambda m, x, r: checkpoint(
        lambda h: m[2](m[1](h).tanh()), m[0](x), use_reentrant=False
    ),
    "reentrant": lambda m, x, r: checkpoint(
        lambda h: m[2](m[1](h).tanh()), m[0](x), use_reentrant=True
    ),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_model_that_is_not_a_chain(ranks, name):
    def scenario(world):
        world.build(layers(3), torch.float32).optimize()
        world.train(forward=FORWARDS[name])

    assert_stage_2s_bits(ranks(3), scenario)


def test_a_pass_that_changes_from_step_to_step(ranks):
    def scenario(world):
        world.build(layers(3), torch.float32).optimize()
        for number, forward in enumerate([*FORWARDS.values(), *FORWARDS.values()][::-2] * 2):
            world.train([number], forward=forward)

    assert_stage_2s_bits(ranks(3), scenario)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluating_on_all_ranks_and_generating_on_one(ranks, mode):
    def generate(model, length):
        text = torch.zeros(1, 1, dtype=torch.long)
        for _ in range(length):
            text = torch.cat([text, model(text[:, -4:])[:, -1:].argmax(2)], 1)
        return text

    def scenario(world):
        world.build(transformer, torch.float32).optimize()
        for number in range(3):
            world.train([number], forward=predict)
            with mode():
                world.note([generate(model, 3) for model in world.models])
            with world.optimizer.gathered(), mode():
                world.note(list(map(generate, world.models, world.ranks)))

    assert_stage_2s_bits(ranks(3), scenario)


def test_weights_that_are_edited_while_gathered_keep_their_new_values(ranks):
    def scenario(world):
        world.build(net, torch.float32).optimize()
        with world.optimizer.gathered(), torch.no_grad():
            for model in world.models:
                model[2].weight.mul_(3)
            kept = [model.state_dict() for model in world.models]
            expected = snapshot(kept)
        world.train()
        if world.kind.frees_weights:  # what was handed out has not been freed under its holder
            compare(expected, kept).check(identical=True)

    assert_stage_2s_bits(ranks(3), scenario)


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_step_sends_three_halves_of_an_all_reduce(world_size):
    world = World(STAGE_3, "simulated", world_size)
    world.build(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), torch.float32)
    world.optimize()
    world.train(range(1), width=256)
    with Trace() as trace:
        world.backward(1, width=256)
        world.optimizer.step()
    half = 8 * 257 * 256 * 4 * (world_size - 1)
    expected = 3 * half - half / 8  # the last layer stays whole from forward to backward
    assert expected <= trace.total_bytes <= 1.002 * expected


@pytest.mark.parametrize(
    "read",
    [
        lambda m: m[0].weight.sum(),
        lambda m: m[0].weight[0],
        lambda m: m[0].weight.data,
        lambda m: m[0].weight.tolist(),
        lambda m: torch.cat([m[0].weight]),
        lambda m: torch.ones(4).add(other=m[0].weight),
        lambda m: nn.init.zeros_(m[0].weight),
        lambda m: nn.Parameter(m[0].weight),
        lambda m: copy.deepcopy(m[0].weight),
    ],
)
def test_reading_a_freed_weight_is_explained(read):
    optimizer = SimulatedZero([model := net(), net()], torch.optim.SGD, stage=3)
    with pytest.raises(RuntimeError, match=r"0\.weight cannot be read here.*gathered\(\)"):
        read(model)
    assert "FreedParameter(0.weight, shape=(5, 4))" in repr(list(model.parameters()))
    with optimizer.gathered():
        read(model)


@pytest.mark.parametrize(
    "use",
    [
        lambda m: m[0].weight.detach(),
        lambda m: m.state_dict(),
        lambda m: m.load_state_dict(net().state_dict()),
        lambda m: nn.Sequential(m).load_state_dict(nn.Sequential(net()).state_dict()),
        lambda m: m.double(),
    ],
)
def test_only_a_rank_that_is_alone_can_save_load_or_convert_its_model(use):
    models, alone, plain = [net(), net()], net(), net()
    plain.load_state_dict(alone.state_dict())
    SimulatedZero(models, torch.optim.SGD, stage=3)
    with pytest.raises(RuntimeError, match=r"0\.weight cannot be read here.*gathered\(\)"):
        use(models[0])
    Zero(alone, torch.optim.SGD, stage=3)
    with pytest.raises(RuntimeError, match="cannot be read here"):
        alone[0].weight.norm()
    for model in (alone, plain):
        torch.manual_seed(0)
        use(model)
    compare(plain.state_dict(), alone.state_dict()).check(identical=True)


def test_moving_a_model_to_where_it_is_changes_nothing():
    def scenario(world, moves):
        world.build(net).optimize()
        for step in range(2):
            world.backward(step)
            for model in world.models if moves else ():
                model.cpu().to("cpu", torch.float64).double()
            world.step()

    logs = [play(partial(scenario, moves=own), STAGE_3, "simulated", 2)[0] for own in (0, 1)]
    compare(*logs).check(identical=True)


def doubled_in_cpp(weight):
    return torch.jit.CompilationUnit("def doubled(x):\n    return 2 * x\n").doubled(weight)


def summed_unasked(weight):
    with torch._C.DisableTorchFunctionSubclass():
        return weight.sum()


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("read", [torch.tensor, torch.Tensor, doubled_in_cpp, summed_unasked])
def test_code_that_does_not_ask_a_freed_weights_class_is_refused_too(read):
    model = net()
    before = read(model[0].weight).detach().clone()
    optimizer = Zero(model, torch.optim.SGD, stage=3)
    with pytest.raises(RuntimeError, match=r"0\.weight cannot be read here"):
        read(model[0].weight)
    with optimizer.gathered():
        assert torch.equal(read(model[0].weight), before)


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, torch.randn_like])
def test_a_tensor_that_is_made_like_a_freed_weight_is_an_ordinary_one(make):
    model = net()
    Zero(model, torch.optim.SGD, stage=3)
    weight = model[0].weight
    assert make(weight).fill_(1).sum() == weight.new_ones(weight.shape).sum() == weight.numel()


def test_a_hook_that_keeps_a_weight_can_read_it_later():
    model, kept = net(), []
    expected = model[0].weight.detach().clone()
    model[0].register_forward_hook(lambda module, *_: kept.append(module.weight.detach()))
    Zero(model, torch.optim.SGD, stage=3)
    model(torch.ones(4))
    assert torch.equal(kept[0], expected)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_evaluating_on_one_rank_is_explained_and_training_goes_on(ranks, steps_before):
    def scenario(world, slip):
        (model,) = world.build(net).models
        world.optimize()
        world.train(range(steps_before))
        if slip:
            told = pytest.raises(RuntimeError, match=r"rank 0 .* without gradients.*gathered\(\)")
            with told, torch.set_grad_enabled(dist.get_rank() != 0):
                model(world.batch(0, 0))
        world.train()

    slipped, plain = (play_real(ranks(3), partial(scenario, slip=s), STAGE_3)[0] for s in (1, 0))
    compare(plain, slipped).check(identical=True)


def test_a_rank_that_leaves_the_remembered_way_is_explained(ranks):
    def scenario(world):
        def forward(model, x, rank, odd=None):
            return model[2 if rank == odd else 1](model[0](x))

        world.build(layers(3)).optimize()
        world.train(forward=forward)
        with pytest.raises(RuntimeError, match=r"unit '1', while rank 2 .* unit '2'"):
            world.train(forward=partial(forward, odd=2))
        world.train(forward=forward)

    real, _ = play_real(ranks(3), scenario, STAGE_3)
    compare(public(play(scenario, STAGE_3, "simulated", 3)[0]), public(real)).check(identical=True)


def test_the_units_are_the_repeated_blocks_unless_they_are_given():
    def units(model, **keywords):
        optimizer = Zero(model, torch.optim.SGD, stage=3, **keywords)
        return [unit.name for unit in optimizer._replica.shards.units]

    model = transformer()
    assert units(model) == ["the model", *(f"the unit 'blocks.{n}'" for n in range(3))]
    # The embedding is tied to the head, so only the model itself encloses both its uses.
    given = [model.embedding, model.blocks, model.blocks[0].up]
    assert units(model, units=given) == ["the model", "the unit 'blocks'", "the unit 'blocks.0.up'"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda m: {"units": [nn.Linear(1, 1)]}, "not part of the model"),
        (lambda m: {"units": [nn.Linear]}, "must be a list of the model's modules"),
        (lambda m: {"units": "0"}, "must be a list of the model's modules"),
        (lambda m: {"units": [m[0]], "stage": 2}, "units= is for stage=3"),
        (lambda m: {"prefetch": -1}, "prefetch must be a whole number"),
        (lambda m: {"stage": 4}, "stage must be 1, 2 or 3"),
    ],
)
def test_bad_settings_leave_the_model_whole(keywords, message):
    model = net()
    expected = snapshot(model.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        Zero(model, torch.optim.SGD, **({"stage": 3} | keywords(model)))
    compare(expected, model.state_dict()).check(identical=True)


def test_a_step_inside_gathered_is_refused():
    optimizer = Zero(net(), torch.optim.SGD, stage=3)
    with optimizer.gathered(), pytest.raises(RuntimeError, match="Call it outside"):
        optimizer.step()


def train_plain_twin(N, simulated):
    ranks = range(N) if simulated else [dist.get_rank()]
    world = World(STAGE_3, "simulated", 1).build(chain, torch.float32)
    (model,) = world.models
    buckets = [list(layer.parameters()) for layer in model]
    shards = [zero.own_shards(buckets, r, N) for r in ranks]
    optimizers = [torch.optim.AdamW(own, lr=0.01) for own in shards]
    shapes, losses = list(copy.deepcopy(model).to("meta")), []
    with Trace() as trace, one_thread():
        for number in range(4):
            x = [world.batch(r, number) for r in ranks]
            own = shards, optimizers, x, [lambda y: (y - 1).square().mean()] * len(x)
            if simulated:
                losses.append(zero.simulated_zero3_step(shapes, *own))
            else:
                losses.append([zero.zero3_step(shapes, *(each[0] for each in own))])
    return list(zip(shards, zip(*losses, strict=True), strict=True)), trace


def chain():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_the_plain_twins_agree_and_the_optimizer_takes_their_steps(ranks, world_size):
    simulated, trace = train_plain_twin(world_size, simulated=True)
    real, traces = zip(*ranks(world_size).run(train_plain_twin, world_size, False), strict=True)
    compare(simulated, [own for (own,) in real]).check(identical=True)
    assert Trace.merge(traces) == trace

    world = World(STAGE_3, "simulated", world_size).build(chain, torch.float32)
    world.optimize()
    with one_thread():
        world.train()
    world.optimizer.close()
    by_layer = zip(*(shards for shards, _ in simulated), strict=True)
    plain = [torch.cat(shards)[:20] for shards in by_layer]
    tuned = [zero.flatten(list(layer.parameters())) for layer in world.models[0]]
    compare(plain, tuned).check(identical=True)


def test_it_matches_fsdp2(ranks):
    def job(ours):
        from torch.distributed.fsdp import fully_shard

        world = World(STAGE_3, "real", 3)
        torch.manual_seed(0)
        world.models = [model := transformer().double()]
        if ours:
            world.optimize()
        else:
            for module in [*model.blocks, model]:
                fully_shard(module)
            world.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for number in range(5):
            world.backward(number, predict)
            world.optimizer.step()
            world.optimizer.zero_grad()
        if ours:
            return world.weights()[0]
        return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}

    compare(ranks(3).run(job, False), ranks(3).run(job, True)).check()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plain", "recomputing", "meta"])
def test_a_hugging_face_gpt_2_trains_and_generates_as_in_one_process(ranks, how):
    def job(world_size, start=None):
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 3, "n_head": 2}
        plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0}
        torch.manual_seed(0)
        with torch.device("meta") if how == "meta" and not start else nullcontext():
            model = GPT2LMHeadModel(GPT2Config(**sizes, **plain, eos_token_id=None)).double()
        if how == "recomputing":
            model.activation_checkpointing_enable()
        if start:
            model.load_state_dict(start)
            optimizer, own = torch.optim.SGD(model.parameters(), 0.1, 0.9), slice(None)
            clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()))
        else:
            keywords = {"lr": 0.1, "momentum": 0.9, "initialize": model._init_weights}
            optimizer = Zero(model, torch.optim.SGD, stage=3, **keywords)
            own, clip = slice(dist.get_rank(), None, world_size), optimizer.clip_grad_norm_
            with optimizer.gathered():
                start = snapshot(model.state_dict())
        for x in torch.randint(50, (5, 6, 12), generator=torch.Generator().manual_seed(0)):
            model(x[own], labels=x[own]).loss.backward()
            clip(1.0)
            optimizer.step()
            optimizer.zero_grad()
        text = model.eval().generate(x[:1, :3], max_new_tokens=6, do_sample=False)
        getattr(optimizer, "close", lambda: None)()
        assert model.lm_head.weight is model.transformer.wte.weight
        return start, model.state_dict(), text

    results = ranks(3).run(job, 3)
    assert not compare(results[0][0], results[0][1])
    # Hugging Face computes the loss in float32.
    compare([job(1, results[0][0])] * 3, results, rtol=1e-5, atol=1e-6).check()


def test_a_rank_that_raises_in_forward_leaves_none_waiting(ranks):
    def scenario(world):
        world.build(net).optimize()
        world.train()
        if dist.get_rank() == 1:
            world.models[0][2].register_forward_hook(lambda *_: 1 / 0)
        world.train()

    with pytest.raises(RankError, match="ZeroDivisionError"):
        play_real(ranks(3), scenario, STAGE_3)
