"""Honour what a loop does to `optimizer.param_groups` and `optimizer.state`, or refuse it."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.layouts.groups import Group


class StateByParameter(MutableMapping[Any, Any]):
    """`optimizer.state`. It finds a parameter's state even if that is kept with a master weight.

    In a simulation it finds any replica's parameter, but lists only the first's.
    """

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._pairs = [(replica.rule, replica.rule.state) for replica in replicas]
        self._replicas = replicas

    def __getitem__(self, key: Any) -> Any:
        state, key = self._find(key)
        return state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        state, key = self._find(key)
        state[key] = value

    def __delitem__(self, key: Any) -> None:
        state, key = self._find(key)
        del state[key]

    def __contains__(self, key: object) -> bool:
        state, key = self._find(key)
        return key in state

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        first = self._replicas[0]
        params = dict(zip(first.stepped, first.params, strict=True))
        return iter([params.get(key, key) for key in self._pairs[0][1]])

    def __len__(self) -> int:
        return len(self._pairs[0][1])

    def clear(self) -> None:
        for _, state in self._pairs:
            state.clear()

    def __repr__(self) -> str:
        return repr(dict(self))

    def _find(self, key: Any) -> tuple[dict[Any, Any], Any]:
        for replica, (rule, state) in zip(self._replicas, self._pairs, strict=True):
            if (index := replica.index_of.get(key)) is not None:
                return state, rule.key_in_state(index)
        return self._pairs[0][1], key


def adopt_groups(first: Replica, groups: Sequence[Group]) -> None:
    """Hyperparameters may change at any time, but the ranks have agreed on who owns what."""
    listed = [(number, id(p)) for number, group in enumerate(groups) for p in group["params"]]
    if listed != list(zip(first.group_of, map(id, first.params), strict=True)):
        raise RuntimeError(
            "param_groups no longer lists the parameters that this optimizer was given, in "
            "their places. They have been assigned to buckets and ranks, so only the "
            "hyperparameters can be changed there. To add parameters, use add_param_group(). "
            "To stop training one, set its requires_grad to False."
        )
    first.groups[:] = groups


def adopt_state(replicas: Sequence[Replica], assigned: Any) -> None:
    """After `optimizer.state = assigned`. An empty one resets the state."""
    if any(assigned.values()):
        raise RuntimeError(
            "optimizer.state was replaced, but a rank holds its state in a form of its own, so "
            "the earlier state has been put back. Use load_state_dict() to set the state."
        )
    for replica in replicas:
        replica.rule.reset()
