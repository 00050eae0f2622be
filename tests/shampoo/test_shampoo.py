import random
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from course_lib import compare
from course_lib.collectives import Trace
from course_lib.experiments import by_step, char_transformer, train_real, train_simulated
from course_lib.shampoo import (
    BlockState,
    Settings,
    Shampoo,
    SimulatedShampoo,
    assign_blocks,
    matrix_shape,
    tile,
    update_block,
)
from tests.shampoo.oracle import PlainShampoo
from tests.support import WORLD_SIZES, reference, replay, replay_simulated


def draw(shapes, steps, world_size, seed=0, dtype=torch.float64):
    """Weights, and gradients as [step][rank][parameter]."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    grads = [[[random(s) for s in shapes] for _ in range(world_size)] for _ in range(steps)]
    return [random(shape) for shape in shapes], grads


def test_both_twins_meet_the_published_program(ranks):
    data = reference("shampoo")
    task, settings = (data["params"], data["grads"]), data["settings"]
    expected = [[torch.tensor(p, dtype=torch.float64) for p in s] for s in data["expected_params"]]
    real = ranks(data["world_size"]).run(replay, partial(Shampoo, **settings), *task)
    for history in (*real, *replay_simulated(partial(SimulatedShampoo, **settings), *task)):
        compare(expected, history, rtol=0, atol=1e-8).check()


@pytest.mark.parametrize("seed", range(12))
def test_the_tuned_path_is_a_loop_of_the_plain_update(seed):
    pick = random.Random(seed)
    shapes = [[pick.randint(1, 7) for _ in range(pick.randint(0, 4))] for _ in range(3)]
    size, fold = pick.randint(1, 6), pick.choice(["leading", "trailing"])
    settings = {"lr": 0.1, "weight_decay": 0.1, "shampoo_eps": 1e-3}
    settings |= {"start_preconditioning": pick.randint(1, 4)}
    settings |= {"precondition_frequency": pick.choice([None, 1, 3])}
    params, grads = draw(shapes, 7, 1, seed)
    make = partial(SimulatedShampoo, block_size=size, fold=fold, **settings)
    (tuned,) = replay_simulated(make, params, grads)
    for index, p in enumerate(params):
        W = p.view(matrix_shape(p.shape, fold)).clone()
        for block in tile(p.shape, size, fold):
            state = BlockState.start(W[block.where], 1e-3)
            for (step,) in grads:
                G = step[index].view(W.shape)[block.where]
                W[block.where] = update_block(W[block.where], G, state, Settings(**settings))
        compare(W.view(p.shape), tuned[-1][index]).check()


@pytest.mark.parametrize("assign", ["balanced", "tensor"])
@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_the_result_does_not_depend_on_the_owners(world_size, assign):
    params, grads = draw([(9, 7), (7,), (2, 3, 5), ()], 8, world_size)
    make = partial(SimulatedShampoo, lr=0.1, block_size=4, assign=assign)
    means = [[[sum(g) / world_size for g in zip(*step, strict=True)]] for step in grads]
    alone = replay_simulated(partial(make, assign="balanced"), params, means)
    compare(alone * world_size, replay_simulated(make, params, grads)).check()


def test_folds_and_assignments():
    assert matrix_shape((64, 32, 3, 3)) == (6144, 3)
    assert matrix_shape((64, 32, 3, 3), "trailing") == (64, 288)
    assert [matrix_shape(shape, "trailing") for shape in ((), (5,))] == [(1, 1), (5, 1)]
    blocks = [tile(shape, 2) for shape in ((1,), (3, 2), (2, 2))]
    assert blocks[1] == [(0, 0, 2, 2), (2, 0, 1, 2)]
    assert assign_blocks(blocks, 2, "tensor") == [[0], [1, 1], [0]]
    assert assign_blocks(blocks, 2) == [[1], [0, 0], [1]]


@pytest.mark.parametrize("assign", ["balanced", "tensor"])
def test_state_and_traffic_on_the_transformer(ranks, assign):
    workload, settings = char_transformer(), {"assign": assign, "start_preconditioning": 2}
    real = ranks(4).run(train_real, workload, partial(Shampoo, **settings), range(1, 4))
    simulated = train_simulated(workload, partial(SimulatedShampoo, **settings), 4, range(1, 4))
    compare(by_step(simulated), by_step(real)).check(identical=True)

    psi = sum(p.nbytes for p in workload.model().parameters())
    state = [run.held_bytes - psi for run in real]
    assert (max(state) <= 1.15 * sum(state) / 4) == (assign == "balanced")
    cost = sum(b.cost for p in workload.model().parameters() for b in tile(p.shape, 128))
    assert sum(state) == pytest.approx(4 * cost, rel=1e-3)
    trace = Trace.merge([run.trace for run in real])
    assert trace.operations == ["reduce_scatter", *["all_gather"] * 4] * 3
    weights_and_gradients = Trace(trace.events[0::5] + trace.events[4::5])  # not masks or norms
    assert weights_and_gradients.total_bytes / 4 / 3 == 2 * psi * 3 / 4


@pytest.mark.parametrize("scale", [0, 1e-25, 1e-6, 1, 1e8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rank_one_gradients_give_finite_updates(scale, dtype):
    (w,), _ = draw([(11, 7)], 0, 0, dtype=dtype)
    grads = [[[scale * torch.outer(w[:, 0], w[0])]] * 3] * 12
    make = partial(SimulatedShampoo, block_size=4, start_preconditioning=1, shampoo_beta=0.1)
    with warnings.catch_warnings(action="error"):
        assert replay_simulated(make, [w], grads)[0][-1][0].isfinite().all()


def test_a_mostly_unused_embedding_and_its_full_moments(ranks):
    model = nn.Sequential(nn.Embedding(10, 5), nn.Linear(5, 2)).double()

    def train(model, optimizer, rows):
        for _ in range(5):
            model[0](torch.tensor(rows)).sum(1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model[0].weight.detach()

    def job():
        optimizer = Shampoo(model, block_size=3)
        return train(model, optimizer, [dist.get_rank() * 2]), optimizer.full_moments()

    results = ranks(3).run(job)
    plain = PlainShampoo(model.parameters(), block_size=3)
    weight, blocks = train(model, plain, [0, 2, 4]), plain.state[model[0].weight]
    whole = [
        torch.cat([torch.cat([blocks[i, j][key] for j in (0, 3)], 1) for i in (0, 3, 6, 9)])
        for key in "mv"
    ]
    for own, moments in results:
        compare([weight, whole], [own, moments["0.weight"]]).check()
        assert not moments["0.weight"].v[6:].any() and not moments["1.weight"].v.any()


@pytest.mark.parametrize("fails", ["in float32", "from step 1", "from step 3"])
def test_eigh_fails_on_one_rank(ranks, fails):
    params, grads = draw([(3, 3), (3, 3)], 3, 3, dtype=torch.float32)
    settings = {"lr": 0.1, "assign": "tensor", "start_preconditioning": 1}

    def job():
        eigh, step = torch.linalg.eigh, 0

        def broken(M):
            spared = M.dtype == torch.float64 if fails == "in float32" else step < int(fails[-1])
            if spared:
                return eigh(M)
            raise torch.linalg.LinAlgError("did not converge")

        def count(*_):
            nonlocal step
            step += 1

        def make(model):
            optimizer = Shampoo(model, **settings)
            optimizer.register_step_pre_hook(count)
            return optimizer

        patch = mock.patch("torch.linalg.eigh", broken) if dist.get_rank() == 1 else nullcontext()
        with patch, warnings.catch_warnings(record=True, action="always") as caught:
            return replay(make, params, grads)[-1], bool(caught)

    def expected(**changes):
        return replay_simulated(partial(SimulatedShampoo, **settings | changes), params, grads)[0]

    second = {
        "in float32": expected(),
        "from step 1": expected(start_preconditioning=99),  # Adam
        "from step 3": expected(precondition_frequency=2),  # the roots of step 2
    }[fails]
    results = ranks(3).run(job)
    for rank, (weights, warned) in enumerate(results):
        first = expected()[-1][0]
        compare([first, second[-1][1]], weights, rtol=1e-3, atol=1e-4).check()  # float32 roots
        assert warned == (rank == 1 and fails != "in float32")


def test_a_nan_spoils_only_its_own_block_and_strands_nobody(ranks):
    params, grads = draw([(4, 4)], 3, 3)
    make = partial(Shampoo, block_size=2, start_preconditioning=2)
    clean = ranks(3).run(replay, make, params, grads)
    grads[0][1][0][0, 0] = torch.nan
    for own, expected in zip(ranks(3).run(replay, make, params, grads), clean, strict=True):
        assert own[-1][0][0, 0].isnan()
        compare(expected[-1][0][2:], own[-1][0][2:]).check()


def test_state_dtype_and_a_groups_own_blocks():
    model = nn.Linear(4, 4).bfloat16()
    groups = [{"params": [model.weight], "block_size": 2}, {"params": [model.bias]}]
    for asked, expected in ((None, torch.float32), (torch.float64,) * 2, (torch.bfloat16,) * 2):
        optimizer = Shampoo(model, params=groups, state_dtype=asked, start_preconditioning=1)
        model(torch.ones(4).bfloat16()).sum().backward()
        optimizer.step()
        state = optimizer.state_dict()["state"]
        assert [list(entry["blocks"]) for entry in state.values()] == [["2x2"], ["4x1"]]
        assert state[0]["blocks"]["2x2"]["L_root"].dtype == expected


def test_v_decays_with_bfloat16_state_and_after_a_resume():
    model, saved = nn.Linear(2, 2, bias=False), None
    for gradients in ([1.0] + [0.0] * 20, [0.0] * 20):
        optimizer = Shampoo(model, state_dtype=torch.bfloat16)
        if saved:
            optimizer.load_state_dict(saved)
        for value in gradients:
            model.weight.grad = torch.full((2, 2), value)
            optimizer.step()
        saved = optimizer.state_dict()
    v = optimizer.full_moments()["weight"].v
    assert v.max().item() == pytest.approx(0.001 * 0.999**40, rel=0.01)


@pytest.mark.parametrize(
    "wrong",
    [
        {"betas": (0.9, 1.0)},
        {"eps": 0},
        {"shampoo_beta": -1},
        {"weight_decay": float("nan")},
        {"block_size": 0},
        {"start_preconditioning": 1.5},
        {"precondition_frequency": 0},
        {"fold": "middle"},
        {"assign": "random"},
        {"state_dtype": torch.int32},
    ],
)
def test_a_bad_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must"):
        Shampoo(nn.Linear(2, 2), **wrong)


def test_a_checkpoint_with_other_blocks_is_refused():
    model = nn.Linear(4, 4)
    optimizer = Shampoo(model, block_size=2)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match="block_size=2 and this optimizer 128"):
        Shampoo(model).load_state_dict(saved)
    del saved["state"][0]["blocks"]["2x2"]["L"]
    with pytest.raises(ValueError, match="lacks the state of weight's 2x2 blocks"):
        Shampoo(model, block_size=2).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"is for torch\.optim"):
        Shampoo(model).load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
