"""Check a learner's own way of combining gradients, written as two twins, and count its cost."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from course_lib.cluster import Cluster, current_device
from course_lib.cluster.processes.packing import pack, unpack
from course_lib.collectives import Trace
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.experiments.checking.comparison import check_twins, compare
from course_lib.experiments.checking.report import Match
from course_lib.experiments.data.workloads import Workload
from course_lib.threads import one_thread


@dataclass(frozen=True)
class Trial:
    match: Match
    losses: list[float]  # held out, by step, on rank 0
    trace: Trace  # of all ranks, through all steps
    ranks_agree: bool  # whether they end with the same weights as each other


def try_method(
    simulated: Callable[..., Sequence[Tensor]],
    real: Callable[..., Tensor],
    cluster: Cluster,
    workload: Workload,
    steps: int = 40,
    lr: float = 0.01,
) -> Trial:
    """Train by w ← w − lr·direction with each twin. Raise unless weights and traffic match.

    `simulated` takes the ranks' flat gradients and returns their directions, both by rank. `real`
    takes this rank's gradient and returns its direction. Either may ask for two more arguments by
    name:

    - `state`: a dict in which a rank keeps things between steps, such as momentum. It is empty at
      the start of each trial. The simulated twin gets a list of them, by rank.
    - `shapes`: the shapes of the tensors that the flat gradient is made of, in order.

    Both twins run as copies, so a trial leaves the notebook's variables as they were.
    """
    N = cluster.world_size
    shapes = [p.shape for p in workload.model().parameters()]

    def on_a_rank() -> tuple[list[list[Tensor]], list[float], Trace]:
        rank, twin = rank_and_world_size()[0], _supplied(real, state={}, shapes=shapes)
        return _train("real", lambda g: [twin(g[0])], [rank], N, workload, steps, lr)

    twin = _supplied(_copy(simulated), state=[{} for _ in range(N)], shapes=shapes)
    expected, _, trace = _train("simulated", twin, range(N), N, workload, steps, lr)
    histories, losses, traces = zip(*cluster.run(on_a_rank), strict=True)
    weights = [[own for (own,) in step] for step in zip(*histories, strict=True)]
    named = [{f"step {n}": step for n, step in enumerate(run, 1)} for run in (expected, weights)]
    if (merged := Trace.merge(traces)) != trace:
        raise AssertionError(
            f"The twins send different things: {trace.total_bytes:,} bytes in {len(trace.events)} "
            f"collectives when simulated, and {merged.total_bytes:,} in {len(merged.events)} for "
            "real. Only the collectives of course_lib are counted, and only they add in the "
            "simulation's order. So use real.all_reduce and its like, and not torch.distributed's."
        )
    match = check_twins(named[0], named[1], device=cluster.device, levels=("rank",))
    return Trial(match, losses[0], trace, bool(compare([weights[-1][0]] * N, weights[-1])))


def _copy(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with its own copy of the globals that it uses, just as a real rank receives it."""
    try:
        return unpack(pack(fn, {}))
    except TypeError:  # it uses something that cannot be copied, such as the cluster
        return fn


def _supplied(fn: Callable[..., Any], **offered: Any) -> Callable[..., Any]:
    """`fn`, given whichever of the `offered` arguments it has no value for."""
    try:
        _, *others = inspect.signature(fn).parameters.values()
    except ValueError:  # a built-in function, such as torch.sign
        return fn
    wanted = {p.name for p in others if p.default is p.empty or p.default is None}
    return partial(fn, **{name: value for name, value in offered.items() if name in wanted})


@one_thread()
def _train(
    twin: str,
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
        _check_directions(directions, dict(zip(models, g, strict=True)), twin, step)
        for model, direction in zip(models.values(), directions, strict=True):
            params = [p.detach() for p in model.parameters()]
            for p, part in zip(params, direction.split([p.numel() for p in params]), strict=True):
                p.sub_(part.view(p.shape).to(p.dtype), alpha=lr)
        history.append([parameters_to_vector(m.parameters()).detach() for m in models.values()])
        losses.append(workload.held_out_loss(next(iter(models.values()))))
    return history, losses, trace


def _check_directions(directions: Any, g: dict[int, Tensor], twin: str, step: int) -> None:
    """Name what is wrong with a twin's result, before it spoils the weights. `g` is by rank."""
    if isinstance(directions, Tensor) and directions.dim() < 2:
        raise ValueError(
            f"The simulated twin must return a list of {len(g)} directions, one for each rank, "
            "and not one tensor."
        )
    if directions is None or any(direction is None for direction in directions):
        raise ValueError(f"The {twin} twin returned None. Is a return statement missing?")
    shapes = [tuple(getattr(direction, "shape", ())) for direction in directions]
    if shapes != [own.shape for own in g.values()]:
        raise ValueError(
            f"Each rank's direction must be a vector of {len(next(iter(g.values()))):,} numbers, "
            f"but the {twin} twin's shapes are {shapes}. Is there padding to drop?"
        )
    for (rank, gradient), direction in zip(g.items(), directions, strict=True):
        if direction.isnan().any():
            cause = "Does it divide 0 by 0? Some elements of a gradient are exactly zero."
            if not gradient.isfinite().all():
                cause = "So has the gradient, since the weights have blown up. Is lr too high?"
            raise ValueError(
                f"At step {step}, the {twin} twin's direction on rank {rank} has NaN in it. {cause}"
            )
