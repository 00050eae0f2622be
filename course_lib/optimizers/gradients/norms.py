"""Measure or clip the whole gradient, of which a rank may hold only pieces."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.gradients.held import Held
from course_lib.optimizers.gradients.rank import RankGradients
from course_lib.optimizers.gradients.sharded import held_by


def share_norms(ranks: Ranks, gradients: Sequence[RankGradients], order: float) -> None:
    """Tell every sharded `.grad` its whole norm, in one message for all the parameters.

    The Euclidean norms are shared as soon as a reduction ends, whether or not the loop will want
    them. That is what lets one rank alone log them.
    """
    by_replica = {own.replica: own for own in gradients}
    for node in ranks.nodes:
        helds = [list(map(by_replica[own].held, own.trainable)) for own in node.replicas]
        if not helds[0]:
            return
        own = [
            torch.stack(_norms(replica, [h.means.values() if h else () for h in of_rank], order))
            for replica, of_rank in zip(node.replicas, helds, strict=True)
        ]
        for of_rank, table in zip(helds, node.all_gather(own), strict=True):
            norms = torch.linalg.vector_norm(table.view(-1, len(of_rank)), order, dim=0)
            for held, norm in zip(of_rank, norms.unbind(), strict=True):
                if held:
                    held.norms[order] = norm


def share_norms_on_request(
    ranks: Ranks, gradients: Sequence[RankGradients], asked: Held, order: float
) -> None:
    """For a norm of another order, or one that an edit has changed. Every rank must ask."""
    found = (i for own in gradients for i in own.replica.trainable if own.held(i) is asked)
    index, cause = next(found, None), f"The norm of {asked.name}.grad needs every rank's pieces"
    if index is None:
        raise RuntimeError(f"{cause}, and that gradient has since been discarded.")
    if len({held and held.edits for held in (own.held(index) for own in gradients)}) > 1:
        raise RuntimeError(
            f"{cause}, but the simulated ranks have not edited it equally often. Make each edit on "
            "all the replicas before you take a norm on any."
        )
    if not all(node.everyone_comes() for node in ranks.nodes):
        raise RuntimeError(
            f"{cause}, and the other ranks have not asked for it. One rank alone can have the "
            "Euclidean norm, until the gradient is edited other than by scaling. For any other, "
            "every rank must take it, or call optimizer.full_gradient(p)."
        )
    share_norms(ranks, gradients, order)


def whole_norms(ranks: Ranks, order: float) -> list[Tensor]:
    """For each replica in this process, the norm of the gradient that its node will step with."""
    norms = []
    for node in ranks.nodes:
        own = [_norms(replica, [_to_step_with(replica)], order)[0] for replica in node.replicas]
        if node.replicas[0].layout.sharded:
            own = [torch.linalg.vector_norm(by_rank, order) for by_rank in node.all_gather(own)]
        norms += own
    return norms


def clip(replica: Replica, norm: Tensor, max_norm: float) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
    for gradient in (p.grad for p in replica.params if p.grad is not None):
        if held := held_by(gradient):
            held.scale_(factor.to(held.device))
        else:
            gradient.mul_(factor.to(gradient.device))


def share_of_mean(replica: Replica, p: Tensor) -> Tensor:
    """This rank's part of p's mean gradient, in float32 or better. The ranks' parts add up."""
    if not any(p is own for own in replica.params):
        raise ValueError("full_gradient() takes one of this optimizer's own parameters.")
    share = p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
    held = held_by(p.grad)
    if (own := held.own if held else p.grad) is not None:
        share.add_(own.detach()).div_(replica.overall_size)
    holders = replica.nodes if replica.layout.sharded else replica.overall_size
    for piece, mean in held.means.items() if held else ():
        piece.put(share.view(-1), piece.take(share.view(-1)) + mean.to(share.dtype) / holders)
    return share


def _to_step_with(replica: Replica) -> Iterable[Tensor]:
    """In the parameters' order, so that buckets do not change the sum."""
    for gradient in replica.gradients().values():
        if held := held_by(gradient):
            yield from (held.means[piece] for piece in held.pieces if piece in held.means)
        elif not gradient.is_sparse:
            yield gradient


def _norms(replica: Replica, runs: Iterable[Iterable[Tensor]], order: float) -> list[Tensor]:
    """The norm of each run of tensors taken together, in float32 or better."""
    precise = any(p.dtype in (torch.float64, torch.complex128) for p in replica.params)
    dtype, device = torch.float64 if precise else torch.float32, replica.device
    # A rank may own nothing. Its zero is made on the device, since a copy to a GPU would wait.
    zero = torch.zeros((), dtype=dtype, device=device)

    def norm_of(g: Tensor) -> Tensor:
        return torch.linalg.vector_norm(g, order, dtype=torch.promote_types(g.dtype, dtype))

    def joined(norms: list[Tensor]) -> Tensor:
        return norm_of(torch.stack(norms)) if len(norms) > 1 else [*norms, zero][0]

    return [joined([norm_of(g).to(device) for g in run if g.numel()]) for run in runs]
