"""The list of methods. Each has one record, with its demo, cost formulas and plot style.

Those of Shampoo, Muon and SOAP are in `matrix_methods.py`, and those of lessons 13 and 14 are in
`slow_link_methods.py`.

The formulas for bytes are tested against real ranks. Adam's state is two float32 numbers for each
weight. In mixed precision a master weight is a third, and a step makes a float32 copy of the
gradients that the rank owns.
"""

from functools import partial

from course_lib.adacons import AdaCons, SimulatedAdaCons
from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.experiments.data.workloads import char_transformer, digits_conv, digits_mlp
from course_lib.experiments.training.matrix_methods import MUON, SHAMPOO, SOAP
from course_lib.experiments.training.method import Costs, Method, Scale, Style, around_adam
from course_lib.experiments.training.slow_link_methods import SLOW_LINK_METHODS
from course_lib.local_sgd import LocalSGD, SimulatedLocalSGD
from course_lib.zero import SimulatedZero, Zero

_GREY, _PURPLE = "#8c8c8c", "#7b5cd6"


def _data_parallel_costs(job: Scale) -> Costs:
    whole = job.model_bytes
    return Costs(
        gradients=whole,
        state=job.adam_bytes,
        scratch=job.master_bytes,
        sent=job.sent_by_all_reduce(whole),
        updating=job.adam,
        waiting=max(2 * job.half(whole) - job.backward, 0),
    )


def _zero_costs(job: Scale) -> Costs:
    """Backward can hide the reduce-scatter, but the all-gather comes after the step."""
    whole, N = job.model_bytes, job.world_size
    return Costs(
        gradients=whole / N,
        state=job.adam_bytes / N,
        scratch=job.master_bytes / N,
        sent=job.sent_by_all_reduce(whole),
        updating=job.adam / N,
        waiting=max(job.half(whole) - job.backward, 0) + job.half(whole),
    )


def _zero3_costs(job: Scale) -> Costs:
    """Forward gathers the weights. Backward gathers them again, and reduce-scatters the gradient.

    A gather can hide behind computing only if it is prefetched.
    """
    whole, N, half = job.model_bytes, job.world_size, job.half(job.model_bytes)
    if job.prefetch:
        waiting = max(half - job.forward, 0) + max(2 * half - job.backward, 0)
    else:
        waiting = 2 * half + max(half - job.backward, 0)
    # A rank holds the running block and its gradient, the gradient that is being sent, the blocks
    # that are prefetched, and the slices of a gradient that arrive from the other ranks.
    blocks = (job.prefetch + 3 + (N - 1) / N) * job.block_bytes
    # The rest of the model is whole throughout. Its tied embedding has two gradients and their sum.
    units = blocks + 4 * job.outside_bytes
    if job.master_bytes:  # 16-bit slices are added in float32, which takes a sum and a term
        units += 2 * (4 / job.itemsize) * max(job.block_bytes, job.outside_bytes) / N
    return Costs(
        parameters=whole / N,
        gradients=whole / N,
        state=job.adam_bytes / N,
        scratch=max(units, job.master_bytes / N),  # in backward, or in the step
        sent=3 * whole * (N - 1) / N,
        updating=job.adam / N,
        waiting=waiting,
    )


def _local_sgd_costs(job: Scale) -> Costs:
    """A sync averages the master weights, if there are any, so it always sends float32."""
    whole = job.float32_bytes
    return Costs(
        gradients=job.model_bytes,
        state=job.adam_bytes,
        scratch=whole,  # in a sync, a shard arrives from every rank
        sent=job.sent_by_all_reduce(whole) / job.h,
        updating=job.adam,
        waiting=2 * job.half(whole) / job.h,
    )


def _adacons_costs(job: Scale) -> Costs:
    whole = job.model_bytes
    return Costs(
        gradients=whole,
        state=job.adam_bytes,
        scratch=max(whole, job.master_bytes),  # in the all-to-all, a shard arrives from every rank
        sent=job.sent_by_all_reduce(whole),
        updating=job.adam,
        waiting=2 * job.half(whole),
    )


# Their peaks are those that the `capstone_race` benchmark finds. ZeRO-3 takes ZeRO-2's very steps.
METHODS = {
    "data_parallel": around_adam(
        "data parallel",
        (SimulatedDataParallelOptimizer, DataParallelOptimizer),
        _data_parallel_costs,
        Style(_GREY, "-"),
        digits_conv,
    ),
    "zero": around_adam(
        "ZeRO-2",
        (SimulatedZero, Zero),
        _zero_costs,
        Style(_PURPLE, "-"),
        partial(char_transformer, width=32, layers=1, batch_size=4),
    ),
    "shampoo": SHAMPOO,
    "local_sgd": around_adam(
        "local SGD",
        (SimulatedLocalSGD, LocalSGD),
        _local_sgd_costs,
        Style(_PURPLE, "--"),
        digits_mlp,
    ),
    "adacons": around_adam(
        "AdaCons", (SimulatedAdaCons, AdaCons), _adacons_costs, Style("black", ":"), digits_mlp
    ),
}
_OURS = ("zero2", *METHODS)  # the first is a demo's name
_ZERO3 = around_adam(
    "ZeRO-3",
    (SimulatedZero, Zero),
    _zero3_costs,
    Style(_PURPLE, ":"),
    partial(char_transformer, width=16, layers=2, batch_size=4),
    stage=3,
)


def register(name: str, method: Method) -> None:
    """Add a method to `METHODS`, and so to the demos and the planner, in this process.

    Registering one of your own names again replaces it, so that a cell can be run twice.
    """
    if not isinstance(method, Method):
        raise TypeError(f"register() takes a name and a Method, not a {type(method).__name__}.")
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"A method's name must be one word, such as 'sign_sgd', not {name!r}.")
    if name in _OURS:
        raise ValueError(f"{name!r} is one of the course's own methods. Choose another name.")
    for other in (other for other in METHODS if other != name):
        if METHODS[other].label == method.label:
            raise ValueError(f"{other!r} has the label {method.label!r}, which plots go by.")
    METHODS[name] = method


def all_methods() -> dict[str, Method]:
    """`METHODS`, and then those of lessons 10 to 14, unless yours have their names or labels.

    Those are not in `METHODS` because lesson 09 compares all of those, and comes first.
    """
    later = {"zero3": _ZERO3, "muon": MUON, "soap": SOAP, **SLOW_LINK_METHODS}
    labels = {method.label for method in METHODS.values()}
    return METHODS | {
        name: method
        for name, method in later.items()
        if name not in METHODS and method.label not in labels
    }
