"""Training loops as people write them. Each gets the right result, or is told why it does not."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from course_lib import compare
from course_lib.adacons import AdaCons
from course_lib.compression import TopK
from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.local_sgd import LocalSGD, SimulatedLocalSGD
from course_lib.optimizers.gradients import hooks
from course_lib.zero import SimulatedZero, Zero
from tests.optimizers.scenarios import layers, net, ordinary
from tests.optimizers.worlds import World, assert_all_agree, play, play_real, public


@pytest.fixture
def on_both(ranks, kind):
    """Plays a scenario on three real ranks and simulated. Returns the weights, which must agree."""

    def run(scenario):
        real, _ = play_real(ranks(3), scenario, kind)
        compare(play(scenario, kind, "simulated", 3)[0], real).check(identical=True)
        return public(real)

    return run


@contextmanager
def no_warning():
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        yield


def steps_on_shards(kind):
    return kind.real is Zero or not kind.has_inner_optimizer


def refuses_to_touch_a_weight():
    return pytest.raises(RuntimeError, match="weight cannot be read here")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("then_step", [False, True], ids=["backward", "step"])
def test_the_models_own_zero_grad_drops_a_backward_that_raised(ranks, kind, set_to_none, then_step):
    def scenario(world, fail):
        (model,) = world.build(net).models
        world.optimize()
        world.train()
        if fail:
            hidden = model[:2](world.batch(dist.get_rank(), 9))
            hidden.register_hook(lambda gradient: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model[2:](hidden).sum().backward()
            model.zero_grad(set_to_none)
        for p in model.parameters() if then_step else ():
            p.grad = torch.ones_like(p)
        world.step() if then_step else world.train()

    real, expected = (
        public(play_real(ranks(3), lambda world, fail=fail: scenario(world, fail), kind)[0])
        for fail in (True, False)
    )
    compare(expected, real).check(identical=True)


@pytest.mark.parametrize("edit", ["assign", "clear", "scale", "data"])
def test_a_gradient_that_is_edited_after_it_was_reduced(ranks, kind, edit):
    if kind.compresses:  # a residual would tell them apart, as tests/compression checks
        kind = replace(kind, keywords=kind.keywords | {"compress": TopK(1.0)})

    def scenario(world):
        world.build(net).optimize()
        for number in range(4):
            world.backward(number)
            world.optimizer.clip_grad_norm_(1e-1)
            for rank, p in zip(world.ranks, (m[2].weight for m in world.models), strict=True):
                if edit == "assign":
                    p.grad = torch.full_like(p, rank / 9)
                    world.optimizer.combined = False  # for the oracle
                    for node in getattr(world.optimizer, "nodes", ()):
                        node.combined = False
                elif edit == "clear":
                    p.grad = None
                else:
                    (p.grad.data if edit == "data" else p.grad).mul_(2)
            world.step()

    assert_all_agree(ranks(3), scenario, kind)


def test_an_ordinary_loop_gets_no_warning(on_both):
    def scenario(world):
        with no_warning():
            ordinary(world)
            world.backward(9)
            world.optimizer.clip_grad_norm_(1e-3)
            world.optimizer.clip_grad_norm_(1e-4)
            world.step()

    on_both(scenario)


def test_assigning_param_groups_is_like_editing_them(on_both):
    def scenario(world, assign):
        optimizer = world.build(net).optimize()
        world.train()
        if assign:
            optimizer.param_groups = [{**group, "lr": 1e-3} for group in optimizer.param_groups]
        else:
            optimizer.param_groups[0]["lr"] = 1e-3
        world.train()

    edited, assigned = (on_both(lambda w, a=assign: scenario(w, a)) for assign in (False, True))
    compare(edited, assigned).check(identical=True)


def test_taking_a_parameter_out_of_its_group_is_refused(on_both):
    def scenario(world):
        params = world.build(net).optimize().param_groups[0]["params"]
        taken = params.pop()
        with pytest.raises(RuntimeError, match="no longer lists the parameters"):
            world.train()
        params.append(taken)
        world.step()

    on_both(scenario)


def test_assigning_an_empty_state_resets_it_and_any_other_is_refused(kind):
    world = World(kind, "simulated", 3).build(net)
    optimizer = world.optimize()
    world.train()
    before = optimizer.local_state()
    optimizer.state = {world.models[0][0].weight: {"step": 1}}
    with pytest.raises(RuntimeError, match="Use load_state_dict"):
        optimizer.step()
    compare(before, optimizer.local_state()).check(identical=True)
    kept, optimizer.state = optimizer.state, {}
    optimizer.consolidate_state_dict()
    assert optimizer.state_dict()["state"] == {} and all(kept.values()) and kept
    assert [own["state"] for own in optimizer.local_state()] == [{}] * 3


@pytest.mark.parametrize("touch", [dict.__getitem__, dict.get, dict.pop, dict.__delitem__])
def test_zero_says_that_it_has_no_state_for_a_whole_parameter(touch):
    model = nn.Linear(2, 2)
    optimizer = Zero(model, torch.optim.Adam)
    with pytest.raises(RuntimeError, match=r"no entry for bias.*state_dict\(all_ranks=True\)"):
        getattr(optimizer.state, touch.__name__)(model.bias)


def test_a_parameters_state_can_be_edited_behind_master_weights_and_on_any_replica():
    replicas = [nn.Linear(1, 1, bias=False).bfloat16() for _ in range(2)]
    nn.init.zeros_(replicas[0].weight)
    optimizer = SimulatedDataParallelOptimizer(replicas, torch.optim.SGD, lr=1, momentum=1)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward([model.weight.sum() for model in replicas])
        optimizer.step()
        for model in replicas:
            optimizer.state[model.weight]["momentum_buffer"].fill_(4)
    assert [model.weight.item() for model in replicas] == [-6, -6]
    assert [p is replicas[0].weight for p in optimizer.state] == [True]


@pytest.mark.parametrize("how", ["load_state_dict", "to"])
def test_parameters_that_torch_swaps_on_conversion(ranks, kind, how):
    def scenario(world):
        optimizer = world.build(net).optimize()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            with world.whole():
                for model in world.models:
                    model.to("cpu") if how == "to" else model.load_state_dict(model.state_dict())
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        if how == "to":
            optimizer.zero_grad()
        world.train()

    assert_all_agree(ranks(3), scenario, kind)


def test_a_failed_backward_is_dropped_even_while_autograd_still_holds_its_callbacks(ranks, kind):
    """On a GPU, autograd's own thread may let go of them only after the loop has gone on."""

    def scenario(world, fail):
        (model,) = world.build(net).models
        world.optimize()
        held, queue = [], hooks.call_after_backward
        if fail:
            hidden = model[:2](world.batch(dist.get_rank(), 9))
            hidden.register_hook(lambda gradient: 1 / 0)
            keeping = mock.patch.object(
                hooks, "call_after_backward", lambda f: queue(f) or held.append(f)
            )
            with keeping, pytest.raises(ZeroDivisionError):
                model[2:](hidden).sum().backward()
            model.zero_grad()
        world.train()

    real, expected = (
        public(play_real(ranks(3), partial(scenario, fail=f), kind)[0]) for f in (1, 0)
    )
    compare(expected, real).check(identical=True)


def test_a_float16_mean_whose_sum_overflows(ranks, kind):
    def scenario(world):
        world.build(lambda: nn.Linear(1, 1, bias=False), torch.float16)
        for model in world.models:
            nn.init.zeros_(model.weight)
        # Adam's own v would overflow in float16, on one process too.
        inner = {"optimizer_class": torch.optim.SGD} if kind.has_inner_optimizer else {}
        optimizer = world.optimize(**inner)
        for _ in range(2):
            losses = [model(torch.full([1], 30_000).half()).sum() for model in world.models]
            losses[0].backward() if world.side == "real" else optimizer.backward(losses)
            world.note(world.each(optimizer.clip_grad_norm_(1.0)))
            world.step()

    real, _ = play_real(ranks(3), scenario, kind)
    compare(play(scenario, kind, "simulated", 3)[0], real).check(identical=True)
    for norm, _, _, weights in public(real):
        assert norm == pytest.approx(1 if kind.real is AdaCons else 30_000, rel=2e-3)
        assert -1 < weights["weight"] < 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_mask_buffer_keeps_its_values(on_both, dtype):
    mask = torch.tensor([0, torch.finfo(dtype).min, -torch.inf], dtype=dtype)

    def scenario(world):
        for model in world.build(net).models:
            model.register_buffer("mask", mask.clone())
        world.optimize()
        world.train()

    compare([mask] * 3, [log[-1]["mask"] for log in on_both(scenario)]).check()


def test_local_sgd_averages_a_float_buffer_beside_complex_weights():
    replicas = [nn.Linear(1, 1, dtype=torch.complex64) for _ in range(2)]
    for replica in replicas:
        replica.register_buffer("seen", torch.zeros(1))
    optimizer = SimulatedLocalSGD(replicas, torch.optim.SGD, 1)
    replicas[1].seen += 3
    optimizer.step()
    assert [replica.seen.item() for replica in replicas] == [1.5, 1.5]


def test_one_optimizers_step_leaves_anothers_graph_alone(ranks, kind):
    def job():
        halves = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2)]
        model, keywords = nn.ModuleList(halves), dict(kind.keywords)
        keywords |= {"schedule": 1, "delay": 0} if kind.real is LocalSGD else {}
        optimizers = [kind.real(model, params=list(h.parameters()), **keywords) for h in halves]
        if kind.frees_weights:
            with pytest.raises(RuntimeError, match="at stage 3 there can be one"):
                optimizers[0].step()
            del halves[0], optimizers[0]
        losses = [(half(torch.randn(5, 4)) - 1).square().sum() for half in halves]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
        return list(model.buffers())

    buffers = ranks(3).run(job)
    compare([buffers[0]] * 3, buffers).check(identical=True)


@pytest.mark.parametrize("quiet", [False, True], ids=["sync", "no_sync"])
def test_full_gradient_is_the_mean_and_changes_nothing(ranks, kind, quiet):
    def mean_gradients(world):
        by_parameter = list(zip(*(model.parameters() for model in world.models), strict=True))
        if world.side == "oracle":
            return [[sum(p.grad for p in same) / 3] * 3 for same in by_parameter]
        return [world.each(world.optimizer.full_gradient(world.mine(s))) for s in by_parameter]

    def scenario(world):
        optimizer = world.build(net).optimize()
        world.backward(0)
        with optimizer.no_sync() if quiet else nullcontext():
            world.backward(1)
        world.note(list(zip(*mean_gradients(world), strict=True)))
        world.step()

    assert_all_agree(ranks(3), scenario, kind)


def test_the_models_own_zero_grad_drops_a_checkpointed_backward_that_raised(ranks, kind):
    def scenario(world, fail):
        (model,) = world.build(net).models
        world.optimize()
        if fail:
            hidden = model[:2](world.batch(dist.get_rank(), 9))
            hidden.register_hook(lambda gradient: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                checkpoint(model[2:], hidden, use_reentrant=True).sum().backward()
            model.zero_grad()
        world.train()

    real, expected = (
        public(play_real(ranks(3), lambda world, fail=fail: scenario(world, fail), kind)[0])
        for fail in (True, False)
    )
    compare(expected, real).check(identical=True)


def test_a_simulated_backward_that_raises_leaves_its_gradients_in_grad(kind):
    world = World(kind, "simulated", 2).build(net)
    optimizer = world.optimize()
    hidden = [model[:2](world.batch(0, 0)) for model in world.models]
    hidden[1].register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.backward([m[2:](h).sum() for m, h in zip(world.models, hidden, strict=True)])
    has_gradient = [[p.grad is not None for p in model.parameters()] for model in world.models]
    assert has_gradient == [[True] * 6, [False] * 2 + [True] * 4]
    assert optimizer.full_gradient([model[4].bias for model in world.models])[0].sum() == 15


class TwoModes(torch.optim.SGD):
    """As a schedule-free optimizer does, it keeps other weights for evaluation."""

    note = "an attribute"

    def step(self, closure=None, *, scale=1.0):
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.grad is not None:
                p.grad = p.grad * scale
        super().step()

    @torch.no_grad()
    def shift(self, amount):
        for group in self.param_groups:
            group["shifted"] = group.get("shifted", 0) + amount
            for p in group["params"]:
                p += amount
        return "shifted"


def test_an_inner_optimizers_keywords_and_methods(ranks, kind):
    if not kind.has_inner_optimizer:
        world = World(kind, "simulated", 2).build(net)
        with pytest.raises(TypeError, match="scale"):
            world.optimize().step(scale=2)
        assert not hasattr(world.optimizer, "shift")
        return

    def scenario(world):
        optimizer = world.build(net).optimize(optimizer_class=TwoModes)
        inner = getattr(optimizer, "optimizers", [optimizer])
        if world.side == "oracle":
            for own in inner:
                own.step = partial(own.step, scale=0.5)
        for number in range(4):
            world.backward(number)
            optimizer.step(**({} if world.side == "oracle" else {"scale": 0.5}))
            optimizer.zero_grad()
            for amount in (1, -1):
                assert {own.shift(amount) for own in inner} == {"shifted"}
                world.record()
                world.note([optimizer.param_groups[0]["shifted"]] * len(world.ranks))
        assert inner[0].note == "an attribute" and not hasattr(optimizer, "nonesuch")

    assert_all_agree(ranks(3), scenario, kind)


@pytest.mark.parametrize("afterwards", [False, True], ids=["beforehand", "afterwards"])
def test_two_parameters_in_the_same_memory(ranks, kind, afterwards):
    is_refused = steps_on_shards(kind) and kind.keywords.get("ranks_per_node") != 1

    def scenario(world):
        world.build(layers(2))
        if afterwards:
            world.optimize()
            if kind.frees_weights:
                with refuses_to_touch_a_weight():
                    world.models[0][1].weight.data = torch.ones(4, 4)
                return
        for model in world.models:
            model[1].weight.data = model[0].weight.data
        told = pytest.raises(RuntimeError, match="two parameters in the same memory")
        with told if is_refused else nullcontext():
            if not afterwards:
                world.optimize()
            world.train(forward=lambda model, x, rank: model[1](model[0](x)))

    real, _ = play_real(ranks(3), scenario, kind)
    if not is_refused:
        compare(public(play(scenario, kind, "oracle", 3)[0]), public(real)).check()


def test_parameters_that_interleave_are_refused_only_if_they_share_an_element():
    def build(*views):
        return SimulatedZero(
            [nn.ParameterList(v(w) for v in views) for w in torch.ones(2, 4, 4)], torch.optim.SGD
        )

    build(lambda w: w[:, :2], lambda w: w[:, 2:])
    with pytest.raises(RuntimeError, match="two parameters in the same memory"):
        build(lambda w: w[:, :3], lambda w: w[:, 2:])


def test_one_layer_converted_after_the_optimizer_was_built(ranks, kind):
    def scenario(world):
        world.build(layers(2)).optimize(**({"bucket_bytes": 10**6} if kind.real is Zero else {}))
        if kind.frees_weights:
            with refuses_to_touch_a_weight():
                world.models[0][1].float()
            with world.optimizer.gathered():
                for model in world.models:
                    model[1].float()
            with pytest.raises(RuntimeError, match=r"1\.weight was converted or reshaped"):
                world.optimizer.step()
            return
        for model in world.models:
            model[1].float()
        told = pytest.raises(RuntimeError, match=r"travel in one bucket.*Build a new optimizer")
        with told if steps_on_shards(kind) else nullcontext():
            world.train(range(2), forward=lambda model, x, rank: model[1](model[0](x).float()))

    real, _ = play_real(ranks(3), scenario, kind)
    if not steps_on_shards(kind):
        compare(public(play(scenario, kind, "oracle", 3)[0]), public(real)).check()


def test_a_parameter_that_is_swapped_out_of_the_model(on_both):
    def scenario(world):
        world.build(net).optimize()
        with world.whole():
            for model in world.models:
                model[2].load_state_dict(copy.deepcopy(model[2].state_dict()), assign=True)
        with pytest.raises(RuntimeError, match=r"2\.weight was replaced after the optimizer"):
            world.train(range(2))
        world.optimizer.zero_grad()
        world.add_group(lambda model, rank: {"params": list(model[2].parameters())})
        world.train(range(2))

    on_both(scenario)


def test_full_gradient_refuses_another_tensor():
    optimizer = DataParallelOptimizer(nn.Linear(2, 2), torch.optim.SGD)
    with pytest.raises(ValueError, match="this optimizer's own parameters"):
        optimizer.full_gradient(torch.zeros(2))
