"""Check a learner's own way of combining gradients, written as two twins, and count its cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from course_lib.cluster import Cluster, current_device
from course_lib.collectives import Trace
from course_lib.collectives.backend import rank_and_world_size
from course_lib.experiments.comparison import check_twins, compare
from course_lib.experiments.report import Match
from course_lib.experiments.workloads import Workload
from course_lib.threads import one_thread

__all__ = ["Trial", "try_method"]


@dataclass(frozen=True)
class Trial:
    match: Match
    losses: list[float]  # held out, by step, on rank 0
    trace: Trace  # of all ranks, through all steps
    ranks_agree: bool = True  # whether they end with the same weights as each other


def try_method(
    simulated: Callable[[list[Tensor]], Sequence[Tensor]],
    real: Callable[[Tensor], Tensor],
    cluster: Cluster,
    workload: Workload,
    steps: int = 40,
    lr: float = 0.01,
) -> Trial:
    """Train by w ← w − lr·direction with each twin. Raise unless weights and traffic match.

    `simulated` takes the ranks' flat gradients and returns their directions, both by rank. `real`
    takes this rank's gradient and returns its direction.
    """
    N = cluster.world_size

    def on_a_rank() -> tuple[list[list[Tensor]], list[float], Trace]:
        return _train(lambda g: [real(g[0])], [rank_and_world_size()[0]], N, workload, steps, lr)

    expected, _, trace = _train(simulated, range(N), N, workload, steps, lr)
    histories, losses, traces = zip(*cluster.run(on_a_rank), strict=True)
    weights = [[own for (own,) in step] for step in zip(*histories, strict=True)]
    named = [{f"step {n}": step for n, step in enumerate(run, 1)} for run in (expected, weights)]
    match = check_twins(named[0], named[1], device=cluster.device, levels=("rank",))
    if (merged := Trace.merge(traces)) != trace:
        raise AssertionError(
            f"The twins send different things: {trace.total_bytes:,} bytes in {len(trace.events)} "
            f"collectives when simulated, and {merged.total_bytes:,} in {len(merged.events)} for "
            "real. Only the collectives of course_lib are counted."
        )
    return Trial(match, losses[0], trace, bool(compare([weights[-1][0]] * N, weights[-1])))


@one_thread()
def _train(
    combine: Callable[[list[Tensor]], Sequence[Tensor]],
    ranks: Iterable[int],
    world_size: int,
    workload: Workload,
    steps: int,
    lr: float,
) -> tuple[list[list[Tensor]], list[float], Trace]:
    models = {r: workload.model().to(current_device()) for r in ranks}
    history, losses, trace = [], [], Trace()
    for step in range(1, steps + 1):
        g = []
        for r, model in models.items():
            loss = workload.loss(model, workload.batch(step, r, world_size))
            g.append(parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))))
        with trace:
            directions = combine(g)
        if isinstance(directions, Tensor) and directions.dim() < 2:
            raise ValueError(
                f"The simulated twin must return a list of {len(g)} directions, one for each rank, "
                "and not one tensor."
            )
        shapes = [tuple(getattr(direction, "shape", ())) for direction in directions]
        if shapes != [own.shape for own in g]:
            raise ValueError(
                f"Each rank's direction must be a vector of {len(g[0]):,} numbers, but the shapes "
                f"are {shapes}. Is there padding to drop?"
            )
        for model, direction in zip(models.values(), directions, strict=True):
            params = [p.detach() for p in model.parameters()]
            for p, part in zip(params, direction.split([p.numel() for p in params]), strict=True):
                p.sub_(part.view(p.shape).to(p.dtype), alpha=lr)
        history.append([parameters_to_vector(m.parameters()).detach() for m in models.values()])
        losses.append(workload.held_out_loss(next(iter(models.values()))))
    return history, losses, trace
