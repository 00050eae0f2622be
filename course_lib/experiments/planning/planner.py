"""What each method would cost at a scale that a laptop cannot run. Every time here is modelled.

The weights and Adam's state are float32, as in this library, and the forward and backward passes
run under bfloat16 autocast. The formulas for bytes are tested against real ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from course_lib.collectives.cost import LINKS, Link
from course_lib.experiments.data.models import CharTransformer
from course_lib.experiments.training.methods import METHODS
from course_lib.shampoo import matrix_shape

__all__ = ["GPUS", "Gpu", "Machines", "Model", "Plan", "plan"]

_FLOAT = 4
_BUSY = 0.4  # the share of a GPU's rated speed that forward and backward reach
_SHAMPOO_BUSY = 0.05  # and that Shampoo's small float32 products and roots do
_ADAM_TRAFFIC = 7 * _FLOAT  # for each parameter, a step reads w, g, m and v, and writes w, m and v
_SAVED = 16  # vectors of the model's width that a layer saves for backward, for each token


@dataclass(frozen=True)
class Gpu:
    memory: float  # bytes
    flops: float  # a second, in dense bfloat16
    bandwidth: float  # bytes a second, to its own memory
    link: Link = LINKS["NVLink"]  # to the other GPUs of its node


_HOP = LINKS["NVLink"].latency  # assumed for the other links within a node too
GPUS = {  # the maker's ratings, rounded
    "RTX 4090, 24 GB": Gpu(24e9, 165e12, 1.0e12, Link(_HOP, 32e9, "PCIe 4.0 × 16, each way")),
    "A100, 80 GB": Gpu(80e9, 312e12, 2.0e12, Link(_HOP, 300e9, "NVLink 3, each way")),
    "H100, 80 GB": Gpu(80e9, 989e12, 3.35e12, LINKS["NVLink"]),
}


@dataclass(frozen=True)
class Model:
    """A `CharTransformer` of this size, which is never really built."""

    width: int
    layers: int
    vocabulary: int = 50_257
    context: int = 1024

    @cached_property
    def shapes(self) -> list[torch.Size]:
        with torch.device("meta"):
            model = CharTransformer(self.vocabulary, self.context, self.width, self.layers, heads=1)
        return [p.shape for p in model.parameters()]

    @cached_property
    def parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    def activations(self, tokens: int, itemsize: int = 2) -> int:
        """The bytes that forward saves. The scores are float32 even under autocast."""
        return tokens * (
            (_SAVED * self.layers + 2) * self.width * itemsize + _FLOAT * self.vocabulary
        )

    def shampoo_state(self, block_size: int) -> int:
        """The sum of every block's cost, without listing the blocks."""

        def sides(n: int) -> tuple[int, int]:  # how many, and the sum of their squares
            return -(-n // block_size), n // block_size * block_size**2 + (n % block_size) ** 2

        total = 0
        for rows, columns in map(matrix_shape, self.shapes):
            (down, heights), (across, widths) = sides(rows), sides(columns)
            total += 2 * (rows * columns + across * heights + down * widths)
        return total


@dataclass(frozen=True)
class Machines:
    gpu: Gpu
    within: Link  # between the GPUs of one node
    between: Link  # between nodes, for each GPU
    per_node: int = 8

    def half(self, count: float, world_size: int) -> float:
        """Seconds for a reduce-scatter, or an all-gather, of `count` bytes.

        It is a ring within each node, and then rings between nodes on each GPU's own part.
        """
        local = min(world_size, self.per_node)
        nodes = math.ceil(world_size / local)
        inside = self.within.seconds("all_gather", count * (local - 1) / local, local)
        return inside + self.between.seconds(
            "all_gather", count / local * (nodes - 1) / nodes, nodes
        )


@dataclass(frozen=True)
class Plan:
    """One rank's bytes, and one step's modelled seconds."""

    memory: dict[str, float]  # as `optimizer.memory()` after backward; scratch; activations
    fits: bool
    sent: float
    computing: float
    waiting: float  # for the communication that backward does not hide

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting


def plan(
    method: str,
    model: Model,
    tokens: int,
    world_size: int,
    machines: Machines,
    h: float = 16,
    block_size: int = 128,
) -> Plan:
    """`tokens` are one rank's, in a step. `h` is local SGD's mean, and `block_size` Shampoo's."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if min(tokens, world_size, h, block_size) < 1:
        raise ValueError("tokens, world_size, h and block_size must all be at least 1.")
    psi, N, gpu = model.parameters, world_size, machines.gpu
    whole = _FLOAT * psi
    memory = dict(
        zip(
            ("parameters", "gradients", "state", "scratch"),
            _held(method, model, N, block_size),
            strict=True,
        )
    )
    memory["activations"] = model.activations(tokens)

    passes = 6 * psi * tokens / (_BUSY * gpu.flops)
    update = _ADAM_TRAFFIC * psi / gpu.bandwidth
    if method == "shampoo":  # four products a step, and two roots every tenth at about 20·b³ each
        update += (8 + 4) * block_size * psi / (_SHAMPOO_BUSY * gpu.flops)
    half, backward = machines.half(whole, N), passes * 2 / 3
    waiting = {
        "data_parallel": max(2 * half - backward, 0),
        "zero": max(half - backward, 0) + half,
        "local_sgd": 2 * half / h,
    }.get(method, 2 * half)
    return Plan(
        memory,
        fits=sum(memory.values()) <= gpu.memory,
        sent=2 * whole * (N - 1) / N / (h if method == "local_sgd" else 1),
        computing=passes + update / (N if method in ("zero", "shampoo") else 1),
        waiting=waiting,
    )


def _held(method: str, model: Model, N: int, block_size: int) -> Sequence[float]:
    """Scratch is what a step needs beyond the rest, leaving out buckets and single tensors."""
    whole = _FLOAT * model.parameters
    if method == "zero":
        return whole, whole / N, 2 * whole / N, 0
    if method == "shampoo":  # the gradient's blocks in order of owner, and those that arrive
        return whole, whole, _FLOAT * model.shampoo_state(block_size) / N, 2 * whole
    # In AdaCons's all-to-all, and in a sync, a shard arrives from every rank.
    return whole, whole, 2 * whole, 0 if method == "data_parallel" else whole
