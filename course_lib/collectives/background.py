"""The real collectives, tuned for optimizers: they run in the background, and copy little.

Each gives the same result and the same trace as its namesake in `real.py`, with two differences:

- It is a generator, which starts its messages and then yields, so the caller can compute while
  they travel. Resuming it waits for them. A `Pipeline` drives a few at a time.
- Its vector comes as `parts`: contiguous vectors of one dtype, read as if joined end to end. Large
  parts are sent from where they lie, and received where they belong.
"""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeVar, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.collectives import backend, real
from course_lib.collectives.backend import Wire
from course_lib.collectives.chunks import chunk_size, cut_parts, even_sizes, fill, rows_by_part
from course_lib.collectives.real import Options
from course_lib.collectives.trace import record

__all__: list[str] = []

T = TypeVar("T")
Operation = Generator[None, None, T]

# Copying a part that is smaller than this into a shared message is quicker than sending it alone.
_ALONE_BYTES = 512 * 1024


class Pipeline:
    """Runs operations in the order they are started, with at most `depth` of them in flight."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.in_flight: deque[Operation[Any]] = deque()

    def start(self, operation: Operation[Any]) -> None:
        self.drain(leave=self.depth - 1)
        self.in_flight.append(operation)
        next(operation, None)

    def drain(self, leave: int = 0) -> None:
        while len(self.in_flight) > leave:
            for _ in self.in_flight.popleft():
                pass


def wait(operation: Operation[T]) -> T:
    """Run one operation to its end, and return its result."""
    try:
        while True:
            next(operation)
    except StopIteration as end:
        return end.value


def finish(operations: Iterable[Operation[Any]], depth: int = 4) -> None:
    """Run all of `operations` to their ends."""
    pipeline = Pipeline(depth)
    for operation in operations:
        pipeline.start(operation)
    pipeline.drain()


def reduce_scatter(
    parts: Sequence[Tensor], sizes: Sequence[int], spare: bool = False, **via: Unpack[Options]
) -> Operation[list[Tensor]]:
    """Return this rank's chunk of the sum, cut where `parts` are. Leave them unchanged.

    If they are `spare`, a world of one returns them without a copy.
    """
    wire, chunks = _wire(parts, via), cut_parts(parts, sizes)
    if not (wire.others or wire.native):
        record("reduce_scatter", {0: 0})
        return chunks[0] if spare else _like(chunks[0], torch.cat(list(parts)))
    if not _has_direct_route(wire):
        return _like(chunks[wire.rank], real.reduce_scatter(torch.cat(list(parts)), sizes, **via))
    record("reduce_scatter", {wire.rank: (sum(sizes) - sizes[wire.rank]) * parts[0].itemsize})
    if not _suits_backend(wire, sizes):
        return (yield from _add_chunks(wire, chunks))
    flat, total = _padded(parts, wire.world_size), parts[0].new_empty(sizes[0])
    yield from _wait([backend.reduce_scatter_single(total, flat, wire.group, async_op=True)])
    unpadded = total if sizes[wire.rank] == sizes[0] else total[: sizes[wire.rank]].clone()
    return _like(chunks[wire.rank], unpadded)


def all_to_all(
    parts: Sequence[Tensor], sizes: Sequence[int], **via: Unpack[Options]
) -> Operation[list[Tensor]]:
    """Return this rank's chunk of every rank's vector, as `rows_by_part` cuts it."""
    wire, chunks = _wire(parts, via), cut_parts(parts, sizes)
    mine, N = chunks[wire.rank], wire.world_size
    if not _has_direct_route(wire):
        return rows_by_part(real.all_to_all(torch.cat(list(parts)), sizes, **via), mine, N)
    record("all_to_all", {wire.rank: (sum(sizes) - sizes[wire.rank]) * parts[0].itemsize})
    rows = [part.new_empty(N, len(part)) for part in mine]
    slots = [(r, message) for r in wire.others for message in _messages([m[r] for m in rows])]
    send = [(r, _joined(message)) for r in wire.others for message in _messages(chunks[r])]
    yield from _receive(wire, send, slots)
    for matrix, part in zip(rows, mine, strict=True):
        matrix[wire.rank] = part
    return rows


def all_gather_(
    parts: Sequence[Tensor], sizes: Sequence[int], **via: Unpack[Options]
) -> Operation[None]:
    """In place: overwrite chunk r of `parts` with rank r's, for every other rank r."""
    wire = _wire(parts, via)
    chunks = cut_parts(parts, sizes)
    mine = [parts[0][:0], *chunks[wire.rank]]
    if wire.tensor.device != wire.home:
        return fill(parts, real.all_gather(torch.cat(mine), sizes, **via))
    record("all_gather", {wire.rank: len(wire.others) * sizes[wire.rank] * parts[0].itemsize})
    if not _suits_backend(wire, sizes):
        return (yield from _share_chunks(wire, chunks))
    shard = torch.cat([*mine, parts[0].new_zeros(sizes[0] - sizes[wire.rank])])
    whole = shard.new_empty(wire.world_size * sizes[0])
    yield from _wait([backend.all_gather_single(whole, shard, wire.group, async_op=True)])
    return fill(parts, whole[: sum(sizes)])


def all_reduce(parts: Sequence[Tensor], **via: Unpack[Options]) -> Operation[Tensor]:
    """Return the sum, as one new vector. `parts` are copied at the start."""
    numel, flat = sum(part.numel() for part in parts), _padded(parts, _wire(parts, via).world_size)
    del parts  # so that the caller can free them while the copy travels
    yield from all_reduce_([flat], **via)
    return flat[:numel]


def all_reduce_(
    parts: Sequence[Tensor], divisor: int = 1, **via: Unpack[Options]
) -> Operation[None]:
    """In place: overwrite `parts` with their sums ÷ `divisor`."""
    wire, numel = _wire(parts, via), sum(part.numel() for part in parts)
    if not _has_direct_route(wire):
        return fill(parts, _divided(real.all_reduce(torch.cat(list(parts)), **via), divisor))
    N, k = wire.world_size, chunk_size(numel, wire.world_size)
    record("all_reduce", {wire.rank: 2 * (N - 1) * k * parts[0].itemsize})
    if wire.native:
        flat = _joined(list(parts))
        yield from _wait([dist.all_reduce(flat, group=wire.group, async_op=True)])
        _divided(flat, divisor)
        if len(parts) > 1:
            fill(parts, flat)
    elif numel:
        chunks = cut_parts([*parts, parts[0].new_zeros(N * k - numel)], [k] * N)
        for part, total in zip(
            chunks[wire.rank], (yield from _add_chunks(wire, chunks)), strict=True
        ):
            part.copy_(total) if divisor == 1 else torch.div(total, divisor, out=part)
        yield from _share_chunks(wire, chunks)


def _add_chunks(wire: Wire, chunks: list[list[Tensor]]) -> Operation[list[Tensor]]:
    """Send chunk r to rank r, and add up what arrives here in rank order, part by part."""
    mine = _messages(chunks[wire.rank])
    arrived = {r: [_buffer(message) for message in mine] for r in wire.others}
    send = [(r, _joined(message)) for r in wire.others for message in _messages(chunks[r])]
    yield from _wait(wire.post(send, [(r, slot) for r in wire.others for slot in arrived[r]]))
    del send

    # The sum builds up in the first vector that arrived. On rank 0 that swaps the first two terms,
    # which changes no bit: a + b is b + a.
    sums: dict[Tensor, Tensor] = {}
    for number, message in enumerate(mine):
        total, *terms = (arrived[r][number] for r in wire.others)
        terms.insert(max(wire.rank - 1, 0), _joined(message))
        for term in terms:
            total += term
        sums.update(zip(message, _like(message, total), strict=True))
    return [sums[part] for part in chunks[wire.rank]]


def _share_chunks(wire: Wire, chunks: list[list[Tensor]]) -> Operation[None]:
    """Send this rank's chunk to every other rank, and receive theirs in place."""
    if not wire.others:
        return
    outgoing = [_joined(message) for message in _messages(chunks[wire.rank])]
    send = [(r, tensor) for tensor in outgoing for r in wire.others]
    slots = [(r, message) for r in wire.others for message in _messages(chunks[r])]
    yield from _receive(wire, send, slots)


def _receive(
    wire: Wire, send: list[tuple[int, Tensor]], slots: list[tuple[int, list[Tensor]]]
) -> Operation[None]:
    """Send, and receive each (peer, message) into the message's own parts."""
    incoming = [(r, parts, parts[0] if len(parts) == 1 else _buffer(parts)) for r, parts in slots]
    yield from _wait(wire.post(send, [(r, slot) for r, _, slot in incoming]))
    for _, message, slot in incoming:
        if len(message) > 1:
            fill(message, slot)


def _messages(chunk: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each large part travels alone, and all the small ones together."""
    small = [part for part in chunk if part.nbytes < _ALONE_BYTES]
    return [[part] for part in chunk if part.nbytes >= _ALONE_BYTES] + ([small] if small else [])


def _divided(total: Tensor, divisor: int) -> Tensor:
    return total if divisor == 1 else total.div_(divisor)


def _joined(message: list[Tensor]) -> Tensor:
    return message[0] if len(message) == 1 else torch.cat(message)


def _buffer(message: list[Tensor]) -> Tensor:
    return message[0].new_empty(sum(part.numel() for part in message))


def _like(parts: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    return list(flat.split([part.numel() for part in parts])) if parts else []


def _padded(parts: Sequence[Tensor], world_size: int) -> Tensor:
    numel = sum(part.numel() for part in parts)
    padding = parts[0].new_zeros(chunk_size(numel, world_size) * world_size - numel)
    return torch.cat([*parts, padding])


def _wait(requests: Sequence[Any]) -> Operation[None]:
    yield
    for request in requests:
        request.wait()


def _wire(parts: Sequence[Tensor], via: Options) -> Wire:
    return Wire(parts[0].new_empty(0), via["process_group"], via["collectives"])


def _has_direct_route(wire: Wire) -> bool:
    """False with nobody to send to, and for ranks that share a GPU and so go through the CPU."""
    return (bool(wire.others) or wire.native) and wire.tensor.device == wire.home


def _suits_backend(wire: Wire, sizes: Sequence[int]) -> bool:
    """A backend's own collectives would pad uneven chunks to the largest, and send the padding."""
    return wire.native and list(sizes) == even_sizes(sum(sizes), wire.world_size)
