"""Any `torch.optim` class as a rule. The instance that a rank builds is its *inner* optimizer."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.optimizers.layouts import Piece, Sharded, Slice
from course_lib.optimizers.replica import Group, Replica, hyperparameters
from course_lib.optimizers.rule import Entries, Rule
from course_lib.optimizers.saved import Stored, another_model, snapshot

__all__: list[str] = []

Tensors = Sequence[tuple[int, Tensor]]  # each with the index of its parameter
State = Mapping[str, Any]  # one tensor's, such as Adam's step, exp_avg and exp_avg_sq

_CACHE_BYTES = 256 * 1024
_ELSEWHERE = {
    "compress": "DataParallelOptimizer and LocalSGD can. To compress between nodes that shard, "
    "build LocalSGD around this one, with ranks_per_node= and compress=.",
    "ranks_per_node": "Zero can, and so can LocalSGD, around Zero, Shampoo, Muon or Soap.",
}


class TorchRule(Rule):
    """Where every rank owns everything, the inner optimizer steps the parameters themselves."""

    inner: Optimizer
    reads_stored = True

    def __init__(
        self, replica: Replica, optimizer_class: type[Optimizer], keywords: Mapping[str, Any]
    ) -> None:
        super().__init__(replica)
        _check_class(optimizer_class)
        self.optimizer_class, self.keywords = optimizer_class, keywords
        self.settings = {"optimizer": optimizer_class.__name__}

    def start(self) -> None:
        self._adopt(self._build(list(enumerate(self.replica.stepped))))

    def reset(self) -> None:
        self.state = self.inner.state = defaultdict(dict)

    def add_group(self, group: Group) -> None:
        self.inner.add_param_group({**hyperparameters(group), "params": list(group["params"])})

    def add_pieces(self, pieces: Sequence[Piece], saved: Entries) -> None:
        """The inner optimizer has had these parameters all along, but not their master weights."""
        masters = {} if self.replica.masters is None else self.replica.masters.of_parameter
        master_of = {self.replica.params[index]: master for index, master in masters.items()}
        for group in self.inner.param_groups if masters else ():
            group["params"][:] = [master_of.get(p, p) for p in group["params"]]
        for p in [p for p in self.state if p in master_of]:
            self.state[master_of[p]] = {
                key: value.float()
                if isinstance(value, Tensor) and value.dtype == p.dtype
                else value
                for key, value in self.state.pop(p).items()
            }

    def step(self, weights: Mapping[Piece, Tensor], /, **keywords: Any) -> None:
        self.call(weights, "step", **keywords)

    def call(self, weights: Mapping[Piece, Tensor], method: str, /, *args: Any, **kw: Any) -> Any:
        """Call one of the inner optimizer's methods, with the groups' present hyperparameters."""
        self._warn_if_state_was_asked_for()
        pairs = list(zip(self.replica.groups, self.inner.param_groups, strict=True))
        for group, inner_group in pairs:
            inner_group.update(hyperparameters(group))
        result = getattr(self.inner, method)(*args, **kw)
        for group, inner_group in pairs:  # some optimizers keep a count there
            group.update(hyperparameters(inner_group))
        return result

    def local_state(self) -> Entries:
        return snapshot(TorchRule.own_parts(self))

    def own_parts(self) -> Entries:
        params = enumerate(self.replica.stepped)
        return {index: dict(self.state[p]) for index, p in params if self.state.get(p)}

    def join(self, by_rank: Sequence[Entries]) -> Entries:
        return by_rank[0]

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        inner = self._load(list(enumerate(self.replica.stepped)), snapshot(saved["state"]), saved)
        return lambda: self._adopt(inner)

    def _warn_if_state_was_asked_for(self) -> None:
        """`state[p]` makes an empty entry, as it does in any optimizer, and so leaves a trace."""
        if asked := [
            i
            for i in self._kept_apart()
            if self.state.pop(self.replica.params[i], None) is not None
        ]:
            self.replica.warn_after_step(
                f"optimizer.state[{self.replica.names[asked[0]]}] was read or edited, but under "
                "Zero, or with master weights, it is empty and the step ignores it: the state "
                "belongs to the pieces or the copies that are stepped. Read the state with "
                "state_dict(all_ranks=True), and set it with load_state_dict()."
            )

    def _kept_apart(self) -> Iterable[int]:
        """The parameters whose state is not kept under the parameter itself."""
        return () if self.replica.masters is None else self.replica.masters.indices

    def _adopt(self, inner: Optimizer) -> None:
        self.inner, self.state, self.defaults = inner, inner.state, inner.defaults
        for group, inner_group in zip(self.replica.groups, inner.param_groups, strict=True):
            group.update(hyperparameters(inner_group))

    def _build(self, tensors: Tensors) -> Optimizer:
        return self.optimizer_class(self._grouped(self.replica.groups, tensors), **self.keywords)

    def _load(
        self, tensors: Tensors, states: Mapping[int, State], saved: Mapping[str, Any]
    ) -> Optimizer:
        """A new inner optimizer, with `saved`'s groups, and `states` by place in `tensors`.

        It keeps the tensors in `states`, and does not copy them.
        """
        for index, state in saved["state"].items():
            self._check_shapes(index, state)
        places = [(index, place) for place, (index, _) in enumerate(tensors)]
        inner, groups = self._build(tensors), self._grouped(saved["param_groups"], places)
        # Loading fills in the settings that older versions of the class lack, and no others.
        inner.load_state_dict({"state": {}, "param_groups": groups})
        expected, name = self.defaults.keys() - {"differentiable"}, self.optimizer_class.__name__
        if missing := [key for g in inner.param_groups for key in sorted(expected - g.keys())]:
            raise ValueError(f"The checkpoint is not {name}'s: it has no setting {missing[0]!r}.")
        inner.load_state_dict({"state": states, "param_groups": groups})
        return inner

    def _grouped(self, groups: Sequence[Group], items: Sequence[tuple[int, Any]]) -> list[Group]:
        """`groups`' hyperparameters, with each item in the group of its parameter."""
        grouped = [{**hyperparameters(group), "params": []} for group in groups]
        for index, item in items:
            grouped[self.replica.group_of[index]]["params"].append(item)
        return grouped

    def _check_shapes(self, index: int, state: State) -> None:
        """A plain optimizer's checkpoint lists no shapes, but torch's own state shows them."""
        if not self.optimizer_class.__module__.startswith("torch.optim"):
            return
        ours = self.replica.params[index].shape
        factored = issubclass(self.optimizer_class, torch.optim.Adafactor)
        for value in state.values():
            if isinstance(value, Tensor | Stored) and value.dim() and value.shape != ours:
                pairs = zip(value.shape, ours, strict=False)
                is_factor = value.dim() == len(ours) and all(a in (1, b) for a, b in pairs)
                if not (factored and is_factor):
                    raise another_model(self.replica.names[index], value.shape, ours)


class _View(NamedTuple):
    """A tensor that the inner optimizer steps. It shows `part`, which lies within `piece`."""

    tensor: Tensor
    part: Slice
    piece: Slice

    def of(self, vector: Tensor) -> Tensor:
        """From a vector with the whole piece's values, the part's."""
        start = self.part.start - self.piece.start
        return vector[start : self.part.stop - self.piece.start].view(self.part.shape)


class ShardedTorchRule(TorchRule):
    """The inner optimizer steps views of the slices that this rank owns.

    It never sees the other elements, so it keeps no state for them. That is all there is to ZeRO.
    """

    views: list[_View]

    def start(self) -> None:
        with self._new_views(self.replica.owned) as self.views:
            self._adopt(self._build(_tensors(self.views)))

    def add_group(self, group: Group) -> None:
        super().add_group({**group, "params": []})

    def add_pieces(self, pieces: Sequence[Piece], saved: Entries) -> None:
        # Some optimizers make their state when they are built, so we build one, and take from it.
        with self._new_views(pieces) as views:
            new = self._load_views(views, {"state": saved, "param_groups": self.replica.groups})
        for group, new_group in zip(self.inner.param_groups, new.param_groups, strict=True):
            group["params"] += new_group["params"]
        self.state.update(new.state)
        self.views += views

    def call(self, weights: Mapping[Piece, Tensor], method: str, /, *args: Any, **kw: Any) -> Any:
        gradients = {piece: self.replica.gradient_of(piece) for piece in weights}
        for view in self.views:
            view.tensor.data = view.of(weights[view.piece])
            if (gradient := gradients[view.piece]) is not None:
                view.tensor.grad = view.of(gradient)
        try:
            return super().call(weights, method, *args, **kw)
        finally:
            self._let_go(self.views)

    def local_state(self) -> Entries:
        states = [(i, self.state[t]) for i, t in _tensors(self.views) if self.state.get(t)]
        return self._join(snapshot(states))

    def own_parts(self) -> Entries:
        entries: Entries = {}
        for view in (view for view in self.views if self.state.get(view.tensor)):
            p, part = self.replica.params[view.part.parameter], view.part
            entry = entries.setdefault(part.parameter, {})
            for key, value in self.state[view.tensor].items():
                if isinstance(value, Tensor) and value.dim() and value.shape == part.shape:
                    entry[key] = part.add_to(entry.get(key), value, p.shape)
                else:  # such as the step count, which every slice has
                    entry[key] = value
        return entries

    def join(self, by_rank: Sequence[Entries]) -> Entries:
        return self._join([entry for entries in by_rank for entry in entries.items()])

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        with self._new_views(self.replica.owned) as views:
            inner = self._load_views(views, saved)

        def complete() -> None:
            self.views = views
            self._adopt(inner)

        return complete

    @contextmanager
    def _new_views(self, pieces: Sequence[Piece]) -> Iterator[list[_View]]:
        weights, masters, views = self.replica.weights_of(pieces), self.replica.masters, []
        for piece in sorted(pieces, key=lambda piece: piece.parameter):
            assert isinstance(piece, Slice)
            vector = (
                weights[piece] if masters is None else masters.of_piece.get(piece, weights[piece])
            )
            for part in self.fit_cache(piece):
                views.append(_View(_View(vector, part, piece).of(vector), part, piece))
        yield views
        self._let_go(views)

    def _let_go(self, views: Sequence[_View]) -> None:
        for view in views:
            view.tensor.grad = None
            if not self.replica.params[view.piece.parameter].is_contiguous():
                view.tensor.data = view.tensor.new_empty(0)  # it shows a copy of the parameter

    def fit_cache(self, piece: Piece) -> list[Slice]:
        """Cut a large piece further on the CPU, if the layout may cut through tensors.

        An optimizer makes many passes over a piece, its gradient and its state, and they are about
        a third quicker when all of those stay in the processor's cache.
        """
        assert isinstance(piece, Slice)
        index, layout = piece.parameter, self.replica.layout
        p = self.replica.params[index]
        if not (
            self.replica.slices.get(p, p).is_cpu
            and isinstance(layout, Sharded)
            and layout.partition == "flat"
        ):
            return [piece]
        length = _CACHE_BYTES // p.itemsize
        starts = range(piece.start, piece.stop, length)
        return [Slice.of(index, p, start, min(start + length, piece.stop)) for start in starts]

    def _load_views(self, views: Sequence[_View], saved: Mapping[str, Any]) -> Optimizer:
        states: dict[int, State] = {}
        for piece, own in groupby(enumerate(views), key=lambda pair: pair[1].piece):
            if piece.parameter in saved["state"]:
                places, parts = zip(*own, strict=True)
                states.update(
                    zip(places, self._cut(saved["state"][piece.parameter], parts), strict=True)
                )
        return self._load(_tensors(views), states, saved)

    def _cut(self, state: State, views: Sequence[_View]) -> list[State]:
        """The state of one piece's views: a share of what has an entry for each element, and a copy
        of all the rest."""
        piece, shares = views[0].piece, {}
        p = self.replica.params[piece.parameter]
        for key, value in state.items() if views[0].part.numel < p.numel() else ():
            if isinstance(value, Tensor | Stored) and value.numel() > 1:
                if value.shape != p.shape:
                    raise another_model(self.replica.names[piece.parameter], value.shape, p.shape)
                shares[key] = piece.read(value)
        return [
            {
                key: view.of(shares[key]) if key in shares else snapshot(v)
                for key, v in state.items()
            }
            for view in views
        ]

    def _join(self, states: Sequence[tuple[int, State]]) -> Entries:
        """Undo `_cut`, from each slice's (index, state), in the order of their elements."""
        by_index: dict[int, list[State]] = {}
        for index, state in states:
            by_index.setdefault(index, []).append(state)
        return {
            index: {
                key: _join_values([state[key] for state in own], self.replica.params[index])
                for key in own[0]
            }
            for index, own in sorted(by_index.items())
        }

    def _kept_apart(self) -> Iterable[int]:
        return range(len(self.replica.params))


def _tensors(views: Sequence[_View]) -> Tensors:
    return [(view.part.parameter, view.tensor) for view in views]


def _join_values(values: list[Any], p: Tensor) -> Any:
    if len(values) == 1 or not (isinstance(values[0], Tensor) and values[0].dim()):
        return values[0]  # such as the step count, which every slice has
    joined = torch.cat(values)
    return joined.view(p.shape) if joined.numel() == p.numel() else joined


def rule_for(rule: Any, keywords: Mapping[str, Any]) -> Callable[[Replica], Rule]:
    """How a rank builds its rule, from a subclass of `Rule` or of `torch.optim.Optimizer`."""

    def build(replica: Replica) -> Rule:
        _check_meant_for(rule, keywords)
        if isinstance(rule, type) and issubclass(rule, Rule):
            if replica.master_weights and not replica.layout.sharded:
                raise TypeError(
                    f"Under the layout Replicated, {rule.__name__} steps the parameters, "
                    "so it cannot be given master weights. Write it as a torch.optim class."
                )
            try:
                inspect.signature(rule).bind(replica, **keywords)
            except TypeError as error:
                raise TypeError(f"The optimizer's settings are wrong: {error}.") from None
            return rule(replica, **keywords)
        if not replica.layout.sharded:
            return TorchRule(replica, rule, keywords)
        if not isinstance(replica.layout, Sharded):
            raise TypeError(
                "A torch.optim class can step the layouts Replicated and Sharded, but "
                f"{type(replica.layout).__name__} needs a subclass of Rule."
            )
        return ShardedTorchRule(replica, rule, keywords)

    return build


def _check_meant_for(rule: Any, keywords: Mapping[str, Any]) -> None:
    """A keyword that an optimizer here does not know goes on to its rule, which cannot explain."""
    for name in sorted(_ELSEWHERE.keys() & keywords.keys()) if isinstance(rule, type) else ():
        try:
            inspect.signature(rule).bind_partial(**{name: keywords[name]})
        except TypeError:
            raise TypeError(f"This optimizer cannot take {name}=. {_ELSEWHERE[name]}") from None


def _check_class(optimizer_class: Any) -> None:
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(
            "The second argument must be an optimizer class, such as torch.optim.Adam, with its "
            f"settings as keywords after it. It is a {type(optimizer_class).__name__}."
        )
    if issubclass(optimizer_class, torch.optim.SparseAdam):
        raise ValueError("SparseAdam needs sparse gradients, and only dense ones are supported.")
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    needs_closure = closure and closure.default is closure.empty
    if issubclass(optimizer_class, torch.optim.LBFGS) or needs_closure:
        raise ValueError(
            f"{optimizer_class.__name__} needs all the parameters at once, and the loss several "
            "times a step, so it cannot be distributed in this way."
        )
