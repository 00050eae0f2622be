"""Bring the ranks' parts of a checkpoint together in memory, as `save` does on disk."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from course_lib.optimizers.checkpoints import contents
from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.layouts.buckets import part_of
from course_lib.optimizers.saved import Part, snapshot


def gather_parts(ranks: Ranks, entries: Sequence[Any], recipient_rank: int | None = None) -> Any:
    """Merge all the ranks' parts of a checkpoint into one copy, on the CPU.

    `entries` has those of each replica in this process. If there is a `recipient_rank`, it alone
    gets the result, and the other ranks get None.

    What is sent is pickled, received and unpickled, and each of those is a copy. Sent all at once,
    the state would be held four times over, so a few tensors go at a time.
    """
    # 1. Every rank learns who holds what. Where several hold a run, the lowest of them sends it.
    parts: list[dict[str, Part]] = [{} for _ in entries]
    offers = [
        (contents.outline(own, held), {key: _sizes(part) for key, part in held.items()})
        for own, held in zip(entries, parts, strict=True)
    ]
    outlines, sizes = zip(*ranks.gather_objects(offers), strict=True)
    senders: dict[str, dict[int, int]] = {}  # for each tensor, by the start of a run
    counts: Counter[str] = Counter()  # each tensor's bytes
    for rank, of_rank in enumerate(sizes):
        for key, runs in of_rank.items():
            for start, count in runs.items():
                if senders.setdefault(key, {}).setdefault(start, rank) == rank:
                    counts[key] += count

    # 2. They send their runs, and the recipients join them.
    whole, limit = {}, part_of(sum(p.nbytes for p in ranks.replicas[0].params), 32)
    for keys in _batches(counts, limit):
        sent = [
            {
                (key, start): snapshot(held[key].runs[start])
                for key in keys
                for start, sender in senders[key].items()
                if sender == replica.overall_rank
            }
            for replica, held in zip(ranks.replicas, parts, strict=True)
        ]
        if arrived := ranks.gather_objects(sent, recipient_rank):
            for key in keys:
                runs = [arrived[rank][key, start] for start, rank in sorted(senders[key].items())]
                whole[key] = runs[0] if len(runs) == 1 else torch.cat([r.reshape(-1) for r in runs])

    if recipient_rank not in (None, *(replica.overall_rank for replica in ranks.replicas)):
        return None
    outline = reduce(contents.merge, outlines)
    return contents.fill(outline, lambda key, shape: whole[key].reshape(shape))


def _sizes(part: Part) -> dict[int, int]:
    return {start: run.nbytes for start, run in part.runs.items() if run.numel()}


def _batches(counts: Mapping[str, int], limit: int) -> Iterator[list[str]]:
    keys, total = [], 0
    for key, count in counts.items():
        keys.append(key)
        if (total := total + count) >= limit:
            yield keys
            keys, total = [], 0
    yield keys
