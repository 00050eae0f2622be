"""The notebooks' own stubs and solutions, and each solution with one known mistake put in."""

import re

import pytest
import torch
import torch.distributed as dist

from course_lib.cli.lessons import exercises_in
from course_lib.collectives import pad, simulated
from course_lib.exercises import EXERCISES, check
from course_lib.exercises.toolkit.cases import Case, Mistake, inputs
from course_lib.exercises.toolkit.checker import grade
from course_lib.zero import adam_update, shard_of
from tests.exercises.conftest import starts_ranks
from tests.support import NOTEBOOKS, cells, slow, solutions


def by_name(sources):
    return {re.match(r"def (\w+)", source)[1]: source for source in sources}


SOLUTIONS = by_name(code for notebook in NOTEBOOKS for code in solutions(notebook))
STUBS = by_name(
    cell.source
    for notebook in NOTEBOOKS
    for cell in cells(notebook)
    if "exercise" in cell.metadata.get("tags", [])
)


def define(source, name):
    scope = {"torch": torch, "simulated": simulated, "pad": pad, "check": check}
    scope |= {"shard_of": shard_of, "adam": adam_update, "N": 4, "dist": dist}
    exec(source, scope)
    return scope[name]


def test_every_exercise_has_a_stub_and_a_solution():
    assert STUBS.keys() == SOLUTIONS.keys() == EXERCISES.keys()


@pytest.mark.parametrize("lesson", NOTEBOOKS[1:], ids=lambda path: path.stem)
def test_every_lesson_has_an_exercise_on_real_ranks(lesson):
    assert any(map(starts_ranks, exercises_in(lesson)))


@pytest.mark.parametrize("seed", [0, *slow(1, 2)])
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_stub_is_not_attempted(name, seed):
    assert check(define(SOLUTIONS[name], name), seed=seed).status == "passed"
    assert check(define(STUBS[name], name), seed=seed).status == "not attempted"


SHARDS = "[shard / N for shard in simulated.reduce_scatter(x)]"
GATHERED = "[whole[:psi] for whole in simulated.all_gather(shards)]"
NORMS = "[total.sqrt() for total in simulated.all_reduce(squares)]"
MEAN_SHARDS = "[total / N for total in simulated.reduce_scatter(g)]"
MISTAKES = {
    "largest_mixed_model": [
        ("[0, 12, 14, 16][stage]", "[0, 8, 12, 16][stage]", "float32's sizes"),
        ("12, 14, 16]", "8, 10, 12]", "sharded with m and v"),
        (
            "(sharded + N * (16 - sharded))",
            "(sharded - 4 + N * (16 - sharded)) if stage else memory // 12",
            "master weights are missing",
        ),
        ("return ", "return 1 + ", "Round down"),
    ],
    "unscale_and_clip": [
        ("    dist.all_reduce(squares)\n", "", "own shard's norm"),
        ("g.square()", "shard.float().square()", "scaled norm"),
        (
            "g.square().sum()\n    dist.all_reduce(squares)",
            "g.norm()\n    dist.all_reduce(squares)\n    squares = squares**2",
            "Norms do not add up",
        ),
        (" / scale", "", "never divided"),
        (".clamp(max=1)", "", "already short enough"),
        ("shard.float() / scale", "(shard / scale).float()", "Convert to float32 first"),
        ("g.square().sum()", "shard.square().sum().float() / scale**2", "Convert to float32 first"),
        ("shard.float()", "shard", "must return float32"),
    ],
    "step_or_skip": [
        ("2 if votes[r]", "2 if overflowed[r]", "different scales"),
        ("~shard.isfinite().all()", "shard.isinf().any()", "A NaN got into the masters"),
        (
            "simulated.all_reduce([flag.float() for flag in overflowed])",
            "overflowed",
            "decides alone",
        ),
        ("scale / 2", "scale", "never falls"),
        (
            "    new_masters, new_scales =",
            "    simulated.all_gather(masters)\n    simulated.all_gather(shards)\n"
            "    new_masters, new_scales =",
            "One number",
        ),
    ],
    "iterations_needed": [
        ("return done", "return done + 1", "one too many"),
        ("s / norm", "s", "divided by its norm first"),
        ("s / norm", "s / max(values)", "not the largest"),
        ("min(values)", "max(values)", "All of them must be"),
    ],
    "orthogonalize_columns": [
        ("        dist.all_reduce(A)\n", "", "A is not"),
        ("    dist.all_reduce(squares)\n", "", "own slice's norm"),
        ("dist.all_reduce(A)", "dist.all_reduce(A); A /= dist.get_world_size()", "not their mean"),
        (
            "X.square().sum()\n    dist.all_reduce(squares)",
            "X.norm()\n    dist.all_reduce(squares)\n    squares = squares**2",
            "Norms do not add up",
        ),
        (
            "    for _ in",
            "    dist.all_gather_object([None] * dist.get_world_size(), X)\n    for _ in",
            "received the other ranks' columns",
        ),
    ],
    "refresh_left_basis": [
        ("v[r][order]", "0 * v[r]", "Keep v"),
        ("v[r][order]", "v[r][:, order]", "rows of v"),
        ("v[r][order]", "v[r][order][:, order]", "right basis"),
        ("v[r][order]", "v[r][order.argsort()]", "inverse of the right order"),
        ("strengths.argsort(descending=True)", "torch.arange(len(strengths))", "Keep the sort"),
    ],
    "largest_matrix_rank": [
        ("* 4 *", "*", "takes 4 bytes"),
        ("budget * N // (2 * (N - 1) * 4", "budget // (4", "are all-reduced"),
        ("budget * N // (2 * ", "budget // (", "an all-gather's traffic"),
        ("(rows + columns)", "rows", "Both travel"),
        ("budget * N // (2 * (N - 1) * 4", "budget // (2 * 4", "less than twice"),
    ],
    "follow_the_leader": [
        ("src=leader", "src=0", "rank 0's places"),
        ("x.abs()", "x", "large negative number"),
        (" / dist.get_world_size()", "", "the sum, and not the mean"),
        ("return mean, residual", "return mean, x - mean", "no part in it"),
        (
            "    values = x[places]",
            "    dist.all_reduce(x.clone())\n    values = x[places]",
            "k is only",
        ),
    ],
    "feedback_step": [
        ("x - sent[r]", "g[r] - sent[r]", "forgets the old residual"),
        (".bfloat16()", "", "keep the bfloat16"),
    ],
    "shortest_round": [
        ("(delay + 1)", "delay", "one more step"),
        (" / n / ", " / ", "only its own 1/n"),
        ("fragments * (delay + 1)", "delay + 1", "interval between two fragments"),
    ],
    "broadcast_in_nodes": [
        ("if rank < n:", "if False:", "First it needs rank 0's"),
        ("x = x.clone()", "x = x.clone()\n    dist.broadcast(x, src=0)", "only its share"),
    ],
    "merge_fragment": [
        ("(1 - keep_local) * w + keep_local * local[r]", "w.clone()", "has lost the steps"),
        ("all_reduce(sent)", "all_reduce(local)", "have not travelled"),
    ],
    "ranks_needed": [
        (" - 4 * unit * (prefetch + 4)", "", "whole units need room"),
        ("4 * unit", "unit", "each takes 4 bytes"),
        ("4 * unit", "16 * unit", "has no state"),
        ("-(-16 * psi // room)", "16 * psi // room", "Round up"),
        ("16 * psi", "12 * psi", "weights are sharded too"),
    ],
    "twice_used_gradient": [
        ("total / N", "total", "4× too large"),
        (" + torch.outer(W.T @ g_y, own)", "", "only one of the two uses"),
        ("torch.outer(g_y, W @ own) + ", "", "only one of the two uses"),
        ("g = []", "g = []; simulated.all_gather(shards)", "Keep W whole"),
    ],
    "evaluate_sharded": [
        ("for h in batches]", "for h in batches[:1]]", "extra batches were dropped"),
        (
            "for shard in shards:\n        W = gather(shard)",
            "for W in [gather(shard) for shard in shards]:",
            "free each layer",
        ),
    ],
    "average": [
        ("shard / N", "shard", "4× too large: summed, not averaged?"),
        ("whole[:psi]", "whole", "padding is still there"),
        (GATHERED, "shards", "only its own chunk"),
        (GATHERED, "[t / N for t in simulated.all_reduce(x)]", "not all_reduce"),
        (GATHERED, "[w.view(N, -1).mean(0) for w in simulated.all_gather(x)]", "not whole tensors"),
        (SHARDS, "list(pad(sum(x) / N, N).chunk(N))", "only through a collective"),
        (GATHERED, GATHERED + "[0]", "must be a list of 4 tensors"),
        ("shard / N", "shard / N + 1", "first at rank 0"),
        ("    N, psi", "    x[0] += 1\n    N, psi", "changed its inputs"),
        ("return ", "", "returned None"),
        ("shard / N", "shard / n", "raised NameError"),
        ("N, psi = len(x), len(x[0])", "psi = len(x[0])", "reads the notebook's own `N`"),
        (GATHERED, GATHERED + "[:1] * N", "ranks share one tensor"),
    ],
    "global_norm": [
        (NORMS, "[s.sqrt() for s in squares]", "own shard alone"),
        (NORMS, "simulated.all_reduce([s.sqrt() for s in squares])", "Norms do not add up"),
        ("total.sqrt()", "total", "squared norm"),
        ("total.sqrt()", "total.sqrt().view(1)", "wrong shape"),
        (NORMS, "[w.norm() for w in simulated.all_gather(shards)]", "One number from each rank"),
        (NORMS, "[sum(squares).sqrt() for s in shards]", "only through a collective"),
    ],
    "ordered_reduce_scatter": [
        ("sum(arrived.view(N, -1))", "arrived", "still to be added up"),
        ("sum(arrived.view(N, -1))", "arrived.view(-1, N).sum(1)", "neighbouring elements"),
        ("view(N, -1))", "view(N, -1).flip(0))", "last bits differ"),
        ("    N = len(x)", "    return simulated.reduce_scatter(x)", "not reduce_scatter"),
    ],
    "ring_all_gather": [
        (
            "in_hand = simulated.send_right(in_hand)",
            "in_hand = [t[0] for t in simulated.send_right([h.expand(N, -1) for h in in_hand])]",
            "one shard a hop",
        ),
        (
            "r - hop - 1",
            "r - hop",
            "Rank 0's slot 1 was never filled. It filled, in order: 0, 3, 2",
        ),
        ("r - hop - 1", "r + hop", "Rank 0's slot 3 was never filled"),
        ("(r - hop - 1) % N", "r - hop - 1", "It filled, in order: 0, -1, -2, -3"),
    ],
    "momentum_bytes": [
        ("4 * (", "(", "Each has 4 bytes"),
        ("* psi)", "* psi + (k if stage else psi))", "Adam's bill"),
        ("(psi + N - 1) // N", "psi // N", "round up"),
        ("(psi + N - 1) // N", "psi / N", "round up"),
        ("    k =", "    stage += 1\n    k =", "too many"),
        ("    k =", "    stage = max(0, stage - 1)\n    k =", "too few"),
        ("(psi + N - 1) // N", "psi // N + 1", "no padding"),
        ("* psi)", "* k * N)", "Only shards are padded"),
        ("4 * (", "5 * (", "number is wrong"),
    ],
    "reshard": [
        ("[:psi]", "", "old padding was kept"),
        (
            "[shard_of(whole, r, new_N) for r in range(new_N)]",
            "[s.clone() for s in whole.chunk(new_N)]",
            "needs padding",
        ),
        ("shard_of(whole, r, new_N)", "pad(whole, new_N).chunk(new_N)[r]", ".clone() it"),
    ],
    "zero2_momentum_step": [
        ("total / N", "total", "4× too large"),
        ("beta * momentum[r] + ", "", "never used"),
        ("beta * momentum[r]", "lr * momentum[r]", "values differ"),
        ("beta * momentum[r]", "(1 - beta) * momentum[r]", "values differ"),
        ("beta * momentum[r]", "momentum[r].mul_(beta)", "changed its inputs"),
        ("whole[:psi]", "whole", "still have their padding"),
        (
            MEAN_SHARDS,
            "[shard_of(t / N, r, N) for r, t in enumerate(simulated.all_reduce(g))]",
            "costs as much",
        ),
        (")], momentum", ")], list(torch.stack(momentum))", ".clone() it"),
        (")], momentum", ")]", "must return a tuple: w, momentum"),
        (
            "    if momentum is None",
            "    g = [t / N for t in simulated.all_reduce(g)]\n"
            "    momentum = [beta * m + t for m, t in zip(momentum or [0] * N, g)]\n"
            "    return [a - lr * m for a, m in zip(w, momentum)], momentum\n"
            "    if momentum is None",
            "data parallel, not ZeRO",
        ),
    ],
    "sharded_adam_step": [("total / N", "total", "m is 4× too large")],
    "weighted_gradient": [
        ("total / count", "total", "summed loss"),
        ("total / count", "total / len(g)", "not of ranks"),
        ("simulated.all_reduce(counts)", "counts", "all ranks' examples"),
        ("simulated.all_reduce(counts)", "[sum(counts)] * len(g)", "too few to do the job"),
        ("    sums =", "    counts = [c / c for c in counts]\n    sums =", "plain mean"),
    ],
    "accumulated_gradient": [
        (" / passes", "", "micro-batches are summed"),
        ("total / N", "total", "ranks are summed"),
        ("[total / N for total in simulated.all_reduce(own)]", "own", "only its own"),
        ("    own =", "    simulated.all_reduce(micro[0])\n    own =", "send once"),
    ],
    "average_in_one_bucket": [
        ("total / N", "total", "4× too large"),
        (".view(shape)", "", "still flat"),
        ("    means =", "    simulated.all_reduce(biases)\n    means =", "took 2 collectives"),
    ],
    "clipped_sgd_step": [
        ("clip(total / len(g))", "total / len(g)", "is not clipped"),
        ("clip(total / len(g))", "clip(total) / len(g)", "clips the sum"),
    ],
    "fullest_state_bytes": [
        ("8 * ", "", "8 bytes for each"),
        ("8 * ", "4 * ", "m and v"),
        ("8 * ", "12 * ", "no master copy"),
        ("in sizes", "in sorted(sizes, reverse=True)", "their own order"),
        (
            "size in sizes:\n        loads[loads.index(min(loads))]",
            "i, size in enumerate(sizes):\n        loads[i % N]",
            "take turns",
        ),
    ],
    "clip_shards": [
        ("simulated.all_reduce(", "(", "own shard's norm"),
        (".clamp(max=1)", "", "left as it is"),
        (
            "simulated.all_reduce([shard.square().sum() for shard in shards])",
            "[t**2 for t in simulated.all_reduce([shard.norm() for shard in shards])]",
            "Norms do not add up",
        ),
        ("    squares =", "    simulated.all_gather(shards)\n    squares =", "One number"),
    ],
    "consolidate": [("    N =", "    simulated.all_gather(shards)\n    N =", "each element once")],
    "shampoo_state_bytes": [
        ("4 * sum", "sum", "Each has 4 bytes"),
        ("2 * (p * q + p * p + q * q)", "2 * p * q + p * p + q * q", "kept too"),
        ("p * q + ", "", "m and v are missing"),
        ("2 * (", "(", "two matrices of each shape"),
        ("4 * sum", "rows % 2 * 2 * sum", "number is wrong"),  # half, but only by coincidence
        ("(p * q + p * p + q * q)", "3 * block_size**2", "not padded"),
        ("in widths)", "in widths if p == q == block_size)", "edges are missing"),
    ],
    "orthogonalize": [
        ("-0.25", "-0.5", "inverts the singular values"),
        (" @ root(G.T @ G)", "", "both L and R"),
        ("-0.25", "0.25", "power is negative"),
    ],
    "owners_sgd_step": [
        ("total.norm()", "len(w)", "that block's norm"),
        ("total.norm()", "torch.cat(totals).norm()", "whole norm"),
        ("    steps =", "    simulated.all_gather(g)\n    steps =", "nothing is padded"),
    ],
    "graft": [("s.norm() if s.any() else s", "(s.norm() + 1e-8)", "too short")],
    "count_syncs": [
        ("syncs += 1", "syncs += t <= len(lrs)", "ends in a sync too"),
        (" ** 2", "", "linear rule"),
        (", min_h) if", ", 1) if", "shorter than min_h"),
        (" if lrs[t] else len(lrs)", "", "nothing drifts"),
    ],
    "local_round": [
        ("[total / N for total in simulated.all_reduce(w)]", "w", "never average"),
        ("total / N", "total", "4× too large"),
        (
            "        w = [",
            "        w = [t / N for t in simulated.all_reduce(w)]\n        w = [",
            "That is data parallel",
        ),
    ],
    "diloco_sync": [
        ("start[r] - mean[r]", "mean[r] - start[r]", "sign is wrong"),
        ("[start[r] - lr", "[mean[r] - lr", "round's start"),
        ("    mean =", "    simulated.all_reduce(start)\n    mean =", "already share"),
    ],
    "sync_with_adam": [
        ("for row in range(3))", "for row in range(1)) + (m, v)", "averaged too"),
        ("    totals =", "    simulated.all_reduce(m)\n    totals =", "took 2 collectives"),
    ],
    "mean_of_normalized": [
        ("own.norm()", "(sum(g) / len(g)).norm()", "before the mean"),
        ("total / len(g)", "total", "4× too large"),
    ],
    "raw_from_shards": [
        ("simulated.all_reduce(parts)", "parts", "only its own columns"),
        ("s.mean(", "s.sum(", "mean, not the sum"),
        (
            "s.square().sum(dim=1)]) for s in shards]\n    return [dots / squares.sqrt()",
            "s.norm(dim=1)]) for s in shards]\n    return [dots / squares",
            "Norms do not add up",
        ),
        (
            "[dots / squares.sqrt() for dots, squares in simulated.all_reduce(parts)]",
            "simulated.all_reduce([dots / squares.sqrt() for dots, squares in parts])",
            "Ratios do not add up",
        ),
    ],
    "hand_back": [("place[r]", "r", "order of places")],
    "fewest_ranks": [
        ("-(-12 * psi // spare)", "12 * psi // spare", "not quite enough"),
        ("-(-12 * psi // spare)", "12 * psi / spare", "whole number"),
        ("-(-12 * psi // spare)", "-(-16 * psi // gpu_bytes)", "stage 3"),
        (" if spare > 0 else 0", "", "return 0"),
    ],
    "smallest_h": [
        (" * 2 * ", " * ", "two halves"),
        ("4 * psi", "psi", "4 bytes"),
        (" * (N - 1) / N", "", "a little less"),
        ("-(-10 * sync // seconds_a_step)", "10 * sync // seconds_a_step", "Round up"),
    ],
    "half_precision_mean": [
        ("total.float()", "total", "back into float32"),
        (".half()", "", "2 bytes for each"),
    ],
}


@pytest.mark.parametrize(
    ("name", "right", "wrong", "hint"),
    [
        pytest.param(name, *mistake, id=f"{name}: {mistake[2]}")
        for name, mistakes in MISTAKES.items()
        for mistake in mistakes
    ],
)
def test_each_mistake_gets_its_own_hint(name, right, wrong, hint):
    assert SOLUTIONS[name].count(right) == 1
    feedback = check(define(SOLUTIONS[name].replace(right, wrong), name))
    assert feedback.status == "failed" and not feedback
    assert hint in feedback.message


UNPADDED = """    sizes = [len(part) for part in x[0].tensor_split(N)]
    shards = [shard / N for shard in simulated.reduce_scatter(x, sizes)]
    return simulated.all_gather(shards, sizes)
    shards ="""
COUNT_APPENDED = """    both = [torch.cat([own * n, n.view(1)]) for own, n in zip(g, counts)]
    return [total[:-1] / total[-1] for total in simulated.all_reduce(both)]
    sums ="""
RETURNED = "[whole[:psi] for whole in simulated.all_gather(w_shard)], momentum"
DUMMY_BATCHES = """    most = torch.tensor(len(batches))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    total = torch.zeros(())
    for h in batches + [torch.zeros(1, 48)] * (int(most) - len(batches)):
        for shard in shards:
            h = h @ gather(shard).T
        total += h.square().sum()
    return total
    for shard in shards:"""
OTHER_ANSWERS = [
    ("evaluate_sharded", "    for shard in shards:", DUMMY_BATCHES),
    ("unscale_and_clip", "squares.sqrt()", "(squares.sqrt() + 1e-6)"),
    ("weighted_gradient", "    sums =", COUNT_APPENDED),
    ("weighted_gradient", "all_reduce(counts)", "all_reduce([c.to(torch.int8) for c in counts])"),
    ("average", "    shards =", UNPADDED),
    ("zero2_momentum_step", RETURNED, f"[{RETURNED}]"),
    ("fullest_state_bytes", "max(loads)", "torch.tensor(loads).max()"),
    ("fullest_state_bytes", "max(loads)", "torch.tensor(loads).numpy().max()"),
]


@pytest.mark.parametrize(("name", "old", "new"), OTHER_ANSWERS, ids=lambda text: text[:20])
def test_a_right_answer_passes_though_it_is_cheaper_or_differently_shaped(name, old, new):
    assert SOLUTIONS[name].count(old) == 1
    feedback = check(define(SOLUTIONS[name].replace(old, new), name))
    assert feedback, feedback


def test_there_is_no_hint_when_two_mistakes_give_the_same_result():
    wrong = [torch.zeros(1)]
    case = Case("", (0,), [torch.ones(1)], [Mistake(wrong, "Either."), Mistake(wrong, "Or.")])
    assert grade(lambda _: wrong, "", lambda _: [case], 0).message.startswith("The values differ")


def test_no_two_ranks_have_the_same_numbers_in_a_first_case():
    for seed in range(100):
        _, n, x = next(inputs(torch.Generator().manual_seed(seed), (4, 2)))
        assert len({tuple(own.tolist()) for own in x}) == n


def test_feedback_shows_expected_and_actual_by_rank():
    text = repr(check(simulated.all_reduce, "average"))
    assert "expected" in text and "your result" in text and "rank 3" in text


def test_a_learners_error_is_escaped():
    def average(x):
        raise ValueError("<script>")

    html = check(average)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="no exercise called '<lambda>'"):
        check(lambda x: x)
    with pytest.raises(TypeError, match="the function itself"):
        check([torch.ones(1)])


def test_an_empty_input_is_not_taken_for_a_changed_one():
    case = Case("", (torch.empty(0),), [torch.zeros(())])
    assert grade(lambda x: [x.sum()], "", lambda _: [case], 0)
