"""What the engine promises about itself: counted bytes, and open parts."""

from unittest import mock

import pytest
import torch
from torch import nn

from course_lib import compare
from course_lib.collectives import Trace, background
from course_lib.collectives.real_group import Transport
from course_lib.optimizers import (
    Exchange,
    Mean,
    RealOptimizer,
    Replicated,
    Sharded,
    SimulatedOptimizer,
    ToOwners,
)
from course_lib.shampoo import SimulatedShampoo
from course_lib.shampoo.layout import Blocks
from course_lib.zero import SimulatedZero, Zero
from tests.optimizers.checkpoints.test_state_dicts import through_a_file
from tests.optimizers.kinds import KINDS
from tests.optimizers.scenarios import net, ordinary
from tests.optimizers.worlds import assert_all_agree


@pytest.mark.parametrize("name", ["data parallel", "zero 2 flat", "local sgd", "adacons"])
def test_a_message_that_is_sent_twice_shows_in_the_trace(ranks, name):
    """The results stay right, since the second copy overwrites the first with the same values."""

    def wasteful(world):
        share = background._share_chunks

        def twice(chunks, transport):
            yield from share(chunks, transport)
            yield from share(chunks, transport)

        with mock.patch.object(background, "_share_chunks", twice):
            ordinary(world)

    with pytest.raises(AssertionError, match="the twins sent different bytes"):
        assert_all_agree(ranks(3), wasteful, KINDS[name])


def test_a_backends_collective_that_is_called_twice_counts_twice(ranks):
    def job(times):
        model, gather = net(), Transport.native_all_gather
        optimizer = Zero(model, torch.optim.SGD, collectives="native")
        model(torch.ones(4)).sum().backward()

        def repeated(*args):
            for _ in range(times - 1):
                gather(*args).wait()
            return gather(*args)

        with mock.patch.object(Transport, "native_all_gather", repeated), Trace() as trace:
            optimizer.step()
        return trace.total_bytes

    once = 2 * 22 * 4 + 2 * 7  # the weights, and the mask
    assert [ranks(3).run(job, times)[0] for times in (1, 2)] == [once, 2 * once]


def test_the_parts_compose_into_the_courses_optimizers():
    def weights(make):
        torch.manual_seed(0)
        replicas = [net() for _ in range(3)]
        optimizer = make(replicas)
        optimizer.backward([replica(torch.randn(4)).sum() for replica in replicas])
        optimizer.step()
        return replicas[2].state_dict()

    zero = weights(lambda replicas: SimulatedZero(replicas, torch.optim.Adam))
    for parts in ((Mean(),), (ToOwners(1), Sharded("tensor")), (ToOwners(2), Sharded())):
        composed = weights(lambda m, parts=parts: SimulatedOptimizer(m, torch.optim.Adam, *parts))
        compare(zero, composed).check(identical=True)


def test_later_tensors_go_to_the_emptiest_ranks():
    for make in (
        lambda m, **k: SimulatedZero(m, torch.optim.Adam, partition="tensor", **k),
        SimulatedShampoo,
    ):
        replicas = [nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3)) for _ in range(3)]
        optimizer = make(replicas, params=[[replica[0].weight] for replica in replicas])
        for layer in (1, 2):
            optimizer.add_param_group([{"params": [own[layer].weight]} for own in replicas])
        optimizer.backward([sum(p.sum() for p in own.parameters()) for own in replicas])
        optimizer.step()
        assert [list(own["state"]) for own in optimizer.local_state()] == [[0], [1], [2]]


class Early(Exchange):
    """It sends in backward, and leaves `.grad` where it is."""

    in_backward = True

    def simulated_reduce_bucket(self, replicas, group, bucket, gradients):
        replicas[0].state["calls"] = replicas[0].state.get("calls", 0) + 1


@pytest.mark.parametrize(("factor", "calls"), [(1, 1), (2, 2)])
def test_a_bucket_that_stays_in_grad_is_sent_again_only_if_it_changes(factor, calls):
    replicas = [net(), net()]
    optimizer = SimulatedOptimizer(replicas, torch.optim.SGD, Early())
    optimizer.backward([replica(torch.ones(4)).sum() for replica in replicas])
    assert optimizer.local_state()[0]["exchange_state"] == {"calls": 1}
    replicas[1][0].bias.grad.data *= factor
    optimizer.step()
    assert optimizer.local_state()[0]["exchange_state"] == {"calls": calls}


class OnlyReal(Exchange):
    def reduce(self, replica, group):
        pass


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((Mean,), "an instance of an Exchange"),
        ((Mean(), Sharded), "an instance of a Layout"),
        ((Mean(), Sharded()), "It needs Replicated"),
        ((ToOwners(), Replicated()), "It needs a sharded layout"),
        ((ToOwners(), Blocks()), "needs a subclass of Rule"),
        ((Exchange(),), "would never talk"),
        ((type("Rare", (Mean,), {"every_step": False})(),), r"only its update\(\) would be called"),
        ((OnlyReal(),), r"write simulated_reduce\(\)"),
    ],
)
def test_parts_that_do_not_fit(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SimulatedOptimizer([net(), net()], torch.optim.SGD, *parts)


class Counting(Exchange):
    def start(self, replica):
        replica.state["steps"] = torch.zeros(2)

    def reduce(self, replica, group):
        replica.state["steps"] += replica.rank + 1

    def simulated_reduce(self, replicas, group):
        for replica in replicas:
            self.reduce(replica, group)


def counting(world_size, exchange=Counting):
    replicas = [net() for _ in range(world_size)]
    optimizer = SimulatedOptimizer(replicas, torch.optim.Adam, exchange())
    optimizer.backward([replica(torch.ones(4)).sum() for replica in replicas])
    optimizer.step()
    return optimizer


def test_an_exchanges_state_starts_again_on_other_ranks_and_from_a_plain_checkpoint():
    saved = through_a_file(counting(3).state_dict(all_ranks=True))
    assert [own["steps"][0] for own in saved["exchange_state"]] == [1, 2, 3]
    plain = {key: saved[key] for key in ("state", "param_groups")}
    for checkpoint, cause in ((saved, "saved on 3 ranks"), (plain, "a plain optimizer's")):
        optimizer = counting(2)
        with pytest.warns(UserWarning, match=f"{cause}.*Counting starts again"):
            optimizer.load_state_dict(checkpoint)
        assert [own["exchange_state"]["steps"][0] for own in optimizer.local_state()] == [0, 0]
        compare(saved["state"], optimizer.local_state()[1]["state"]).check(identical=True)
    with pytest.raises(ValueError, match="is for Counting"):
        Zero(net(), torch.optim.Adam).load_state_dict(saved)


def assign(self, replicas, group):
    replicas[0].gradients()["0.bias"] = torch.zeros(5)


@pytest.mark.parametrize(
    ("name", "slip", "message"),
    [
        ("reduce", assign, "does not support item assignment"),
        ("reduce", lambda self, replicas, group: torch.zeros(1), "returned a Tensor"),
        ("reduce", lambda self, *_: setattr(self, "m", [torch.ones(1)]), "tensor on itself"),
        ("update", lambda self, replicas, group, step: None, r"for ranks \[\]"),
        ("update", lambda self, replicas, group, step: step(replicas[1]), r"for ranks \[1\]"),
        ("update", lambda self, replicas, group, step: step(replicas), "one replica, not a list"),
    ],
)
def test_slips_in_an_exchange(name, slip, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        counting(2, type("Mine", (Counting,), {f"simulated_{name}": slip}))


def test_saving_ranks_that_have_drifted_apart_without_saying_so():
    optimizer = counting(2)
    optimizer.param_groups[0]["params"][0].data += 1
    with pytest.raises(RuntimeError, match="weights_differ = True"):
        optimizer.state_dict(all_ranks=True)


def test_state_that_is_keyed_by_parameter_is_not_saved_in_silence():
    class ByTensor(Counting):
        def start(self, replica):
            replica.state.update(dict.fromkeys(replica.weights().values(), 0))

    with pytest.raises(TypeError, match="Use the parameter's name"):
        RealOptimizer(net(), torch.optim.SGD, ByTensor()).state_dict()
