"""The checks of assignment 2: ZeRO's three stages under a memory limit, and a checkpoint."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from course_lib.assignments.assignment import Assignment, Stage
from course_lib.assignments.bench import Bench
from course_lib.assignments.models import (
    INPUTS,
    OUTPUTS,
    WRONG_MEANS,
    Residual,
    backward_for_all,
    loss_of,
    one_all_reduce,
    seeded,
)
from course_lib.assignments.values import History, Values, check_history, copied, weights_of
from course_lib.cluster.limits.memory import MemoryLimit
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.traffic import bytes_sent, watching_traffic

_LAYERS, _BATCH, _SPARE_LAYERS, _SPARE_BYTES = 44, 2, 10, 1.1
# With its usual eps, Adam would hide a gradient of the wrong scale.
_ADAM: dict[str, Any] = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.05}
_TOO_MUCH = {
    1: "A rank may keep Adam's m and v only for its own shard, and may flatten only a layer at a "
    "time. Remember that a slice keeps its whole tensor alive.",
    2: "Whole gradients must not pile up. Reduce each layer's during backward, keep this rank's "
    "shard of it, and set the layer's .grad to None.",
    3: "A layer's whole weights may exist only while it computes. Autograd saves them for "
    "backward, so giving p.data another tensor does not free them.",
}


class _Layer(nn.Module):
    """It shows the checker its weights while it computes, which is when they must be whole."""

    def __init__(self, body: nn.Module, place: int, show: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self.body, self._place, self._show = body, place, show
        self._names = [name for name, _ in self.named_parameters()]

    def forward(self, x: Tensor) -> Tensor:
        for name in self._names:
            p = attrgetter(name)(self)
            if p.untyped_storage().nbytes() < max(p.nbytes, 1):
                raise Fault(f"Layer {self._place} began to compute while {name} was still freed.")
            self._show(f"{self._place}.{name}", p)
        return self.body(x)


def _model(seed: int, show: Callable[[str, Tensor], None] = lambda *_: None) -> nn.Sequential:
    with seeded(seed) as draw:
        width = draw.randrange(101, 111)
        bodies = [Residual(width, draw.randrange(100, 110)) for _ in range(_LAYERS - 2)]
        layers = [nn.Linear(INPUTS, width), *bodies, nn.Linear(width, OUTPUTS)]
    return nn.Sequential(*(_Layer(body, place, show) for place, body in enumerate(layers)))


def _limit(model: nn.Sequential, stage: int, N: int) -> int:
    """Whole weights and gradients as the stage allows, a shard of all four vectors, and spare."""
    sizes = [sum(p.nbytes for p in layer.parameters()) for layer in model]
    return (3 - stage) * sum(sizes) + 4 * sum(sizes) // N + _SPARE_LAYERS * max(sizes)


def _train(
    module: ModuleType,
    seed: int,
    stage: int,
    steps: Sequence[int],
    load: Path | None = None,
    save: Path | None = None,
) -> tuple[History, float]:
    """The weights before each step and after the last, and the most bytes sent in a step."""
    rank, N, sent = dist.get_rank(), dist.get_world_size(), [0.0]
    history: list[Values] = []
    memory = MemoryLimit(rank, 0)
    left_over = memory.held  # by earlier jobs, if the learner's code kept something of them alive

    def show(name: str, p: Tensor) -> None:
        if name not in history[-1]:  # a layer may be run again in backward
            history[-1][name] = copied(p)

    model = _model(seed, show)
    limits = {own: _limit(model, own, N) for own in (1, 2, 3)}

    @contextmanager
    def limited(doing: str, stage: int = stage, hint: str = "") -> Iterator[None]:
        memory.bytes = left_over + limits[stage]
        try:
            with memory:
                yield
        except torch.OutOfMemoryError as error:
            error.add_note(f"That was during {doing}. {hint or _TOO_MUCH[stage]}")
            raise

    with watching_traffic() as traffic:
        with limited("__init__", min(stage, 2), _TOO_MUCH[1]):  # it is given a whole model
            for p in model.parameters():
                p.detach()  # so that the limit has seen every weight
            zero = module.Zero(model, stage, **_ADAM)
        if load:
            with limited("load()", hint="Read the checkpoint one layer at a time."):
                zero.load(load)
        for step in steps:
            history.append({})
            with traffic.recording() as calls:
                with limited("forward"):
                    loss = loss_of(zero.forward, seed, step, rank, _BATCH)
                with limited("backward"):
                    loss.backward()
                with limited("step()"):
                    zero.step()
            sent.append(bytes_sent(calls))
        history.append({})
        with limited("a forward pass under no_grad"), torch.no_grad():
            loss_of(zero.forward, seed, 0, rank, _BATCH)
        if save:
            with limited("save()", hint="No rank has room for the whole state. Save shards."):
                zero.save(save)
    if any(len(values) < 4 * _LAYERS - 4 for values in history):
        raise Fault("forward() must run every layer of the model that it was given.")
    return history, max(sent)


def _expected(seed: int, ranks_by_step: Sequence[int], mistake: str = "") -> History:
    """Adam in one process, on the mean of the ranks' gradients, or else with a known mistake."""
    model = _model(seed)
    optimizer, history = torch.optim.Adam(model.parameters(), **_ADAM), [weights_of(model)]
    for step, N in enumerate(ranks_by_step):
        backward_for_all(model, seed, step, N, _BATCH, mistake)
        if step == len(ranks_by_step) - 1:
            for state in optimizer.state.values():
                for key in {"no count": ["step"], "no state": list(state)}.get(mistake, []):
                    state[key].zero_()
        optimizer.step()
        if mistake != "kept":
            optimizer.zero_grad()
        history.append(weights_of(model))
    return history


def _stage(stage: int, bench: Bench, N: int) -> str:
    try:
        histories, sent = zip(*bench.run(N, _train, bench.seed, stage, range(2)), strict=True)
    except Fault as fault:
        if stage == 3 and re.search("SIGSEGV|storage of size 0|not allocated", str(fault)):
            hint = (
                "Something used a tensor whose storage is freed. Is a layer gathered for backward?"
            )
            raise fault.introduced(hint) from None
        raise
    hints = WRONG_MEANS | {
        "kept": "The last step's gradient is still there. step() must clear it.",
        "no count": "Adam's bias correction needs the number of steps so far.",
        "no state": "Adam's m and v are forgotten between steps.",
    }
    train = partial(_expected, bench.seed, [N, N])
    check_history(histories, train(), {hint: partial(train, key) for key, hint in hints.items()})

    model = _model(bench.seed)
    one = one_all_reduce(sum(p.nbytes for p in model.parameters()), N)
    ratio, budget = sum(sent) / N / one, (1.5 if stage == 3 else 1) * _SPARE_BYTES
    if ratio > budget:
        raise Fault(
            f"The weights are right, but a step sends {ratio:.2f}× the bytes of one all-reduce of "
            f"the model, and the budget is {budget:.2f}×. A rank needs only its own shard of the "
            "summed gradient, and whole weights only "
            + ("once in forward and once in backward." if stage == 3 else "once, after the step.")
        )
    return (
        f"It matches Adam in one process. On {N} ranks it fits in "
        f"{_limit(model, stage, N) / 1e6:.1f} MB, and sends {ratio:.2f}× one all-reduce."
    )


def _resume(stage: int, bench: Bench, N: int) -> str:
    folder, then = bench.new_folder(), 7 - N  # from 3 ranks to 4, and from 4 to 3
    before = bench.run(N, _train, bench.seed, stage, range(2), None, folder)
    train = partial(_expected, bench.seed, [N, N, then])
    expected = train()
    check_history([history for history, _ in before], expected[:3], {})

    needed = 3 * sum(values.nbytes for values in expected[0].values())
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if not size:
        raise Fault("save() wrote nothing into its folder.")
    if size > 1.25 * needed:
        raise Fault(
            f"The checkpoint has {size:,} bytes, but the weights, m and v need only {needed:,}. "
            "Does every rank save whole tensors? torch.save of a slice writes all that it is a "
            "slice of, so .clone() it."
        )
    hints = {
        "no count": "The number of steps was not restored, and Adam's bias correction needs it.",
        "no state": "The weights were restored, but Adam's m and v were not.",
    }
    try:
        after = bench.run(then, _train, bench.seed, stage, [2], folder)
        histories = [[*expected[:2], *history] for history, _ in after]
        check_history(histories, expected, {h: partial(train, key) for key, h in hints.items()})
    except Fault as fault:
        story = f"It saved after step 2. Then it failed on the {then} ranks that loaded the files."
        if not any(known in str(fault) for known in ("Out of memory", *hints.values())):
            story += " Their shards have other bounds, and other padding."
        raise fault.introduced(story) from None
    return f"A checkpoint of {size / 1e6:.1f} MB resumes on 4 ranks from 3, and on 3 from 4."


ASSIGNMENT = Assignment(
    2,
    "ZeRO from stage 1 to 3",
    "a2_zero.py",
    [
        Stage("shard the state", 20, partial(_stage, 1)),
        Stage("shard the gradients", 15, partial(_stage, 2)),
        Stage("shard the weights", 25, partial(_stage, 3)),
        Stage("resume", 10, partial(_resume, 1), also_on_two=False),
        Stage("resume with sharded weights", 10, partial(_resume, 3), also_on_two=False),
    ],
)
