"""The ZeRO-2 demo: `zero2_step` on the digits, with each twin."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from course_lib.cluster import current_device
from course_lib.collectives import Algorithm, Trace, chunk_size
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.experiments.data.digits import Digits, load_digits
from course_lib.experiments.data.models import mlp_parameters
from course_lib.experiments.training.runs import Demo, Run, clock
from course_lib.memory import held_bytes
from course_lib.zero import Zero2State, mlp, simulated_zero2_step, zero2_step

# In float32, one rounding error that flips one ReLU sends two correct runs visibly apart.
# float64 keeps "within tolerance" a sharp test of the communication, on any hardware.
_DTYPE = torch.float64
_ADAM = (0.01, 0.9, 0.999, 1e-8)  # lr, beta1, beta2, eps


def train_simulated(steps: Iterable[int], world_size: int) -> list[Run]:
    digits, ranks, trace = load_digits(_DTYPE), range(world_size), Trace()
    runs = [Run(trace=trace) for _ in ranks]
    states = [_start(world_size, torch.device("cpu")) for _ in ranks]
    for step in steps:
        x, y = zip(*(digits.batch(step, rank, world_size) for rank in ranks), strict=True)
        w1, b1, w2, b2, m, v = zip(*states, strict=True)
        with trace:
            states = simulated_zero2_step(x, y, w1, b1, w2, b2, m, v, *_ADAM, step)
        for run, state in zip(runs, states, strict=True):
            _record(run, state, digits)
    return runs


def train_real(steps: Iterable[int], collectives: Algorithm) -> Run:
    digits, device, run = load_digits(_DTYPE), current_device(), Run()
    rank, world_size = rank_and_world_size()
    state = _start(world_size, device)
    for step in steps:
        x, y = (tensor.to(device) for tensor in digits.batch(step, rank, world_size))
        started = clock(device)
        with run.trace:
            state = zero2_step(x, y, *state, *_ADAM, step, collectives=collectives)
        run.seconds.append(clock(device) - started)
        _record(run, state, digits)
    return run


def _start(world_size: int, device: torch.device) -> Zero2State:
    params = [p.to(device) for p in mlp_parameters(dtype=_DTYPE)]
    k = chunk_size(sum(p.numel() for p in params), world_size)
    return Zero2State._make([*params, params[0].new_zeros(k), params[0].new_zeros(k)])


def _record(run: Run, state: Sequence[Tensor], digits: Digits) -> None:
    on_cpu = Zero2State._make(tensor.cpu() for tensor in state)
    run.states.append(on_cpu)
    run.losses.append(F.mse_loss(mlp(digits.held_out_x, *on_cpu[:4]), digits.held_out_y).item())
    run.held_bytes = held_bytes(*state)


DEMO = Demo(train_simulated, train_real)
