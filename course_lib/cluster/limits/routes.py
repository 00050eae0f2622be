"""What one rank sends to whom in each of torch's collectives, and in how many hops.

These are the bytes that the course's trace counts. All-reduce, all-gather and reduce-scatter go
round a ring, so a rank sends only to its right-hand neighbour. The rest go straight to their ranks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from course_lib.memory import tensors_in
from course_lib.torch_internals import unbox_group


class Route(NamedTuple):
    sent: dict[int, float]  # bytes, by the place in the group of the rank that gets them
    hops: int  # the messages that must follow one another
    is_ring: bool = False


def _bytes(tensors: Any) -> int:
    return sum(
        t.nbytes if not t.is_sparse else t.coalesce().values().nbytes for t in tensors_in(tensors)
    )


def _ring(r: int, N: int, chunk: float, laps: int = 1) -> Route:
    hops = laps * (N - 1)
    return Route({(r + 1) % N: hops * chunk}, hops, is_ring=True)


def _all_reduce(r: int, N: int, tensors: Any, *_: Any) -> Route:
    return _ring(r, N, _bytes(tensors) / N, laps=2)


def _all_gather(r: int, N: int, out: Any, shard: Any, *_: Any) -> Route:
    return _ring(r, N, _bytes(shard))


def _reduce_scatter(r: int, N: int, shard: Any, *_: Any) -> Route:
    return _ring(r, N, _bytes(shard))


def _broadcast(r: int, N: int, tensors: Any, group: Any, root: int, *_: Any) -> Route:
    return Route(dict.fromkeys(range(N), _bytes(tensors)) if r == root else {}, _tree(N))


def _reduce(r: int, N: int, tensors: Any, group: Any, op: Any, root: int, *_: Any) -> Route:
    return Route({root: _bytes(tensors)}, _tree(N))


def _gather(r: int, N: int, out: Any, shard: Any, group: Any, root: int, *_: Any) -> Route:
    return Route({root: _bytes(shard)}, 1)


def _scatter(r: int, N: int, shard: Any, given: Any, group: Any, root: int, *_: Any) -> Route:
    return Route(dict.fromkeys(range(N), _bytes(shard)) if r == root else {}, 1)


def _all_to_all(r: int, N: int, out: Any, given: Sequence[Tensor], *_: Any) -> Route:
    return Route({peer: _bytes(tensor) for peer, tensor in enumerate(given)}, 1)


def _all_to_all_single(
    r: int, N: int, out: Tensor, given: Tensor, group: Any, out_rows: Any, rows: Any, *_: Any
) -> Route:
    rows = rows or [1] * N  # an even split
    return Route({peer: given.nbytes * n / (sum(rows) or 1) for peer, n in enumerate(rows)}, 1)


def _barrier(r: int, N: int, *_: Any) -> Route:
    return Route(dict.fromkeys(range(N), 0), 1)


def _send(r: int, N: int, tensors: Any, group: Any, dst: int, *_: Any) -> Route:
    return Route({dst: _bytes(tensors)}, 1)


def _receive(r: int, N: int, *_: Any) -> Route:
    return Route({}, 0)


def _tree(N: int) -> int:
    return math.ceil(math.log2(N))


# By the name of torch's operator: the place of the group among its arguments, and its route.
ROUTES: dict[str, tuple[int, Callable[..., Route]]] = {
    "allreduce_": (1, _all_reduce),
    "allreduce_coalesced_": (1, _all_reduce),
    "allgather_": (2, _all_gather),
    "allgather_base_": (2, _all_gather),
    "allgather_coalesced_": (2, _all_gather),
    "allgather_into_tensor_coalesced_": (2, _all_gather),
    "reduce_scatter_": (2, _reduce_scatter),
    "reduce_scatter_base_": (2, _reduce_scatter),
    "reduce_scatter_tensor_coalesced_": (2, _reduce_scatter),
    "broadcast_": (1, _broadcast),
    "reduce_": (1, _reduce),
    "gather_": (2, _gather),
    "scatter_": (2, _scatter),
    "alltoall_": (2, _all_to_all),
    "alltoall_base_": (2, _all_to_all_single),
    "barrier": (1, _barrier),
    "send": (1, _send),
    "recv_": (1, _receive),
}


def cost_of(operator: str, args: Sequence[Any]) -> tuple[float, int]:
    """The bytes that this rank sends to other ranks in one call of an operator, and the hops."""
    place, route_of = ROUTES[operator]
    group = unbox_group(args[place])
    route = route_of(group.rank(), group.size(), *args)
    return sum(count for peer, count in route.sent.items() if peer != group.rank()), route.hops
