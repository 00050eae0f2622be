"""The checkpoint format: `torch.optim`'s own, with more entries that it ignores.

Every checkpoint has "format_version", "algorithm" and "shapes". An exchange's state adds entries of
its own. If the ranks' weights drift apart, "ranks" lists each one's "state", "weights" and
"buffers", and under "settings" any numbers in its parameter groups that are not rank 0's. With
master weights, "master_weights" has those by parameter index, and so does each entry of "ranks".
Where the ranks of a node share one model, "ranks" has an entry for each node.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from course_lib.optimizers.buckets import fill_buckets, part_of
from course_lib.optimizers.ranks import Ranks
from course_lib.optimizers.replica import Replica, hyperparameters, overwrite
from course_lib.optimizers.saved import (
    PLAIN,
    RESIDUALS,
    Part,
    another_model,
    join_parts,
    read_range,
    snapshot,
)

__all__: list[str] = []

FORMAT_VERSION = 1
MASTERS = "master_weights"


def differs_by_rank(replica: Replica) -> bool:
    """Whether a checkpoint needs something from every rank, and so takes a collective."""
    return replica.layout.sharded or replica.exchange.weights_differ or replica.state.differs


def local_state(replica: Replica) -> dict[str, Any]:
    """A copy of all that one rank holds, on the CPU."""
    return _of_model(replica) | replica.state.local_state()


def collect(ranks: Ranks, recipient_rank: int | None) -> dict[str, Any] | None:
    """The entries of a checkpoint, for all ranks or for one. The others get None."""
    first = ranks.replicas[0]
    if not differs_by_rank(first):
        return local_state(first)
    if not (first.layout.sharded or first.exchange.weights_differ):
        _warn_if_weights_differ(ranks)
    entries = _collect_of_model(ranks, recipient_rank)
    parts = [(replica.state.local_state(), _numbers(replica)) for replica in ranks.replicas]
    if not (parts := ranks.gather_objects(parts, recipient_rank)):
        return None
    of_exchange, numbers = zip(*parts, strict=True)
    for own, (mine, *_) in zip(entries.get("ranks", ()), _by_worker(first, numbers), strict=False):
        own |= _differences(mine, numbers[0])
    return entries | first.state.join(of_exchange)


def own_parts(ranks: Ranks) -> list[dict[str, Any]]:
    """For `save`: what each replica here holds of a checkpoint. Every rank must call it."""
    first = ranks.replicas[0]
    of_rule = [replica.rule.own_parts() for replica in ranks.replicas]
    of_exchange = [replica.state.own_parts() for replica in ranks.replicas]
    if of_rule[0] is None or of_exchange[0] is None:
        whole = collect(ranks, 0) or {}
        return [assemble(r, whole) if r.overall_rank == 0 else {} for r in ranks.replicas]
    if first.state.differs and not (first.layout.sharded or first.exchange.weights_differ):
        _warn_if_weights_differ(ranks)
    numbers = ranks.gather_objects([_numbers(replica) for replica in ranks.replicas])

    def of(replica: Replica, state: Any, exchange: Any) -> dict[str, Any]:
        own = {"state": state | replica.unowned_state}
        if replica.masters is not None:
            own[MASTERS] = replica.masters.own_parts()
        if replica.exchange.weights_differ:
            own |= _own_weights(replica) | _differences(numbers[replica.overall_rank], numbers[0])
            own = {"ranks": [own if w == replica.worker else None for w in range(replica.workers)]}
        return assemble(replica, own | exchange) if replica.overall_rank == 0 else own | exchange

    return list(map(of, ranks.replicas, of_rule, of_exchange))


def assemble(replica: Replica, entries: Mapping[str, Any]) -> dict[str, Any]:
    indices = count()
    groups = [
        {**group, "params": [next(indices) for _ in group["params"]]} for group in replica.groups
    ]
    return {
        **entries,
        "param_groups": snapshot(groups),
        "format_version": FORMAT_VERSION,
        "algorithm": _algorithm(replica),
        "shapes": [list(p.shape) for p in replica.params],
    }


def read(saved: Any, replica: Replica) -> dict[str, Any]:
    """Check that `saved` fits this replica. Return it with its state keyed by parameter index."""
    param_groups = replica.groups
    algorithms = [_algorithm(replica), replica.rule.algorithm or PLAIN]
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError('This is not an optimizer\'s state dict, with "state" and "param_groups".')
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this course_lib reads up to "
            f"version {FORMAT_VERSION}. A newer course_lib may have saved it: upgrade."
        )
    algorithm = saved.get("algorithm", PLAIN)
    if algorithm not in algorithms:
        raise ValueError(
            f"The checkpoint is for {algorithm}, and this optimizer reads those for "
            f"{' or '.join(dict.fromkeys(algorithms))}."
        )
    theirs, ours = ([len(g["params"]) for g in gs] for gs in (saved["param_groups"], param_groups))
    if theirs != ours:
        raise ValueError(
            f"The checkpoint is of another model: its parameter groups have {theirs} tensors, "
            f"and this optimizer's have {ours}."
        )
    for name, p, shape in zip(replica.names, replica.params, saved.get("shapes", ()), strict=False):
        if tuple(shape) != p.shape:
            raise another_model(name, shape, p.shape)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if unknown := set(saved["state"]) - set(keys):
        raise ValueError(f"The checkpoint has state that belongs to no parameter: {unknown}.")
    state = {index: saved["state"][key] for index, key in enumerate(keys) if key in saved["state"]}
    return {**saved, "state": state, "algorithm": algorithm}


def prepare_load(replica: Replica, saved: Mapping[str, Any]) -> Callable[[], None]:
    """Do all of one rank's load that can fail, and change nothing. The result completes it."""
    load_exchange, copies, masters = replica.state.prepare_load(saved), [], saved.get(MASTERS, {})
    if any(saved.get(RESIDUALS, ())) and getattr(replica.exchange, "compress", None) is None:
        warnings.warn(
            "The checkpoint was saved with compress=, and this optimizer has none. So the "
            "residuals, which were still to be sent, are dropped.",
            stacklevel=2,
        )
    if replica.exchange.weights_differ and "ranks" in saved:
        own = saved["ranks"][replica.worker % len(saved["ranks"])]
        copies = _weights_and_buffers(replica, own)
        settings = own.get("settings", {})
        groups = [group | settings.get(n, {}) for n, group in enumerate(saved["param_groups"])]
        saved = {**saved, "state": own["state"], "param_groups": groups}
        masters = own.get(MASTERS, {})

    # The new inner optimizer is built over the new master weights.
    earlier = replica.masters
    replica.masters = loaded = None if earlier is None else earlier.loaded(masters)
    try:
        load_rule = replica.rule.prepare_load(saved)
    finally:
        replica.masters = earlier

    # A frozen parameter has no owner. Rank 0 keeps its state, for the next save or its unfreezing.
    unowned = {}
    if replica.layout.sharded and replica.rank == 0:
        owned = {index for index in replica.trainable if replica.params[index].numel()}
        unowned = snapshot({i: state for i, state in saved["state"].items() if i not in owned})

    def complete() -> None:
        replica.masters = loaded
        load_rule()
        replica.unowned_state = unowned
        for tensor, values in copies:
            overwrite(tensor, snapshot(values))
        load_exchange()

    return complete


def _warn_if_weights_differ(ranks: Ranks) -> None:
    """Only rank 0's weights and rule will be saved, so the exchange must keep all ranks alike."""
    sums = [repr([p.sum().item() for p in r.weights().values()]) for r in ranks.replicas]
    if len(set(ranks.gather_objects(sums))) > 1:
        warnings.warn(
            "The ranks' weights differ, so this checkpoint cannot resume them exactly. If they are "
            f"meant to, give {type(ranks.exchange).__name__} the attribute weights_differ = True.",
            RuntimeWarning,
            stacklevel=2,
        )


def _algorithm(replica: Replica) -> str:
    if replica.rule.algorithm and replica.exchange.inner:
        return f"{replica.exchange.algorithm} around {replica.rule.algorithm}"
    return replica.rule.algorithm or replica.exchange.algorithm or type(replica.exchange).__name__


def _of_model(replica: Replica) -> dict[str, Any]:
    own = {"state": replica.rule.local_state() | snapshot(replica.unowned_state)}
    if replica.masters is not None:
        own[MASTERS] = replica.masters.local_state()
    return own | snapshot(_own_weights(replica)) if replica.exchange.weights_differ else own


def _own_weights(replica: Replica) -> dict[str, Any]:
    """In a node, the first rank gives all that is whole, and at stage 3 each gives its slices."""
    weights: dict[int, Tensor | Part] = {}
    for index, p in ((index, replica.params[index]) for index in replica.trainable):
        if replica.shards is not None and p in replica.slices:
            weights[index] = Part(tuple(p.shape), {replica.shards.starts[p]: replica.slices[p]})
        elif replica.leads_worker:
            weights[index] = p
    buffers = dict(replica.model.named_buffers()) if replica.leads_worker else {}
    return {"weights": weights, "buffers": buffers}


def _by_worker(replica: Replica, by_rank: Sequence[Any]) -> list[Sequence[Any]]:
    n = replica.overall_size // replica.workers
    return [by_rank[first : first + n] for first in range(0, len(by_rank), n)]


def _join_node(replica: Replica, parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One node's entry in "ranks", from what its ranks hold."""
    joins: dict[str, Any] = {"state": replica.rule.join}
    joins |= {} if replica.masters is None else {MASTERS: replica.masters.join}
    return {key: joins.get(key, join_parts)([own[key] for own in parts]) for key in parts[0]}


def _collect_of_model(ranks: Ranks, recipient_rank: int | None) -> dict[str, Any]:
    """Join every rank's `_of_model`, a few parameters at a time.

    What is sent is pickled, received and unpickled, and each of those is a copy. Sent all at once,
    the state would be held four times over.
    """
    first = ranks.replicas[0]
    are_alike = not first.exchange.weights_differ  # so that the first node can speak for all
    left = [{} if replica.node and are_alike else _of_model(replica) for replica in ranks.replicas]
    entries: dict[str, Any] = {"state": {}}
    by_rank: list[dict[str, Any]] = [{} for _ in range(first.workers)]
    limit = part_of(sum(p.nbytes for p in first.params), 32)
    batches: list[Any] = fill_buckets(first.params, limit, range(len(first.params)))
    for batch in [*batches, *([None] if first.exchange.weights_differ else [])]:
        own = [_take(own, batch) for own in left]
        if not (parts := ranks.gather_objects(own, recipient_rank)):
            continue
        of_node = parts[: first.world_size]
        entries["state"] |= first.rule.join([part["state"] for part in of_node])
        if not are_alike:
            for whole, same in zip(by_rank, _by_worker(first, parts), strict=True):
                part = _join_node(first, same) if first.exchange.inner else same[0]
                for key, values in part.items():
                    whole.setdefault(key, {}).update(values)
        elif first.masters is not None:
            masters = first.masters.join([part[MASTERS] for part in of_node])
            entries.setdefault(MASTERS, {}).update(masters)
    entries["state"] = dict(sorted(entries["state"].items()))
    return entries | {"ranks": by_rank} if first.exchange.weights_differ else entries


def _take(own: dict[str, Any], indices: Sequence[int] | None) -> dict[str, Any]:
    """Remove these parameters' entries from `own`, and return them. None takes all that is left."""
    return {
        key: {
            i: entries.pop(i)
            for i in (list(entries) if indices is None else indices)
            if i in entries
        }
        for key, entries in own.items()
    }


def _weights_and_buffers(replica: Replica, own: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Each of the model's tensors that one rank's entry has values for, with those values."""
    copies = []
    for p, values in ((replica.params[index], values) for index, values in own["weights"].items()):
        if replica.shards is not None and p in replica.slices:
            start, p = replica.shards.starts[p], replica.slices[p]
            values = read_range(values, start, start + len(p))
        copies.append((p, values))
    for name, buffer in replica.model.named_buffers():
        if (values := own["buffers"].get(name)) is not None:
            if buffer.shape != values.shape:
                raise another_model(name, values.shape, buffer.shape)
            copies.append((buffer, values))
    return copies


def _numbers(replica: Replica) -> list[dict[str, Any]]:
    """The numbers in each group. Some optimizers keep an estimate there, which is a rank's own."""
    return [
        snapshot(
            {k: v for k, v in hyperparameters(g).items() if isinstance(v, int | float | Tensor)}
        )
        for g in replica.groups
    ]


def _differences(
    groups: Sequence[Mapping[str, Any]], of_rank_0: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    def is_same(a: Any, b: Any) -> bool:
        return type(a) is type(b) and (torch.equal(a, b) if isinstance(a, Tensor) else a == b)

    settings = {}
    for number, (group, first) in enumerate(zip(groups, of_rank_0, strict=True)):
        if own := {key: v for key, v in group.items() if not is_same(v, first.get(key))}:
            settings[number] = own
    return {"settings": settings} if settings else {}
