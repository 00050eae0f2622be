"""The checks of assignment 3: distributed Muon, within budgets of bytes and balance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Literal

import torch
import torch.distributed as dist

from course_lib.assignments.arithmetic import Arithmetic
from course_lib.assignments.assignment import Assignment, Stage
from course_lib.assignments.bench import Bench
from course_lib.assignments.models import (
    OUTPUTS,
    WRONG_MEANS,
    Residual,
    Tower,
    backward_for_all,
    loss_of,
    one_all_reduce,
    seeded,
)
from course_lib.assignments.values import History, check_history, weights_of
from course_lib.cluster.limits.memory import MemoryLimit
from course_lib.exercises.toolkit.costs import greedy_load
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.traffic import Call, bytes_sent, watching_traffic
from course_lib.muon import newton_schulz

_LR, _MOMENTUM, _ITERATIONS, _STEPS, _BATCH = 0.02, 0.75, 5, 2, 16
_SPARE_WORK, _SPARE_STATE, _SPARE_BALANCE, _SPARE_BYTES, _SPARE_GIANT = 1.1, 1.25, 1.1, 1.3, 1.25

_Kind = Literal["mixed", "thin", "two matrices", "giant"]  # of model


@dataclass(frozen=True)
class _Run:
    history: History
    work: int  # in the products of one step
    kept: int  # bytes between steps, beyond the weights
    calls: list[Call]  # of one step


def _model(seed: int, kind: _Kind) -> Tower:
    with seeded(seed) as draw:
        if kind == "giant":
            model = Tower(draw.randrange(14, 18), [20, draw.randrange(3000, 3500), 9, 17])
            model.get_submodule("blocks.1.down").requires_grad_(False)
            return model
        width = draw.randrange(41, 47)
        if kind == "two matrices":
            model = Tower(width, [])
            for p in model.parameters():
                p.requires_grad_(p.ndim == 2)
            return model
        # These differ so much in cost that assigning them in turn is far from even.
        hidden = [draw.randrange(low, low + 4) for low in (9, 60, 5, 16, 50, 7, 12, 70, 20, 90)]
        model = Tower(width, hidden)
        # Then the matrix before this one gets a gradient of exactly zero, in the first step.
        model.get_parameter("blocks.0.down.weight").data.zero_()
        if kind == "thin":  # two matrices that have the most elements, and cost little
            thin = Residual(OUTPUTS, draw.randrange(1800, 2000))
            model.add_module("last", torch.nn.Sequential(model.last, thin))
    return model


def _trained(model: Tower) -> list[torch.nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def _train(module: ModuleType, seed: int, kind: _Kind) -> _Run:
    rank, model = dist.get_rank(), _model(seed, kind)
    history, memory = [weights_of(model)], MemoryLimit(rank, 2**62)
    before = memory.held
    with watching_traffic() as traffic, memory:
        optimizer = module.Muon(_trained(model), _LR, _MOMENTUM)
        for step in range(_STEPS):
            loss_of(model, seed, step, rank, _BATCH).backward()
            with traffic.recording() as calls, Arithmetic() as counted:
                optimizer.step()
            model.zero_grad()
            history.append(weights_of(model))
    return _Run(history, counted.products, memory.held - before, calls)


def _expected(seed: int, kind: _Kind, N: int, mistake: str = "") -> History:
    """Muon in one process, on the mean of the ranks' gradients, or else with a known mistake."""
    model = _model(seed, kind)
    history, momenta = [weights_of(model)], [torch.zeros_like(p) for p in _trained(model)]
    for step in range(_STEPS):
        backward_for_all(model, seed, step, N, _BATCH, mistake)
        for p, M in zip(_trained(model), momenta, strict=True):
            assert p.grad is not None
            M.lerp_(p.grad, 1 - _MOMENTUM)
            X = M if mistake == "no look-ahead" else p.grad.lerp(M, _MOMENTUM)
            if p.ndim == 2:
                scale = 1 if mistake == "no scale" else 0.2 * max(p.shape) ** 0.5
                X = scale * newton_schulz(X, _ITERATIONS)
            p.data -= _LR * X
            if mistake == "no momentum":
                M.zero_()
        model.zero_grad()
        history.append(weights_of(model))
    return history


def _checked_run(bench: Bench, N: int, kind: _Kind = "mixed") -> Sequence[_Run]:
    """Stages 1 to 4 look at different sides of one run."""
    if (key := f"{N} {kind}") not in bench.kept:
        runs = bench.run(N, _train, bench.seed, kind)
        hints = WRONG_MEANS | {
            "no look-ahead": "The step follows M itself. It should look ahead, as X does.",
            "no scale": "A matrix's step lacks its factor of 0.2 √max(rows, columns).",
            "no momentum": "The momentum is forgotten between steps.",
        }
        train = partial(_expected, bench.seed, kind, N)
        mistakes = {hint: partial(train, mistake) for mistake, hint in hints.items()}
        check_history([run.history for run in runs], train(), mistakes)
        bench.kept[key] = runs
    return bench.kept[key]


def _costs(seed: int, kind: _Kind = "mixed") -> list[int]:
    """The operations in the products that orthogonalize each matrix, the cheaper way round."""
    shapes = [sorted(p.shape) for p in _trained(_model(seed, kind)) if p.ndim == 2]
    return [_ITERATIONS * (4 * m * m * n + 2 * m**3) for m, n in shapes]


def _model_bytes(seed: int, kind: _Kind = "mixed") -> int:
    return sum(p.nbytes for p in _trained(_model(seed, kind)))


def _loads(runs: Sequence[_Run]) -> str:
    return "\n".join(f"  rank {r}: {run.work:>13,} operations" for r, run in enumerate(runs))


def step(bench: Bench, N: int) -> str:
    _checked_run(bench, N)
    return "Every rank's weights match those of Muon in one process."


def owners(bench: Bench, N: int) -> str:
    runs = _checked_run(bench, N)
    work = sum(run.work for run in runs) / sum(_costs(bench.seed))
    if work > _SPARE_WORK:
        hint = "Form X Xᵀ on the short side, by transposing a tall matrix."
        if work > 0.95 * N:
            hint = "Every rank orthogonalizes every matrix. Give each matrix one owner."
        raise Fault(
            f"The weights are right, but the ranks together do {work:.2f}× the arithmetic that one "
            f"process needs, and the budget is {_SPARE_WORK}×. {hint}"
        )
    kept = sum(run.kept for run in runs) / _model_bytes(bench.seed)
    if kept > _SPARE_STATE:
        raise Fault(
            f"Between steps, the ranks together keep {kept:.2f}× the bytes of one momentum for the "
            f"model, and the budget is {_SPARE_STATE}×. Only a matrix's owner needs its momentum, "
            "and messages can be let go after the step."
        )
    return f"The ranks together do {work:.2f}× one process's work, and keep {kept:.2f}× its state."


def _balanced(bench: Bench, N: int, kind: _Kind, hint: str) -> float:
    """The busiest rank's work, as a multiple of an even share."""
    runs, costs = _checked_run(bench, N, kind), _costs(bench.seed, kind)
    busiest, budget = max(run.work for run in runs), int(_SPARE_BALANCE * greedy_load(costs, N))
    if busiest > budget:
        raise Fault(
            f"The work is not balanced. The busiest rank does {busiest:,} operations, and the "
            f"budget is {budget:,}. {hint}\n{_loads(runs)}"
        )
    return busiest * N / sum(costs)


def balance(bench: Bench, N: int) -> str:
    in_order = "Assign by cost, and place the costly matrices while there is room to even them out."
    by_cost = "This model has long, thin matrices. Is a matrix's cost the number of its elements?"
    share = max(_balanced(bench, N, "mixed", in_order), _balanced(bench, N, "thin", by_cost))
    return f"The busiest of {N} ranks does {share:.2f}× an even share."


def _bytes_ratio(runs: Sequence[_Run], model_bytes: int) -> float:
    N = len(runs)
    ratio = sum(bytes_sent(run.calls) for run in runs) / N / one_all_reduce(model_bytes, N)
    if ratio > _SPARE_BYTES:
        raise Fault(
            f"A step sends {ratio:.2f}× the bytes of one all-reduce of the model, and the budget "
            f"is {_SPARE_BYTES}×. Only an owner needs the summed gradient, and each new weight "
            "needs to reach each rank only once."
        )
    return ratio


def traffic(bench: Bench, N: int) -> str:
    owners(bench, N)  # or one all-reduce, with all the work done everywhere, would pass
    runs = _checked_run(bench, N)
    ratio = _bytes_ratio(runs, _model_bytes(bench.seed))
    if (most := max(len(run.calls) for run in runs)) > 4 * N:
        raise Fault(
            f"The bytes are within the budget, but a step makes {most} calls, each of which pays "
            f"the link's latency. The budget is {4 * N}. Send all of an owner's tensors together."
        )
    try:
        _checked_run(bench, N, "two matrices")
    except Fault as fault:
        raise fault.introduced(
            "This model has only two matrices, so a rank may own none."
        ) from None
    return f"A step sends {ratio:.2f}× the bytes of one all-reduce, in {most} calls."


def giant(bench: Bench, N: int) -> str:
    runs = _checked_run(bench, N, "giant")
    share = max(run.work for run in runs) * N / sum(_costs(bench.seed, "giant"))
    if share > _SPARE_GIANT:
        raise Fault(
            f"One matrix is nearly all of this model's work, so no single owner will do. The "
            f"busiest rank does {share:.2f}× an even share, and the budget is {_SPARE_GIANT}×. Cut "
            f"that matrix along its long side.\n{_loads(runs)}"
        )
    ratio = _bytes_ratio(runs, _model_bytes(bench.seed, "giant"))
    return f"The busiest rank does {share:.2f}× an even share, for {ratio:.2f}× one all-reduce."


ASSIGNMENT = Assignment(
    3,
    "Distributed Muon",
    "a3_muon.py",
    [
        Stage("the step", 15, step),
        Stage("owners", 15, owners),
        Stage("balance", 15, balance),
        Stage("traffic", 15, traffic),
        Stage("one giant matrix", 20, giant),
    ],
)
