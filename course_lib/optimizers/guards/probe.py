"""Find out whether an optimizer can be sharded, by trying it.

A rank's inner optimizer sees only the pieces that the rank owns. That is right only if stepping the
pieces apart gives what stepping everything together gives. A name cannot tell us that, so we step
two tiny matrices both ways, and compare. If that trial fails, or differs from run to run, we cannot
tell. Such an optimizer is refused, unless its class says `shardable = True`.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.layouts.groups import hyperparameters
from course_lib.optimizers.layouts.sharded import Sharded
from course_lib.optimizers.rules.sharded_rule import ShardedTorchRule

Need = Literal["whole tensors", "all tensors", "unknown"]
Build = Callable[[list[Tensor]], Optimizer]
Share = Callable[[list[Tensor]], list[list[Tensor]]]

_STEPS = 6
_LEAST_LR = 0.1  # a warm-up may start from 0, and a tiny step would drown in rounding
_TOLERANCE = 1e-3  # as a share of the largest change of a weight
_VOUCH = (
    'If you know that it steps each element by itself, or each tensor under partition="tensor", '
    "give its class `shardable = True`. Otherwise use DataParallelOptimizer."
)


def check_can_be_sharded(replica: Replica, groups: Sequence[Mapping[str, Any]]) -> None:
    """Raise if the replica's inner optimizer would be wrong on its pieces of these groups."""
    rule, layout = replica.rule, replica.layout
    if not (isinstance(rule, ShardedTorchRule) and isinstance(layout, Sharded)):
        return
    optimizer_class, keywords, partition = rule.optimizer_class, rule.keywords, layout.partition
    if getattr(optimizer_class, "shardable", False):
        return
    device = torch.device("cpu") if replica.device.type == "meta" else replica.device
    needs = {find_need(optimizer_class, keywords, hyperparameters(g), device) for g in groups}
    if "unknown" in needs:
        problem = (
            "fails on two tiny matrices, or steps them differently each time, so Zero cannot tell "
            f"whether it can be sharded. {_VOUCH}"
        )
    elif "all tensors" in needs:
        problem = (
            "steps each tensor in a way that depends on the others, so it cannot take the share "
            "that one rank owns. Use DataParallelOptimizer, which keeps it whole. If it "
            "communicates by itself to make up for that, give its class `shardable = True`."
        )
    elif "whole tensors" in needs and partition == "flat":
        problem = (
            'does not work element by element, so it cannot take the slices that partition="flat" '
            'cuts. Use partition="tensor".'
        )
    else:
        return
    # One rank that holds every tensor whole still gets the right result. But lesson 04 shows the
    # refusal in a single process, so torch's own two are always refused.
    is_cut = replica.world_size > 1 or any(len(rule.fit_cache(p)) > 1 for p in replica.owned)
    if is_cut or issubclass(optimizer_class, torch.optim.Adafactor | torch.optim.Muon):
        raise ValueError(f"{optimizer_class.__name__} {problem}")
    warnings.warn(
        f"This will be refused on more ranks: {optimizer_class.__name__} {problem}", stacklevel=2
    )


def find_need(
    optimizer_class: type[Optimizer],
    keywords: Mapping[str, Any],
    group: Mapping[str, Any],
    device: torch.device,
) -> Need | None:
    """What the optimizer must see at once, with this group's hyperparameters.

    None means that it works element by element. The trial is on the model's device, since some
    settings work on no other.
    """

    def build(tensors: list[Tensor]) -> Optimizer:
        settings, own_keywords = copy.deepcopy((dict(group), dict(keywords)))
        optimizer = optimizer_class([{**settings, "params": tensors}], **own_keywords)
        if isinstance(lr := optimizer.param_groups[0].get("lr"), int | float):
            optimizer.param_groups[0]["lr"] = max(lr, _LEAST_LR)
        return optimizer

    def trial(share: Share) -> Tensor | None:
        return _try(build, share, device)

    gpus = [] if device.type == "cpu" else [device]
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(gpus):
        try:
            build([torch.zeros(4, 6, device=device, requires_grad=True)])
        except Exception as error:  # most often a wrong setting, which its own message names
            error.add_note(f"Zero was trying whether it can be sharded, on a tiny matrix. {_VOUCH}")
            raise
        together = trial(lambda w: [w])
        if together is None or not _agree(together, trial(lambda w: [w])):
            return "unknown"
        if not _agree(together, trial(lambda w: [[matrix] for matrix in w])):
            return "all tensors"
        if not _agree(together, trial(_slices)):
            return "whole tensors"
    return None


def _slices(matrices: list[Tensor]) -> list[list[Tensor]]:
    return [[piece for matrix in matrices for piece in matrix.view(-1).split([7, 17])]]


def _try(build: Build, share: Share, device: torch.device) -> Tensor | None:
    """How far the weights move, with an optimizer for each list of views that `share` makes."""
    generator = torch.Generator().manual_seed(0)
    start, trend, *noise = torch.randn(
        2 + _STEPS, 2, 4, 6, generator=generator, dtype=torch.float64, device="cpu"
    ).to(device)
    trend[1] *= 10  # so that a norm over both matrices differs from each one's own
    weights = [matrix.clone() for matrix in start]
    try:
        shares = [[view.requires_grad_() for view in own] for own in share(weights)]
        optimizers = [build(own) for own in shares]
        for step, extra in enumerate(noise):
            gradient = trend + extra / 2
            if step == 0:  # some optimizers act only on a gradient at right angles to the weights
                gradient -= start * (gradient * start).sum(-1, True) / start.square().sum(-1, True)
            for optimizer, own, grads in zip(
                optimizers, shares, share(list(gradient)), strict=True
            ):
                _step(optimizer, own, grads)
    except Exception:  # whatever the user's optimizer raises
        return None
    return torch.stack(weights).detach() - start


def _step(optimizer: Optimizer, tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = gradient.clone()
    with torch.no_grad():
        optimizer.step()


def _agree(expected: Tensor, actual: Tensor | None) -> bool:
    return actual is not None and bool(
        (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max()
    )
