"""The checks of assignment 1: data parallel from nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import nn

from course_lib.assignments.assignment import Assignment, Stage
from course_lib.assignments.bench import Bench
from course_lib.assignments.models import Tower, loss_of, one_all_reduce, seeded
from course_lib.assignments.values import Values, close, copied, side_by_side
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.traffic import Call, bytes_sent, watching_traffic

_STEPS, _BLOCKS, _LR = 3, 12, 0.05
_SPARE_BYTES = 1.1  # times one all-reduce of the gradients
_HIDDEN_SHARE = 0.7


@dataclass(frozen=True)
class _Job:
    seed: int
    bucket_bytes: int = 20_000
    alike: bool = False  # blocks of one shape, so that two can be mixed up without any error
    path: Callable[[int, int], Sequence[int]] | None = None  # the blocks used, by step and rank

    def model(self, rank: int = 0) -> Tower:
        with seeded(self.seed) as draw:
            width, hidden = draw.randrange(21, 30), [draw.randrange(30, 50) for _ in range(_BLOCKS)]
        with seeded(self.seed, rank):
            model: Any = Tower(width, hidden[:1] * _BLOCKS if self.alike else hidden)
            if not self.alike:
                model.norm = nn.BatchNorm1d(width)
                for buffer in model.buffers():
                    buffer += torch.randint(1, 10**6, buffer.shape)
                model.blocks[2].up.weight.requires_grad_(False)
                model.blocks[5].down.bias = model.blocks[4].down.bias
        # Then the layer before this one gets a gradient of exactly zero, in the first step.
        model.blocks[7].down.weight.data.zero_()
        return model

    def backward(self, model: Tower, step: int, rank: int) -> None:
        model.path = self.path(step, rank) if self.path else model.path
        loss_of(model, self.seed, step, rank).backward()


def _gradients(model: nn.Module) -> Values:
    return {name: copied(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def _build(module: ModuleType, job: _Job) -> Values:
    model = job.model(dist.get_rank())
    before = model.state_dict(keep_vars=True)
    module.DataParallel(model, job.bucket_bytes)
    after = model.state_dict(keep_vars=True)
    if any(after.get(name) is not p for name, p in before.items() if isinstance(p, nn.Parameter)):
        raise Fault("It replaced a parameter, which an optimizer may hold. Change it in place.")
    return {name: copied(tensor) for name, tensor in after.items()}


def _train(module: ModuleType, job: _Job) -> list[tuple[Values, list[Call]]]:
    model, steps = job.model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR)
    with watching_traffic(follow_waits=True) as traffic:
        model.on_backward = traffic.note_computing
        parallel = module.DataParallel(model, job.bucket_bytes)
        for step in range(_STEPS):
            with traffic.recording() as calls:
                job.backward(model, step, dist.get_rank())
                parallel.finish_backward()
            steps.append((_gradients(model), calls))
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(job.path) or step == 0)
    return steps


def _checked_run(bench: Bench, N: int, job: _Job) -> tuple[list[list[Call]], list[int]]:
    """Check every gradient. Returns each rank's calls in each step, and the gradients' sizes."""
    by_rank, model, earlier = bench.run(N, _train, job), job.model(), Values()
    for step in range(_STEPS):
        own = []
        for rank in range(N):
            model.zero_grad()
            job.backward(model, step, rank)
            own.append(_gradients(model))
        means = {}
        for name, p in model.named_parameters():
            parts = [gradients.get(name) for gradients in own]
            for rank in range(N):
                found = by_rank[rank][step][0].get(name)
                if problem := _problem(found, parts, rank, earlier.get(name)):
                    raise Fault(f"In step {step + 1}, rank {rank}'s gradient of {name} {problem}")
            if used := [part for part in parts if part is not None]:
                means[name] = numpy.sum(used, axis=0) / N
                p.data -= _LR * torch.from_numpy(means[name])
        earlier = means
    sizes = [p.nbytes for p in model.parameters() if p.requires_grad]
    steps = [calls for steps in by_rank for _, calls in steps]
    one = one_all_reduce(sum(sizes), N)
    if (most := max(map(bytes_sent, steps))) > _SPARE_BYTES * one:
        raise Fault(
            f"The gradients are right, but a rank sent {most:,.0f} bytes in a step, and one "
            f"all-reduce of them sends {one:,.0f}. Are whole gradients gathered, or sent twice?"
        )
    return steps, sizes


def _problem(found: Any, parts: Sequence[Any], rank: int, earlier: Any) -> str | None:
    """What is wrong with one gradient. `parts` has each rank's own, or None if it had none."""
    N, used = len(parts), [part for part in parts if part is not None]
    if not used:
        if found is None:
            return None
        return (
            "should be None, since no rank computed one. Given zeros, an optimizer with momentum "
            "or weight decay would still move that parameter."
        )
    total = numpy.sum(used, axis=0)
    if found is None:
        hint = "Every rank needs the mean." if total.any() else "Its gradient just happens to be 0."
        return f"is None, but some rank used that parameter. {hint}"
    if close(found, total / N):
        return None
    mistakes = {
        f"It is {N}× too large: summed, not averaged?": total,
        "It is the sum divided by 2, and not by the number of ranks.": total / 2,
        "It was divided twice.": total / N / N,
        "It is this rank's own. Was it sent, waited for, and copied back?": parts[rank],
        "It is the last step's. Is everything reset between steps?": earlier,
    }
    if parts[rank] is not None:
        mistakes["It is this rank's own share. Was it read before wait()?"] = parts[rank] / N
    if len(used) < N:
        hint = "Divide by all the ranks. For one that did not use it, the gradient is zero."
        mistakes = {hint: total / len(used)} if len(used) > 1 else {}
    hints = [hint for hint, gives in mistakes.items() if gives is not None and close(found, gives)]
    return f"is not the mean. {' '.join(hints[:1])}\n{side_by_side(found, total / N)}"


def broadcast(bench: Bench, N: int) -> str:
    job = _Job(bench.seed)
    wanted = job.model().state_dict(keep_vars=True)
    for rank, found in enumerate(bench.run(N, _build, job)):
        for name, tensor in wanted.items():
            if not numpy.array_equal(found[name], copied(tensor)):
                hint = "Every rank must start with what rank 0 had."
                if not isinstance(tensor, nn.Parameter):
                    hint = "It is a buffer, which parameters() leaves out."
                elif not tensor.requires_grad:
                    hint = "It is frozen, but the ranks must still agree on it."
                raise Fault(f"Rank {rank}'s {name} is not the one that rank 0 began with. {hint}")
    return f"Every rank has rank 0's {len(wanted)} parameters and buffers."


def average(bench: Bench, N: int) -> str:
    steps, sizes = _checked_run(bench, N, _Job(bench.seed))
    ratio = max(map(bytes_sent, steps)) / one_all_reduce(sum(sizes), N)
    return f"Every gradient is the mean. A step sends {ratio:.2f}× the bytes of one all-reduce."


def buckets(bench: Bench, N: int) -> str:
    for bucket_bytes in (1_000_000, 2_000, 20_000):
        steps, sizes = _checked_run(bench, N, _Job(bench.seed, bucket_bytes))
        # Two neighbouring buckets hold more than bucket_bytes, or they could have been one.
        most, allowed = max(map(len, steps)), 2 * sum(sizes) // bucket_bytes + 3
        if most > allowed:
            raise Fault(
                f"With bucket_bytes={bucket_bytes:,}, a step made {most} calls for {len(sizes)} "
                f"gradients of {sum(sizes):,} bytes in all, and the budget is {allowed}. Put "
                "several gradients in each call."
            )
        largest = max(call.size for calls in steps for call in calls)
        if largest > bucket_bytes + max(sizes):
            raise Fault(
                f"With bucket_bytes={bucket_bytes:,}, one call carried {largest:,} bytes. A "
                "bucket may go past its size by one gradient at most."
            )
    return f"With buckets of {bucket_bytes:,} bytes, {len(sizes)} gradients took {most} calls."


def overlap(bench: Bench, N: int) -> str:
    steps, _ = _checked_run(bench, N, _Job(bench.seed, 10_000))
    share = min(bytes_sent([c for c in calls if c.hidden]) / bytes_sent(calls) for calls in steps)
    if share < _HIDDEN_SHARE:
        raise Fault(
            f"The gradients are right, but in some step only {share:.0%} of the bytes travelled "
            f"while backward went on, and {_HIDDEN_SHARE:.0%} must. Start each bucket from a hook, "
            "with async_op=True, and wait only in finish_backward(). If you do that already, which "
            "bucket must start first, and when are its gradients ready?"
        )

    def turned(step: int, rank: int) -> list[int]:
        return [(place + rank * (step + 3)) % _BLOCKS for place in range(_BLOCKS)]

    try:
        _checked_run(bench, N, _Job(bench.seed, 2_000, alike=True, path=turned))
    except Fault as fault:
        raise fault.introduced(
            "It fails when the ranks' gradients become ready in different orders. Collectives pair "
            "up by their order alone, so every rank must start its buckets in one order."
        ) from None
    return f"{share:.0%} of the bytes travelled while backward went on, in one order on all ranks."


def unused(bench: Bench, N: int) -> str:
    def some(step: int, rank: int) -> list[int]:
        if step == _STEPS - 1 and rank == 0:  # so it starts all its buckets during backward
            return list(range(_BLOCKS))
        skipped = {(3 * step + rank) % _BLOCKS, _BLOCKS - 1 - step}  # no rank uses the second
        return [place for place in range(_BLOCKS) if place not in skipped and (rank or place != 7)]

    try:
        _checked_run(bench, N, _Job(bench.seed, 10_000, alike=True, path=some))
    except Fault as fault:
        raise fault.introduced(
            "Here the ranks leave different parameters unused. So when backward ends, one may have "
            "started all of its buckets, and another none."
        ) from None
    return "A parameter that some ranks used has the mean, and one that none used has no gradient."


ASSIGNMENT = Assignment(
    1,
    "Data parallel from nothing",
    "a1_data_parallel.py",
    [
        Stage("broadcast", 10, broadcast),
        Stage("average", 15, average),
        Stage("buckets", 15, buckets),
        Stage("overlap", 25, overlap),
        Stage("unused parameters", 15, unused),
    ],
)
