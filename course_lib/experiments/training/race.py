"""A race: several optimizers train one workload on real ranks, and each leaves a curve.

The racers take turns, a few steps at a time. So their curves grow together, and a slow spell on the
machine falls on all of them.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from course_lib.cluster import Cluster, RankError, current_device
from course_lib.collectives import Trace
from course_lib.collectives.cost import Link
from course_lib.experiments.data.workloads import Workload
from course_lib.experiments.training.loops import loss_at
from course_lib.experiments.training.runs import clock
from course_lib.local_sgd import LocalSGD, lr_curve
from course_lib.local_sgd.schedule import check_count
from course_lib.optimizers import RealOptimizer

Racer = Callable[[nn.Module], Any]


class Point(NamedTuple):
    """Where a racer stands after a turn."""

    step: int
    loss: float  # of rank 0's model, on the held-out data
    sent: float  # the bytes so far, from an average rank
    seconds: float  # of training so far, leaving out the time to evaluate and to draw


@dataclass(repr=False)
class Race:
    """The settings of a race, and its curves once it has run. It starts and ends its own ranks.

    Attributes:
        racers: by name, a function from a model to one of this course's real optimizers, such as
            `partial(Shampoo, lr=0.02)`. Each starts from the same weights and sees the same
            batches.
        decay, warmup_steps: as for `lr_curve`. The peak is the rate that a racer was built with.
        clip: the largest norm that a gradient may have, or None.
        link, ranks_per_node, device: as for `Cluster`.
        turns: how many points a curve gets.
        stop_at: a racer leaves the race once its loss is this low.
        curves: by name, a `Point` for each turn so far.
        peaks: by name, the peak learning rate of the racer's first group.
        models: by name, rank 0's model on the CPU, for each racer that has taken all its steps.
    """

    workload: Workload
    racers: Mapping[str, Racer]
    world_size: int
    steps: int
    _: KW_ONLY
    decay: str = "linear"
    warmup_steps: int = 0
    clip: float | None = None
    link: Link | str | None = None
    ranks_per_node: int = 1
    device: str = "cpu"
    turns: int = 20
    stop_at: float | None = None
    curves: dict[str, list[Point]] = field(default_factory=dict, init=False)
    peaks: dict[str, float] = field(default_factory=dict, init=False)
    models: dict[str, nn.Module] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.racers, Mapping) and self.racers):
            raise TypeError('racers must be a dict with at least one entry, such as {"name": ...}.')
        for name, racer in self.racers.items():
            if not (isinstance(name, str) and callable(racer)):
                raise TypeError(
                    "Each racer needs a string as its name, and a function that builds an "
                    f"optimizer from a model, such as partial(Shampoo, lr=0.02). {name!r} has a "
                    f"{type(racer).__name__}."
                )
        check_count("steps", self.steps, 1)
        check_count("turns", self.turns, 1)
        if self.warmup_steps >= self.steps:
            raise ValueError(
                f"The race has {self.steps} steps, which must be more than its "
                f"{self.warmup_steps} steps of warm-up."
            )
        lr_curve(self.decay, 1, self.steps, self.warmup_steps)

    def run(self) -> "Race":
        """Run the race from its start, and show nothing."""
        for _ in self.by_turn():
            pass
        return self

    def by_turn(self) -> Iterator[float]:
        """Run the race from its start. After each racer's turn, yield the share that is done."""
        self.curves, self.peaks, self.models = {name: [] for name in self.racers}, {}, {}
        ends = sorted({math.ceil(self.steps * n / self.turns) for n in range(1, self.turns + 1)})
        turns = [(end, name) for end in ends for name in self.racers]
        limits: Any = {"link": self.link, "ranks_per_node": self.ranks_per_node}
        with Cluster(self.world_size, self.device, **limits) as cluster:
            for name in self.racers:
                self.peaks[name] = _on_ranks(cluster, _line_up, name, self)[0]
            for done, (end, name) in enumerate(turns, start=1):
                if self.stop_at is None or self.reached(name, self.stop_at) is None:
                    losses, sent, seconds = zip(*_on_ranks(cluster, _turn, name, end), strict=True)
                    point = Point(end, losses[0], statistics.mean(sent), max(seconds))
                    self.curves[name].append(point)
                    if end == self.steps:
                        self.models[name] = self.workload.model()
                        self.models[name].load_state_dict(cluster.run(_weights, name)[0])
                    yield done / len(turns)

    def reached(self, name: str, loss: float) -> Point | None:
        """The first point at which this racer's loss was `loss` or lower, if there is one."""
        if name not in self.curves:
            known = ", ".join(map(repr, self.curves)) or "none, since the race has not been run"
            raise ValueError(f"No racer called {name!r} has a curve. There are: {known}.")
        return next((point for point in self.curves[name] if point.loss <= loss), None)

    def __repr__(self) -> str:
        return f"<Race of {', '.join(self.racers)}: {self.steps} steps on {self.world_size} ranks>"


def _on_ranks(cluster: Cluster, function: Callable[..., Any], name: str, *args: Any) -> list[Any]:
    try:
        return cluster.run(function, name, *args)
    except RankError as error:
        error.add_note(f"\nThat happened to the racer {name!r}, and has ended the race.")
        raise


# The rest runs on the ranks.


class _Runner:
    """One racer's model and optimizer, which a rank keeps between turns."""

    def __init__(self, race: Race, name: str) -> None:
        self.race, self.model = race, race.workload.model().to(current_device())
        self.optimizer = race.racers[name](self.model)
        if not isinstance(self.optimizer, RealOptimizer):
            raise TypeError(
                "A racer must build one of this course's real optimizers, so that its ranks talk "
                f"and its bytes are counted. This one built a {type(self.optimizer).__name__}. For "
                "a plain one, use partial(DataParallelOptimizer, optimizer_class=...)."
            )
        self.peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.share_of_peak = lr_curve(race.decay, 1, race.steps, race.warmup_steps)
        self.steps_done, self.sent, self.seconds = 0, 0, 0.0

    def train(self, end: int) -> None:
        started = clock(current_device())  # the ranks get a call together, so no barrier is needed
        with Trace() as trace:
            while self.steps_done < end:
                self._step()
            if end == self.race.steps and isinstance(self.optimizer, LocalSGD):
                self.optimizer.synchronize()
        with self.optimizer.gathered():
            self.seconds += clock(current_device()) - started
        self.sent += trace.total_bytes

    def _step(self) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.share_of_peak(self.steps_done)
        self.steps_done += 1
        place = self.steps_done, dist.get_rank(), dist.get_world_size()
        loss_at(self.race.workload, self.model, *place).backward()
        if self.race.clip is not None:
            self.optimizer.clip_grad_norm_(self.race.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()


_runners: dict[str, _Runner] = {}


def _line_up(name: str, race: Race) -> float:
    _runners[name] = _Runner(race, name)
    return _runners[name].peaks[0]


def _weights(name: str) -> dict[str, Any]:
    return _runners[name].model.state_dict() if dist.get_rank() == 0 else {}


def _turn(name: str, end: int) -> tuple[float, int, float]:
    runner = _runners[name]
    runner.train(end)
    loss = runner.race.workload.held_out_loss(runner.model) if dist.get_rank() == 0 else math.nan
    return loss, runner.sent, runner.seconds
