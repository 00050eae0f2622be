"""Find the first step and tensor at which replicas differ, when nothing has raised."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.cluster.errors import name_ranks
from course_lib.collectives.real_group import as_bytes, gather_objects
from course_lib.optimizers.gradients.sharded import held_by


class Fingerprints:
    """One rank's checksums of its model, step by step. `steps[step][name]` is one tensor's.

    Recording sends nothing, so it cannot hang, or change the order of the collectives.
    """

    def __init__(self) -> None:
        self.steps: dict[int, dict[str, bytes]] = {}

    def record(
        self,
        step: int,
        model: nn.Module | Mapping[str, Tensor],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        gradients: bool = False,
        buffers: bool = True,
    ) -> None:
        """Note a model's tensors, or any tensors by name. Record step 0 before training starts.

        Args:
            optimizer: note its state too. Leave out one that shards it, since shards differ.
            gradients: note each `.grad` too. They agree only once they have been averaged. A
                sharded one is left out.
        """
        if not isinstance(step, int) or not isinstance(model, nn.Module | Mapping):
            raise TypeError("record() takes the step's number, then the model: record(0, model).")
        tensors = model.items() if isinstance(model, Mapping) else ()
        if isinstance(model, nn.Module):
            tensors = dict(_causes_first(model, optimizer, gradients, buffers)).items()
        self.steps.setdefault(step, {}).update((name, _checksum(t)) for name, t in tensors)

    def gather(self, process_group: Any = None) -> list[Fingerprints]:
        """Every rank's fingerprints, on every rank, for a script. All ranks must call it."""
        return gather_objects(self, process_group)

    def __repr__(self) -> str:
        return f"<Fingerprints of {len(self.steps)} steps>"


@dataclass(frozen=True, repr=False)
class Divergence:
    """Where replicas first differ."""

    step: int
    tensor: str
    camps: list[list[int]]  # ranks that agree on it, the largest group first
    missing: list[int]  # ranks that did not record it
    others: list[str]  # more tensors that differ at the same step

    def __repr__(self) -> str:
        camps = [camp for camp in self.camps if camp != self.missing]
        how = " against ".join(name_ranks(camp).lower() for camp in camps)
        if len(camps) > 2 and len(camps[0]) == 1:
            how = "each rank has its own"
        if self.missing:
            how = f"it is missing on {name_ranks(self.missing).lower()}"
        text = f"The replicas first differ at step {self.step}, in {self.tensor}: {how}."
        if self.others:
            more = f" and {len(self.others) - 5} more" if len(self.others) > 5 else ""
            text += f"\nAlso at that step: {', '.join(self.others[:5])}{more}."
        return text


def first_divergence(by_rank: Sequence[Fingerprints]) -> Divergence | None:
    """Compare the ranks' records to the bit. None means that they agree throughout.

    Within a step, causes come before their effects: gradients, then the optimizer's state, then
    parameters, then buffers.
    """
    if not isinstance(by_rank, Sequence) or not all(isinstance(f, Fingerprints) for f in by_rank):
        raise TypeError(
            "first_divergence() takes a list of Fingerprints by rank, from cluster.run, "
            "cluster.pull or Fingerprints.gather."
        )
    if not any(tensors for own in by_rank for tensors in own.steps.values()):
        raise ValueError("Nothing was recorded, so there is nothing to compare.")
    for step in sorted({step for own in by_rank for step in own.steps}):
        records = [own.steps.get(step, {}) for own in by_rank]
        names = dict.fromkeys(name for record in sorted(records, key=len)[::-1] for name in record)
        differing = [name for name in names if len({record.get(name) for record in records}) > 1]
        if differing:
            camps: dict[bytes | None, list[int]] = {}
            for rank, record in enumerate(records):
                camps.setdefault(record.get(differing[0]), []).append(rank)
            by_size = sorted(camps.values(), key=len, reverse=True)
            return Divergence(step, differing[0], by_size, camps.get(None, []), differing[1:])
    return None


def _causes_first(
    model: nn.Module, optimizer: torch.optim.Optimizer | None, gradients: bool, buffers: bool
) -> Iterator[tuple[str, Tensor]]:
    parameters = dict(model.named_parameters())
    if gradients:
        for name, p in parameters.items():
            if p.grad is not None and not held_by(p.grad):
                yield f"{name}.grad", p.grad
    for name, p in parameters.items():
        state = optimizer.state.get(p, {}) if optimizer else {}
        yield from ((f"{name}'s {key}", v) for key, v in state.items() if isinstance(v, Tensor))
    yield from parameters.items()
    if buffers:
        yield from model.named_buffers()


def _checksum(tensor: Tensor) -> bytes:
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
    checksum = hashlib.sha256(f"{dense.dtype}{dense.shape}".encode())
    checksum.update(as_bytes(dense).numpy().data)
    return checksum.digest()[:8]
