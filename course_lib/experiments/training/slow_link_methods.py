"""The records of the methods for slow links: compression, streaming DiLoCo, and two levels.

Their peaks are those that the `slow_race` benchmark finds, on a transformer of one layer. The
planner allows each compressor a number of passes over the gradient, against Adam's seven. Those are
assumed, and not measured.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from course_lib.collectives.real_group import rank_and_world_size
from course_lib.compression import Compressor, PowerSGD, Quantize, TopK
from course_lib.compression.codes import RUN
from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.experiments.data.workloads import digits_mlp
from course_lib.experiments.training.method import Costs, Method, Scale, Style, around_adam
from course_lib.local_sgd import LocalSGD, SimulatedLocalSGD
from course_lib.zero import SimulatedZero, Zero

_SMALL = partial(digits_mlp, hidden=8)  # since a demo keeps every state of every step
_OUTER = partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)
_DILOCO: dict[str, Any] = {"schedule": 8, "outer": _OUTER, "in_demo": {"schedule": 4}}
_GREEN, _PURPLE = "#1b7837", "#7b5cd6"
_FRAGMENTS = 2


def _compressed_costs(job: Scale, message: float, halves: float, passes: int) -> Costs:
    """`halves` all-gathers of `message` bytes. Backward hides all but the last of four buckets."""
    N = job.world_size
    return Costs(
        gradients=job.model_bytes,
        state=job.adam_bytes + job.float32_bytes,
        scratch=job.float32_bytes,  # the new residuals, until the step is taken
        sent=halves * message * (N - 1) / N,
        updating=job.adam * (1 + passes / 7),
        waiting=max(halves * job.half(message) - job.backward, halves * job.half(message / 4)),
    )


def _top_k_costs(job: Scale) -> Costs:
    """Every rank gets, and decodes, every rank's message."""
    one = 8 * sum(math.ceil(TopK.fraction * shape.numel()) for shape in job.shapes)
    return _compressed_costs(job, job.world_size * one, 1, 10 + 4 * job.world_size)


def _quantize_costs(job: Scale) -> Costs:
    return _compressed_costs(job, job.float32_bytes * (1 / 4 + 1 / RUN), 2, 30)


def _power_sgd_costs(job: Scale) -> Costs:
    """Two all-reduces, each of about half the numbers."""
    return _compressed_costs(job, 2 * sum(map(PowerSGD().elements_sent, job.shapes)), 4, 10)


def _compressed(label: str, compress: Compressor, costs: Any, style: Style) -> Method:
    twins = SimulatedDataParallelOptimizer, DataParallelOptimizer
    return around_adam(label, twins, costs, style, _SMALL, compress=compress)


def _streaming_costs(job: Scale) -> Costs:
    """A fragment travels under all but one of the steps until the next one leaves."""
    whole, interval = job.float32_bytes, job.h / _FRAGMENTS
    hidden = max(interval - 1, 0) * (job.forward + job.backward + job.adam)
    return Costs(
        gradients=job.model_bytes,
        state=job.adam_bytes + 2 * whole,  # the global weights, and their momentum
        scratch=3 * whole / _FRAGMENTS,  # a fragment as it left, its message, and what arrives
        sent=job.sent_by_all_reduce(whole) / job.h,
        updating=job.adam * (1 + 1 / job.h),
        waiting=max(2 * job.half(whole / _FRAGMENTS) - hidden, 0) / interval,
    )


def _in_nodes_costs(job: Scale) -> Costs:
    """Backward can hide all that crosses between nodes, since only the last gather comes later."""
    whole, n = job.model_bytes, job.ranks_per_node
    within, across = job.half_within(whole), job.half(whole) - job.half_within(whole)
    return Costs(
        gradients=whole / n,
        state=job.adam_bytes / n,
        scratch=job.master_bytes / n,
        sent=job.sent_by_all_reduce(whole),
        updating=job.adam / n,
        waiting=max(within + 2 * across - job.backward, 0) + within,
    )


def _two_level_costs(job: Scale) -> Costs:
    """ZeRO-2 within a node. A sync sends float32 across, and then the node gathers once more."""
    whole, n, synced = job.model_bytes, job.ranks_per_node, job.float32_bytes
    within, across = job.half_within(whole), job.half(synced) - job.half_within(synced)
    nodes = math.ceil(job.world_size / n)
    return replace(
        _in_nodes_costs(job),
        state=(job.adam_bytes + 2 * synced) / n,
        scratch=3 * synced / n,
        sent=(2 + 1 / job.h) * whole * (n - 1) / n + 2 * synced / n * (nodes - 1) / nodes / job.h,
        waiting=max(within - job.backward, 0) + within + (2 * across + within) / job.h,
    )


def _in_two_nodes(twin: Callable[..., Any], models: Any, **keywords: Any) -> Any:
    """A demo runs on any number of ranks. If that is odd, each rank is a node."""
    N = len(models) if isinstance(models, list) else rank_and_world_size()[1]
    return twin(models, **{"ranks_per_node": 1 if N % 2 else N // 2} | keywords)


def _around_zero(twin: Callable[..., Any], models: Any, optimizer_class: Any, **rest: Any) -> Any:
    inner = partial(Zero, optimizer_class=optimizer_class)
    return _in_two_nodes(twin, models, optimizer_class=inner, **rest)


SLOW_LINK_METHODS = {
    "top_k": _compressed("top-k", TopK(), _top_k_costs, Style(_GREEN, ":")).at(0.005),
    "quantize": _compressed("8 bits", Quantize(), _quantize_costs, Style(_GREEN, "--")),
    "power_sgd": _compressed("PowerSGD", PowerSGD(), _power_sgd_costs, Style(_GREEN, "-")),
    "streaming": around_adam(
        "streaming DiLoCo",
        (SimulatedLocalSGD, LocalSGD),
        _streaming_costs,
        Style("#d95f02", "-"),
        _SMALL,
        **_DILOCO,
        fragments=_FRAGMENTS,
        delay=1,
        keep_local=0.5,
    ),
    "zero_in_nodes": around_adam(
        "HSDP",
        (partial(_in_two_nodes, SimulatedZero), partial(_in_two_nodes, Zero)),
        _in_nodes_costs,
        Style(_PURPLE, "--"),
        _SMALL,
    ),
    "two_levels": around_adam(
        "two levels",
        (partial(_around_zero, SimulatedLocalSGD), partial(_around_zero, LocalSGD)),
        _two_level_costs,
        Style("#d95f02", "--"),
        _SMALL,
        **_DILOCO,
    ),
}
