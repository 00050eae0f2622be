"""A `torch.optim` class as the rule of ZeRO, under which it steps only a rank's own slices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from course_lib.optimizers.layouts.groups import Group
from course_lib.optimizers.layouts.pieces import Piece, Slice
from course_lib.optimizers.layouts.sharded import Sharded
from course_lib.optimizers.rules.rule import Entries
from course_lib.optimizers.rules.torch_rule import State, Tensors, TorchRule
from course_lib.optimizers.saved import Stored, another_model, snapshot

_CACHE_BYTES = 256 * 1024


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

    def key_in_state(self, index: int) -> Any:
        raise RuntimeError(
            f"optimizer.state has no entry for {self.replica.names[index]}, because under Zero "
            "each rank has the state of its own pieces. Read the state with "
            "state_dict(all_ranks=True), and set it with load_state_dict()."
        )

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
                views.append(_View(_View(vector, part, piece).of(vector).detach(), part, piece))
        yield views
        self._let_go(views)

    def _let_go(self, views: Sequence[_View]) -> None:
        """Between steps they show nothing, so any other alias of a weight is the caller's."""
        for view in views:
            view.tensor.grad, view.tensor.data = None, view.tensor.new_empty(0)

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


def _tensors(views: Sequence[_View]) -> Tensors:
    return [(view.part.parameter, view.tensor) for view in views]
