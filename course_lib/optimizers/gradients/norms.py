"""Read or scale the whole gradient, of which a rank may hold only shards."""

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica


def whole_norms(ranks: Ranks, norm_type: float) -> list[Tensor]:
    """For each replica in this process, the norm of the gradient that its node will step with."""
    norms = []
    for node in ranks.nodes:
        own = [_own_norm(replica, norm_type) for replica in node.replicas]
        if node.replicas[0].layout.sharded:
            own = [torch.linalg.vector_norm(by_rank, norm_type) for by_rank in node.all_gather(own)]
        norms += own
    return norms


def any_overflowed(ranks: Ranks) -> bool:
    """Whether any rank holds a gradient with an inf or a NaN."""
    flags = [_has_overflowed(replica).view(1).to(torch.uint8) for replica in ranks.replicas]
    return bool(ranks.all_gather(flags)[0].any())


def unscale(replica: Replica, scale: float, later: bool) -> None:
    """Divide the gradients by a loss scale. `later`: for master weights, only in float32."""
    replica.unscale_by = 1 / scale if later else 1.0
    for gradient in replica.held_gradients():
        if not (later and replica.has_master(gradient)):
            gradient.mul_(1 / scale)


def share_of_mean(replica: Replica, p: Tensor) -> Tensor:
    """This rank's part of p's mean gradient, in float32 or better. The ranks' parts add up."""
    if not any(p is own for own in replica.params):
        raise ValueError("full_gradient() takes one of this optimizer's own parameters.")
    share = p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
    if p.grad is not None:
        share.add_(p.grad.detach()).div_(replica.overall_size)
    if replica.has_only_shards:
        for piece in (piece for piece in replica.means if replica.params[piece.parameter] is p):
            own = replica.means[piece].to(share.dtype) / replica.nodes
            piece.put(share.view(-1), piece.take(share.view(-1)) + own)
    return share.mul_(replica.unscale_by) if replica.has_master(p) else share


def clip(replica: Replica, norm: Tensor, max_norm: float) -> None:
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
    for gradient in replica.held_gradients():
        gradient.mul_(scale.to(gradient.device))


def _own_norm(replica: Replica, norm_type: float) -> Tensor:
    """The norm of the gradients that this rank's update will use, in float32 or better."""
    gradients = list(replica.gradients().values())
    if replica.layout.sharded:  # in the parameters' order, so that buckets do not change the sum
        gradients = [replica.means[p] for p in sorted(replica.means, key=lambda p: p.parameter)]
    precise = any(p.dtype in (torch.float64, torch.complex128) for p in replica.params)
    dtype = torch.float64 if precise else torch.float32
    norms = [
        torch.linalg.vector_norm(
            replica.widen(g) if replica.has_master(g) else g,
            norm_type,
            dtype=torch.promote_types(g.dtype, dtype),
        )
        for g in gradients
        if g.numel() and not g.is_sparse
    ]
    # A rank may own nothing. Its zero is made on the device, since a copy to a GPU would wait.
    norms = norms or [torch.zeros((), dtype=dtype, device=replica.device)]
    together = torch.stack([norm.to(replica.device) for norm in norms])
    return torch.linalg.vector_norm(together, norm_type)


def _has_overflowed(replica: Replica) -> Tensor:
    dense = [g for g in replica.held_gradients() if not g.is_sparse]
    finite = [g.isfinite().all().to(replica.device) for g in dense]
    return ~torch.stack([torch.ones((), dtype=torch.bool, device=replica.device), *finite]).all()
