import pytest
import torch
import torch.distributed as dist

from course_lib import compare
from course_lib.cluster import RankError
from course_lib.collectives import SimulatedGroup, Trace, real, simulated
from tests.support import WORLD_SIZES

SHAPES = [(101,), (3,), (1,), (0,), (), (5, 3), (24,)]
LAYOUTS = {
    "transposed": lambda t: t.view(6, 5).t(),
    "strided": lambda t: t[::3],
    "offset": lambda t: t[7:],
    "one strided element": lambda t: t.view(6, 5)[2:3, 1],
    "expanded": lambda t: t[:1].expand(9),
    "needs grad": lambda t: t.requires_grad_(),
}


def draw(rank, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return (10 * torch.randn(shape, generator=generator)).to(dtype)


def everything(twin, x, world_size, numel, **options):
    """Every collective, in both twins' spelling. Uneven sizes leave rank 0 with nothing."""
    cuts = [0, *(numel * r * r // world_size**2 for r in range(world_size - 1)), numel]
    sizes = [cuts[r + 1] - cuts[r] for r in range(world_size)]
    with Trace() as trace:
        results = {name: getattr(twin, name)(x, **options) for name in simulated.__all__}
        results["broadcast from last"] = twin.broadcast(x, src=world_size - 1, **options)
        results["reduce to last"] = twin.reduce(x, dst=world_size - 1, **options)
        results["uneven all_to_all"] = twin.all_to_all(x, sizes, **options)
        results["uneven shards"] = twin.reduce_scatter(x, sizes, **options)
        results["uneven whole"] = twin.all_gather(results["uneven shards"], sizes, **options)
    return results, trace


def on_a_rank(make, collectives, device="cpu", group=None):
    x = make(dist.get_rank(group)).to(device)
    before = x.detach().clone()
    options = {"collectives": collectives, "process_group": group}
    results, trace = everything(real, x, dist.get_world_size(group), x.numel(), **options)
    assert torch.equal(x, before)
    for result in results.values():
        if result is not None and result.numel():
            assert result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
            assert result.device == x.device and not result.requires_grad
    return results, trace


def assert_twins_agree(by_rank, make, identical, **options):
    x = [make(rank) for rank in range(len(by_rank))]
    expected, expected_trace = everything(simulated, x, len(x), x[0].numel(), **options)
    actual = {name: [results[name] for results, _ in by_rank] for name in expected}
    canary = torch.zeros(1)  # so that there is something to compare, even among empty tensors
    compare([expected, canary], [actual, canary]).check(identical=identical)
    assert Trace.merge([trace for _, trace in by_rank]) == expected_trace


@pytest.mark.parametrize("collectives", ["ordered", "native"])
@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_twins_agree_at_every_size(ranks, world_size, collectives):
    for shape in SHAPES:

        def make(rank, shape=shape):
            return draw(rank, shape)

        by_rank = ranks(world_size).run(on_a_rank, make, collectives)
        assert_twins_agree(by_rank, make, identical=collectives == "ordered")


@pytest.mark.parametrize(
    ("dtype", "collectives"),
    [
        *((d, "ordered") for d in (torch.int16, torch.bool, torch.complex64)),
        *(
            (d, algorithm)
            for d in (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32)
            for algorithm in ("ordered", "native")
        ),
    ],
)
def test_twins_agree_in_every_dtype(ranks, dtype, collectives):
    def make(rank):
        return draw(rank, (11,)).abs().to(dtype)

    by_rank = ranks(3).run(on_a_rank, make, collectives)
    assert_twins_agree(by_rank, make, identical=collectives == "ordered")


@pytest.mark.parametrize("collectives", ["ordered", "native"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_values_of_their_copies(ranks, layout, collectives):
    def view(rank):
        return LAYOUTS[layout](draw(rank, (30,)))

    by_rank = ranks(3).run(on_a_rank, view, collectives)
    assert_twins_agree(by_rank, lambda r: view(r).contiguous(), identical=collectives == "ordered")


@pytest.mark.parametrize("collectives", ["ordered", "native"])
def test_a_subgroup_numbers_its_own_ranks_and_is_traced_under_the_global_ones(ranks, collectives):
    def make(rank):
        return draw(rank, (10,))

    def in_subgroup():
        group = dist.new_group([1, 2, 3])
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match="not a member"):
                real.all_reduce(make(0), process_group=group)
            return None
        return on_a_rank(make, collectives, group=group)

    by_rank, twin = ranks(4).run(in_subgroup)[1:], SimulatedGroup([1, 2, 3])
    assert_twins_agree(by_rank, make, identical=collectives == "ordered", process_group=twin)
    assert [set(trace.events[0].sent) for _, trace in by_rank] == [{1}, {2}, {3}]


def test_the_traces_of_groups_that_work_side_by_side_merge_into_the_simulations(ranks):
    within, across = ([0, 1], [2, 3]), ([0, 2], [1, 3])

    def job():
        r = dist.get_rank()
        node = [dist.new_group(pair) for pair in within][r // 2]
        replicas = [dist.new_group(pair) for pair in across][r % 2]
        with Trace() as trace:
            shard = real.reduce_scatter(torch.ones(8 * (1 + r // 2)), process_group=node)
            real.all_reduce(shard[:4], process_group=replicas)
            real.broadcast(shard[:1], src=3)
        return trace

    with Trace() as expected:
        for length, pair in zip((8, 16), within, strict=True):
            simulated.reduce_scatter([torch.ones(length)] * 2, process_group=SimulatedGroup(pair))
        for pair in across:
            simulated.all_reduce([torch.ones(4)] * 2, process_group=SimulatedGroup(pair))
        simulated.broadcast([torch.ones(1)] * 4, src=3)
    merged = Trace.merge(ranks(4).run(job))
    assert merged == expected and merged.bytes_by_rank == [32, 32, 48, 60]


@pytest.mark.parametrize("members", [[], [0, 0], [-1, 0], [0, 1, 2]])
def test_a_simulated_group_that_does_not_fit(members):
    with pytest.raises(ValueError, match="group"):
        simulated.all_gather([torch.ones(1)] * 2, process_group=SimulatedGroup(members))


@pytest.mark.parametrize("collectives", ["ordered", "native"])
def test_without_a_process_group_it_is_a_world_of_one(collectives):
    result = everything(real, draw(0, (5,)), 1, 5, collectives=collectives)
    assert_twins_agree([result], lambda rank: draw(rank, (5,)), identical=True)


def test_the_cpu_default_is_ordered_and_native_is_really_another_order(ranks):
    def sums():
        x = draw(dist.get_rank(), (1000,))
        return real.all_reduce(x), real.all_reduce(x, collectives="native")

    default, native = ranks(4).run(sums)[0]
    expected = simulated.all_reduce([draw(rank, (1000,)) for rank in range(4)])[0]
    assert compare(expected, default).verdict == "identical"
    assert compare(expected, native).verdict == "within tolerance"


def test_a_message_of_the_users_own_can_be_in_flight(ranks):
    def interleave():
        rank, mine = dist.get_rank(), torch.tensor([7.0])
        pending = dist.isend(mine, 1) if rank == 0 else None
        gathered = real.all_gather(torch.tensor([float(rank)]))
        pending.wait() if pending else dist.recv(mine.zero_(), 0)
        return gathered.tolist(), mine.item()

    assert ranks(2).run(interleave) == [([0, 1], 7)] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: real.all_reduce(torch.ones(1), collectives="fast"), '"ordered" or "native"'),
        (lambda: real.all_reduce([torch.ones(1)]), "is a list"),
        (lambda: real.broadcast(torch.ones(1), src=2), "src=2 is not a rank"),
        (lambda: real.all_gather(torch.ones(1), sizes=[2, 2]), "but it holds 1"),
    ],
)
def test_bad_calls_are_refused(ranks, call, message):
    with pytest.raises(RankError, match=message):
        ranks(2).run(call)


@pytest.mark.slow
def test_a_collective_inside_torch_compile(ranks):
    def job():
        compiled = torch.compile(lambda x: real.all_reduce(2 * x) + 1, backend="eager")
        return compiled(torch.full((4,), dist.get_rank())).tolist()

    assert ranks(3).run(job) == [[7] * 4] * 3
