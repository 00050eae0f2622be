"""The checks of assignment 4: reach a held-out loss for the least cost in bytes and arithmetic."""

import math
import time
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
import torch.distributed as dist

from course_lib.assignments.arithmetic import Arithmetic
from course_lib.assignments.assignment import Assignment, Stage
from course_lib.assignments.bench import Bench
from course_lib.assignments.speedrun_job import (
    LINK,
    MEMORY,
    OPERATIONS_A_SECOND,
    RANKS,
    STEPS,
    TARGET,
    Job,
)
from course_lib.cluster.limits.memory import MemoryLimit
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.traffic import bytes_sent, watching_traffic

# The scores of the methods in solutions/. A test measures them again.
TO_BEAT = {"ZeRO with Adam": 1.52, "local Adam": 0.86, "DiLoCo": 0.58}

_SCORED_SEED = 0
_UNSEEN_SLACK = 2  # how much more the unseen job may cost than the scored one


@dataclass(frozen=True)
class _Run:
    steps: int
    losses: list[float]  # held out, by rank, at the end
    seconds: dict[str, float]  # modelled, by what they are spent on
    clock: float

    @property
    def score(self) -> float:
        return sum(self.seconds.values())


def _train(module: ModuleType, seed: int, most_steps: int) -> _Run:
    rank = dist.get_rank()
    torch.manual_seed(seed + rank)
    job, memory = Job(seed, rank), MemoryLimit(rank, 0)
    memory.bytes = memory.held + MEMORY
    with memory:
        model = job.model()
    parameters, trainer = list(model.parameters()), None
    judges = dist.new_group()  # so that the checker's calls never pair up with the learner's
    seconds, clock = torch.zeros(3, dtype=torch.float64), 0.0
    with watching_traffic() as traffic:
        for step in range(most_steps + 1):  # noqa: B007
            started = time.perf_counter()
            try:
                with traffic.recording() as calls, memory, Arithmetic() as counted:
                    if trainer is None:
                        trainer = module.Trainer(model, job.batch)
                    else:
                        trainer.step()
            except torch.OutOfMemoryError as error:
                error.add_note(
                    "A whole Adam fills the limit by itself. Shard the state, keep less of it, "
                    "or take smaller batches."
                )
                raise
            clock += time.perf_counter() - started
            own = [
                (counted.products + counted.rest) / OPERATIONS_A_SECOND,
                bytes_sent(calls) / LINK.bandwidth,
                sum(call.hops for call in calls) * LINK.latency,
                job.held_out_loss(parameters),
            ]
            table = torch.zeros(RANKS, 4, dtype=torch.float64)
            table[rank] = torch.tensor(own, dtype=torch.float64)
            dist.all_reduce(table, group=judges)
            seconds += table[:, :3].amax(dim=0)  # each is the busiest rank's
            losses = table[:, 3].tolist()
            if not all(map(math.isfinite, losses)) or max(losses) <= TARGET:
                break
    dist.destroy_process_group(judges)
    spent = dict(zip(("arithmetic", "bytes", "latency"), seconds.tolist(), strict=True))
    return _Run(step, losses, spent, clock)


def _finished_run(bench: Bench, seed: int) -> _Run:
    """Every stage needs the same runs, so each is made once, even if it fails."""
    if (key := f"run {seed}") not in bench.kept:
        try:
            bench.kept[key] = bench.run(RANKS, _train, seed, STEPS, link=LINK)[0]
        except Fault as fault:
            bench.kept[key] = fault
    if isinstance(run := bench.kept[key], Fault):
        raise run
    losses = ", ".join(f"{loss:.3g}" for loss in run.losses)
    if not all(map(math.isfinite, run.losses)):
        raise Fault(f"It diverged. After call {run.steps}, the ranks' losses are {losses}.")
    if max(run.losses) > TARGET:
        hint = "Every rank's model is judged."
        if not run.seconds["bytes"]:
            hint = "The ranks never communicate, and each sees only its own region of the inputs."
        elif max(run.losses) > 1.05 * min(run.losses):
            hint = "The ranks' models differ. Does what each rank learns reach all the others?"
        raise Fault(
            f"It did not reach a held-out loss of {TARGET} in {STEPS:,} calls. The ranks' losses "
            f"are {losses}. {hint}"
        )
    return run


def _describe(run: _Run) -> str:
    parts = ", ".join(f"{seconds:.3f} of {kind}" for kind, seconds in run.seconds.items())
    return (
        f"{run.score:.3f} modelled seconds, in {run.steps} calls of step(): {parts}. The clock "
        f"said {run.clock:.1f} s, on the emulated link and with every operation being counted."
    )


def _unseen(bench: Bench) -> _Run:
    return _finished_run(bench, _SCORED_SEED + 1 + abs(bench.seed))


def _scored(bench: Bench) -> _Run:
    unseen, run = _unseen(bench), _finished_run(bench, _SCORED_SEED)
    if unseen.score > _UNSEEN_SLACK * run.score:
        raise Fault(
            f"It costs {run.score:.3f} on the scored job, but {unseen.score:.3f} on an unseen one. "
            f"A score counts only if that is at most {_UNSEEN_SLACK}× as much, since otherwise the "
            "method is fitted to one seed."
        )
    bench.kept |= {"score": run.score, "clock": run.clock}
    return run


def reach(bench: Bench, N: int) -> str:
    return f"On an unseen job, it took {_describe(_unseen(bench))}"


def beat(name: str, bench: Bench, N: int) -> str:
    run = _scored(bench)
    if run.score >= TO_BEAT[name]:
        largest = max(run.seconds, key=run.seconds.__getitem__)
        raise Fault(
            f"It is not under {TO_BEAT[name]}, and its largest cost is {largest}. The score is "
            f"{_describe(run)}"
        )
    return f"It is under {TO_BEAT[name]}. The score is {_describe(run)}"


ASSIGNMENT = Assignment(
    4,
    "The speedrun",
    "a4_speedrun.py",
    [
        Stage("reach the loss", 20, reach, [RANKS], also_on_two=False),
        *(
            Stage(f"beat {name}", 20, partial(beat, name), [RANKS], also_on_two=False)
            for name in TO_BEAT
        ),
    ],
    TO_BEAT,
)
