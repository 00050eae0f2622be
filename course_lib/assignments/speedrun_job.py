"""The job of assignment 4: a network learns a random function, of which each rank sees one region.

The data comes from numpy, so that making it counts as neither arithmetic nor memory.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from course_lib.assignments.models import seeded
from course_lib.collectives.cost import Link

__all__ = ["LINK", "MEMORY", "OPERATIONS_A_SECOND", "RANKS", "STEPS", "TARGET", "Job"]

RANKS = 4
TARGET = 0.3  # the held-out loss that every rank's model must reach
STEPS = 500  # at most
LINK = Link(latency=2e-4, bandwidth=100e6 / 8)
OPERATIONS_A_SECOND = 5e9

_WIDTHS = (64, 96, 96, 96, 96, 96, 32)
_PARAMETERS = sum(a * b + b for a, b in pairwise(_WIDTHS))
MEMORY = 16 * _PARAMETERS  # bytes: the weights, gradients, m and v of a whole Adam, and no more

_TEACHER_WIDTH, _HELD_OUT = 48, 256  # the second is for each region


class Job:
    """The data and the model for one seed, as rank `rank` sees them."""

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        shared = numpy.random.default_rng([seed, 0])
        inputs, outputs = _WIDTHS[0], _WIDTHS[-1]
        spread = numpy.geomspace(1, 0.1, inputs)  # some directions vary far more than others
        turn = numpy.linalg.qr(shared.normal(size=(inputs, inputs))).Q
        self._mix = spread[:, None] * turn / numpy.sqrt((spread**2).mean())
        self._centres = 0.7 * shared.normal(size=(RANKS, inputs))
        self._first = shared.normal(size=(inputs, _TEACHER_WIDTH)) / inputs**0.5
        self._second = shared.normal(size=(_TEACHER_WIDTH, outputs))
        x, y = self._draw(shared, numpy.arange(RANKS).repeat(_HELD_OUT))
        self._second /= y.std()  # so that a model which always says 0 has a loss of about 1
        self._held_out = x, y / y.std()
        self._own = numpy.random.default_rng([seed, 1 + rank])

    def model(self) -> nn.Sequential:
        """Six linear layers with GELUs between them. Every rank gets the same weights."""
        with seeded(self._seed):
            linear = [nn.Linear(a, b) for a, b in pairwise(_WIDTHS)]
            for layer in linear:
                nn.init.kaiming_normal_(layer.weight)
        return nn.Sequential(*[part for layer in linear for part in (layer, nn.GELU())][:-1])

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        """`size` new inputs from this rank's own region, and their right outputs."""
        x, y = self._draw(self._own, numpy.full(size, self._rank))
        return torch.from_numpy(x), torch.from_numpy(y)

    @torch.no_grad()
    def held_out_loss(self, parameters: Sequence[Tensor]) -> float:
        """The mean squared error over all the regions, of the model with these parameters."""
        x, y = map(torch.from_numpy, self._held_out)
        for place in range(0, len(parameters), 2):
            x = F.linear(F.gelu(x) if place else x, *(p.float() for p in parameters[place:][:2]))
        return F.mse_loss(x, y).item()

    def _draw(
        self, generator: numpy.random.Generator, regions: numpy.ndarray
    ) -> tuple[numpy.ndarray, numpy.ndarray]:
        x = self._centres[regions] + generator.normal(size=(len(regions), _WIDTHS[0])) @ self._mix
        y = numpy.tanh(x @ self._first) @ self._second
        return x.astype("float32"), y.astype("float32")
