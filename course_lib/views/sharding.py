"""Pictures and widgets for lesson 04."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from course_lib.collectives import simulated
from course_lib.experiments.checking.report import counted
from course_lib.optimizers.layouts.sharded import Partition, lay_out
from course_lib.views.toolkit.catalogue import MODELS, tensors_of
from course_lib.views.toolkit.grids import Panel, by_owner, grid
from course_lib.views.toolkit.picture import Picture, rank_colour
from course_lib.views.toolkit.plots import PURPLE, Plot, new_figure
from course_lib.views.toolkit.timelines import Span, timeline
from course_lib.views.toolkit.widgets import Explorer, Stepper, choice, scale

__all__ = ["backward_stepper", "balance_explorer", "plot_memory"]


def balance_explorer() -> Explorer:
    """What each rank owns of a model, under either partition."""
    return Explorer(
        draw_balance,
        model=choice("model", list(MODELS), "GPT-2-sized transformer"),
        world_size=scale("ranks, N", [(str(n), n) for n in (2, 3, 4, 6, 8, 12, 16)], 8),
        partition=choice("partition", ["tensor", "flat"], "tensor"),
    )


def draw_balance(model: str, world_size: int, partition: Partition) -> Picture:
    names, tensors = zip(*tensors_of(model).items(), strict=True)
    psi = sum(tensor.numel() for tensor in tensors)
    (bucket,) = lay_out(tensors, range(len(tensors)), partition, torch.inf, range(world_size))
    lanes = {}
    for r in range(world_size):
        spans, at = [], 0.0
        for piece in bucket.chunks[r]:
            start, at = at, at + 100 * piece.numel / psi
            spans.append(Span(start, at, names[piece.parameter], f"{rank_colour(r)}88"))
        lanes[f"rank {r}"] = spans
    fullest = max(bucket.sizes)
    return timeline(
        lanes,
        f"The fullest rank owns {fullest / (psi / world_size):.2f}× an even share",
        f"Each block is a tensor, or a piece of one, of {psi:,} parameters. The fullest rank holds "
        f"1/{psi / fullest:.1f} of the state, where an even share is 1/{world_size}.",
        unit="% of Ψ",
        end=4 * -(-25 * fullest // psi),
    )


def backward_stepper(layers: Sequence[Sequence[Tensor]]) -> Stepper:
    """Backward and the reductions, one at a time. `layers` has a list by rank for each layer."""
    return Stepper(
        partial(draw_backward, layers),
        lambda **_: 2 * len(layers),
        "moment",
        start=3,
        stage=choice("stage", [1, 2], 2),
    )


def draw_backward(layers: Sequence[Sequence[Tensor]], stage: int, position: int) -> Picture:
    N, backwards = len(layers[0]), range(len(layers))[::-1]
    moves = [(kind, layer) for layer in backwards for kind in ("backward", "reduce-scatter")]
    whole: dict[int, Sequence[Tensor]] = {}
    shards: dict[int, list[Tensor]] = {}
    held = [0]
    for kind, layer in moves[:position]:
        if kind == "backward":
            whole[layer] = layers[layer]
        else:
            shards[layer] = [total / N for total in simulated.reduce_scatter(whole[layer])]
        held.append(sum(g[0].numel() for g in (*whole.values(), *shards.values())))
        if kind != "backward" and stage == 2:
            held.append(held[-1] - whole.pop(layer)[0].numel())
    nothing = Panel([None] * N)
    panels: dict[str, Any] = {}
    for layer in range(len(layers)):
        panels[f"layer {layer}: .grad"] = by_owner(whole[layer]) if layer in whole else nothing
        panels[f"shard {layer}"] = shards.get(layer, nothing)
    return grid(
        panels,
        "{}: layer {}".format(*moves[position - 1]) if position else "before backward",
        f"A rank holds {counted(held[-1], 'number')} of gradient now. "
        f"Its peak so far is {max(held)}.",
    )


def plot_memory(histories: Mapping[str, Mapping[str, Sequence[int]]]) -> Plot:
    """For each optimizer and each phase of a step, the bytes that were alive as the phase went."""
    figure, (ax,) = new_figure(width=7.8, height=3.2)
    styles = [("#999999", "-"), ("black", "--"), (PURPLE, "-"), ("black", ":")]
    if len(histories) <= 2:  # dashes would hide a curve's teeth, and two curves do not need them
        styles = styles[::2]
    for (name, phases), (colour, dashes) in zip(histories.items(), styles, strict=False):
        x = [at + i / len(h) for at, h in enumerate(phases.values()) for i in range(len(h))]
        y = [count / 1e6 for history in phases.values() for count in history]
        ax.step(x, y, where="post", color=colour, linestyle=dashes, lw=1.3, label=name)
        ax.set_xticks(range(len(phases) + 1), [""] * (len(phases) + 1))
        ax.set_xticks([at + 0.5 for at in range(len(phases))], list(phases), minor=True)
    ax.tick_params(which="minor", length=0)
    ax.set(ylabel="MB alive on one rank", xlabel="one step, by allocations made", ylim=(0, None))
    ax.legend(fontsize=9, frameon=False, loc="lower right", ncols=len(histories))
    return Plot(figure, f"The memory of a real rank through one step: {', '.join(histories)}.")
