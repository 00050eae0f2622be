"""Which parameters take Muon. It is told from the model's structure, before the model has run.

Muon suits a matrix that maps one hidden width to another. Tables that are looked up or added, and
the output layers, do better under AdamW.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d
_TABLE = re.compile(r"(^|_)(pos|emb|token|cls|wpe)", re.IGNORECASE)
_HEAD = re.compile(r"head|classifier|score|readout|logit|unembed", re.IGNORECASE)


class _Matrix(NamedTuple):
    """One place in which the model holds a parameter of two or more axes."""

    p: Tensor
    path: list[str]
    around: list[nn.Module]  # from the model down to the module that holds it
    block: nn.Module | None  # the member of a container that it is in, if that has several layers


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The parameters with two or more axes, less the tables and the output layers."""
    listed = list(_matrices(model))
    layers = [own for own in listed if not _is_table(own)]
    heads = [own for own in layers if _is_head(own, listed)]
    left_out = {own.p for own in listed if _is_table(own)} | {own.p for own in heads}

    # The last layer is the output too, unless something else evidently is.
    head_is_first = bool(heads) and heads[0] is layers[0]
    has_other_output = bool(heads) or any(_is_embedding(own) for own in listed)
    if layers and not (head_is_first or (layers[-1].block is not None and has_other_output)):
        left_out.add(layers[-1].p)
    return [p for p in dict.fromkeys(own.p for own in layers) if p not in left_out]


def possible_matrices(model: nn.Module) -> set[Tensor]:
    """Those that may take Muon here, or in a released checkpoint, which keeps its own choice.

    In those, all took it but the embeddings and the model's last matrix.
    """
    listed = list(_matrices(model))
    left_out = {own.p for own in listed if _is_embedding(own) or own is listed[-1]}
    return {own.p for own in listed if own.p not in left_out} | set(hidden_matrices(model))


def stacks_of_matrices(model: nn.Module) -> set[Tensor]:
    """Those of three axes that are no convolution's, such as a layer's experts."""
    listed = (own for own in _matrices(model) if own.p.dim() == 3)
    return {own.p for own in listed if not any(isinstance(m, _CONVOLUTIONS) for m in own.around)}


def _matrices(model: nn.Module) -> Iterator[_Matrix]:
    for name, p in model.named_parameters(remove_duplicate=False):
        if p.dim() > 1:
            path = name.split(".")
            around = [model.get_submodule(".".join(path[:n])) for n in range(len(path))]
            members = (
                member
                for parent, member in pairwise(around)
                if isinstance(parent, nn.Sequential | nn.ModuleList)
                and (member is not around[-1] or "weight" not in path[-1])
            )
            yield _Matrix(p, path, around, next(members, None))


def _is_embedding(own: _Matrix) -> bool:
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in own.around)


def _is_table(own: _Matrix) -> bool:
    """An embedding, or a bare parameter such as a class token or a table of positions."""
    if _is_embedding(own) or "weight" in ".".join(own.path[-2:]):
        return _is_embedding(own)
    is_broadcast = own.p.dim() > 2 and len(own.p) == 1
    beside_layers = any(
        p.dim() > 1 for child in own.around[-1].children() for p in child.parameters()
    )
    is_loose = beside_layers and own.block is None and (own.p.dim() == 2 or len(own.around) == 1)
    return is_broadcast or is_loose or bool(_TABLE.search(own.path[-1]))


def _is_head(own: _Matrix, listed: list[_Matrix]) -> bool:
    """A linear layer outside the blocks that is named so, or whose output no layer could read."""
    if not isinstance(own.around[-1], nn.Linear):
        return False
    depth = len(own.path) if own.block is None else own.around.index(own.block)
    is_named = any(_HEAD.search(name) for name in own.path[:depth])
    if own.block is not None and not is_named:
        return False
    if own.block is None and len(own.path) > 1 and _HEAD.search(own.path[-2]):
        return True
    others = [other for other in listed if other.p is not own.p]
    first_in_block = {other.block: other for other in reversed(others) if other.block is not None}
    readers = [other for other in others if other.block in (None, own.block)]
    read = {m.p.shape[1] for m in (*readers, *first_in_block.values()) if not _is_table(m)}
    written = {m.p.shape[-1 if _is_table(m) else 0] for m in others}
    outputs, inputs = own.p.shape
    return inputs in written and outputs not in read
