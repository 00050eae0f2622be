"""One scenario, three ways: on real ranks, simulated, and with the oracle.

A scenario is a function of a `World`, which holds all the ranks or, on a real rank, only that one.
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist

from course_lib import compare
from course_lib.cluster import current_device
from course_lib.collectives import Trace
from course_lib.optimizers.saved import snapshot
from course_lib.threads import one_thread


class World:
    def __init__(self, kind, side, world_size, **keywords):
        self.kind, self.side, self.world_size, self.keywords = kind, side, world_size, keywords
        self.ranks = [dist.get_rank()] if side == "real" else list(range(world_size))
        self.device = current_device()
        self.log = {rank: [] for rank in self.ranks}

    def build(self, make_model, dtype=torch.float64):
        """Each rank starts from weights of its own."""
        self.models = []
        for rank in self.ranks:
            torch.manual_seed(rank)
            self.models.append(make_model().to(self.device, dtype))
        return self

    def optimize(self, params=None, **keywords):
        keywords = self.kind.keywords | self.keywords | keywords
        if params:
            keywords["params"] = self.mine([params(model) for model in self.models])
        self.optimizer = getattr(self.kind, self.side)(self.mine(self.models), **keywords)
        return self.optimizer

    def add_group(self, make_group):
        groups = [make_group(*own) for own in zip(self.models, self.ranks, strict=True)]
        self.optimizer.add_param_group(self.mine(groups))

    def mine(self, by_rank):
        return by_rank[0] if self.side == "real" else by_rank

    def each(self, result):
        return [result] if self.side == "real" else result

    def batch(self, rank, number, width=4):
        generator = torch.Generator().manual_seed(100 * number + rank)
        x = torch.randn(5, width, generator=generator, dtype=torch.float64)
        return x.to(self.device, next(self.models[0].parameters()).dtype)

    def backward(self, number, forward=lambda model, x, rank: model(x), width=4):
        losses = [
            (forward(model, self.batch(rank, number, width), rank) - 1).square().mean()
            for rank, model in zip(self.ranks, self.models, strict=True)
        ]
        if self.side == "real":
            losses[0].backward()
        else:
            self.optimizer.backward(losses)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.record()

    def train(self, steps=range(4), **options):
        for number in steps:
            self.backward(number, **options)
            self.step()

    def note(self, by_rank):
        for rank, value in zip(self.ranks, by_rank, strict=True):
            self.log[rank].append({"public": snapshot(value)})

    def whole(self):
        """Only stage 3 needs this. The others must let their weights be read without it."""
        return self.optimizer.gathered() if self.kind.frees_weights else nullcontext()

    def weights(self):
        with self.whole():
            return [snapshot(model.state_dict()) for model in self.models]

    def record(self):
        self.note(self.weights())
        if self.side != "oracle":
            states, memories = self.optimizer.local_state(), self.optimizer.memory()
            for rank, *private in zip(self.ranks, *map(self.each, (states, memories)), strict=True):
                self.log[rank][-1]["private"] = private


@one_thread()
def play(scenario, kind, side, world_size, **keywords):
    """The logs of the ranks in this process, and their trace."""
    world = World(kind, side, world_size, **keywords)
    with Trace() as trace:
        scenario(world)
    return list(world.log.values()), trace


def play_real(cluster, scenario, kind, **keywords):
    results = cluster.run(play, scenario, kind, "real", cluster.world_size, **keywords)
    return [logs[0] for logs, _ in results], Trace.merge([trace for _, trace in results])


def public(logs):
    return [[entry["public"] for entry in log] for log in logs]


def then_synchronize(scenario):
    def run(world):
        scenario(world)
        world.optimizer.synchronize()
        world.record()

    return run


def assert_all_agree(cluster, scenario, kind, **tolerance):
    """The twins in every bit, byte held and byte sent; and the oracle within rounding."""
    if kind.keywords.get("delay"):  # a real rank counts a message's bytes only as they leave
        scenario = then_synchronize(scenario)
    real, real_trace = play_real(cluster, scenario, kind)
    simulated, trace = play(scenario, kind, "simulated", cluster.world_size)
    compare(simulated, real, levels=("rank", "entry")).check(identical=True)
    assert trace == real_trace, "the twins sent different bytes"
    expected, _ = play(scenario, kind, "oracle", cluster.world_size)
    sides = {"sides": ("oracle", "real"), "levels": ("rank", "entry")}
    compare(public(expected), public(real), **sides, **tolerance).check()
    return real
