"""An optimizer's life cycle, written once for both twins and for every method."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from course_lib.collectives.chunks import check_rank
from course_lib.optimizers import agreement, checkpoint, frameworks
from course_lib.optimizers.exchange import StateDict
from course_lib.optimizers.first_shards import cut_up
from course_lib.optimizers.freed import FreedParameter, GatheredParameter
from course_lib.optimizers.layouts import Piece
from course_lib.optimizers.lockstep import Kind
from course_lib.optimizers.masters import SIXTEEN_BITS
from course_lib.optimizers.owners import ToOwners
from course_lib.optimizers.ranks import Ranks
from course_lib.optimizers.reducer import Reducer
from course_lib.optimizers.replica import Replica
from course_lib.optimizers.stage3 import ShardedModels
from course_lib.optimizers.torch_rule import TorchRule

__all__: list[str] = []

# A weak reference to the optimizer that has each parameter.
_claims = WeakIdKeyDictionary()


class Engine(torch.optim.Optimizer):
    """The base of `RealOptimizer` and `SimulatedOptimizer`, which build its ranks."""

    def __init__(self, ranks: Ranks) -> None:
        first = ranks.replicas[0]
        super().__init__(first.groups, first.rule.defaults)
        self._ranks, self._replicas = ranks, ranks.replicas
        self.world_size = first.overall_size
        self._closed: str | None = None
        self._consolidated: dict[str, Any] | None = None
        self._must_check_caller = first.has_only_shards and frameworks.any_is_imported()

        self._has_warned_of_16_bits = self._overflowed = False

        _close_earlier(p for replica in self._replicas for p in replica.params)
        with ranks.working():
            if first.shards is not None:
                cut_up(ranks)
            self._copy_from_rank_0([replica.everything().values() for replica in self._replicas])
            self._share_buffers([ranks])
            for replica in self._replicas:
                replica.start()  # again, since some rules and exchanges copy the weights
        self._claim(p for replica in self._replicas for p in [*replica.params, *replica.slices])
        # Only a simulation of nodes that train apart has several teams. They all do alike.
        self._reducers = [Reducer(team) for team in ranks.teams]
        self._reducer, self._exchange = self._reducers[0], ranks.teams[0].exchange
        self._sharded_models: ShardedModels | None = None
        if first.shards is not None:
            assert isinstance(self._exchange, ToOwners)
            teams = zip(ranks.teams, self._reducers, strict=True)
            self._sharded_models = ShardedModels(teams, self._exchange.prefetch, self)
        self.state = first.rule.state  # type: ignore[assignment]
        self._warn_of_16_bits()

    def step(self, closure: Callable[[], Any] | None = None, **keywords: Any) -> Any:
        """Reduce any gradients that are not yet reduced, and update. Returns `closure()`.

        Any keywords go to the inner optimizer's `step`.
        """
        self._check_open()
        self._refuse_grad_scaler()
        if self._must_check_caller:
            self._must_check_caller = False
            frameworks.warn_if_one_is_calling()
        with torch.enable_grad():
            loss = closure() if closure else None
        self._meet(Kind.STEP, changes_slices="step()")
        with self._after_edits():
            self._each_reducer(Reducer.reduce)
            self._consolidated = None
            if self._exchange.overlap:  # first, or they would queue behind all the weights
                self._share_buffers(self._ranks.teams)
            self._step_rules(keywords)
            if self._exchange.every_step and not self._exchange.overlap:
                self._share_buffers(self._ranks.teams)
        self._each_reducer(Reducer.forget)
        for message in [text for replica in self._replicas for text in replica.take_warnings()]:
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._warn_of_16_bits()
        return loss

    def unscale(self, scale: float) -> bool:
        """Divide the gradients by a loss scale, and return whether any rank's have overflowed.

        `GradScaler` calls this. Every rank must.
        """
        self._check_open()
        self._meet(Kind.STEP)
        is_linear = self._exchange.is_linear
        if self._reducer.reduced and not is_linear:
            raise RuntimeError(
                f"{type(self).__name__} has already combined the scaled gradients. Call "
                "scaler.unscale_(optimizer) straight after backward, before anything that clips."
            )
        with torch.no_grad(), self._ranks.working():
            self._each_reducer(Reducer.reduce if is_linear else Reducer.forget)
            flags = [own.has_overflowed().view(1).to(torch.uint8) for own in self._replicas]
            self._overflowed = bool(self._ranks.all_gather(flags)[0].any())
            for replica in self._replicas:
                replica.unscale(scale, later=is_linear)
            self._each_reducer(Reducer.stamp)
        return self._overflowed

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, including any shards of them."""
        self._each_reducer(Reducer.forget)
        self._overflowed = False
        for replica in self._replicas:
            replica.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside the block, backward sends nothing, and whole gradients build up on each rank."""
        before = self._reducer.syncing
        self._each_reducer(setattr, "syncing", False)
        try:
            yield
        finally:
            self._each_reducer(setattr, "syncing", before)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside the block, all the weights are whole and up to date. Every rank must enter it."""
        self._wait_for_weights()
        models = self._sharded_models
        if models is None or models.are_whole:
            yield
            return
        models.make_whole()
        try:
            yield
        finally:
            if name := models.changed():
                self._closed = f"{name} was converted or reshaped inside gathered()"
                self.close()
            elif not self._closed:
                models.cut_up_again()

    def close(self) -> None:
        """Remove the hooks, and leave a plain model. The state can still be saved."""
        if self._sharded_models is not None:
            self._sharded_models.make_whole()
            self._sharded_models = None
        self._closed = self._closed or "close() was called"
        self._each_reducer(Reducer.close)
        self._wait_for_weights()

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Collect the whole state on one rank, for its `state_dict()`. Every rank must call it."""
        check_rank("recipient_rank", recipient_rank, self.world_size)
        self._meet(Kind.OTHER)
        with self._after_edits():
            self._consolidated = checkpoint.collect(self._ranks, recipient_rank)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """A copy of the whole state, on the CPU. With `all_ranks`, every rank must call it."""
        first = self._replicas[0]
        if all_ranks:
            self._meet(Kind.OTHER)
        with self._after_edits():
            if all_ranks or self.world_size == 1 or not checkpoint.differs_by_rank(first):
                entries = checkpoint.collect(self._ranks, None)
            else:
                entries = self._consolidated
        if entries is None:
            raise RuntimeError(
                "This rank has only its own part of the state. Call state_dict(all_ranks=True) on "
                "every rank; or, after the last step, consolidate_state_dict(recipient_rank) on "
                "every rank, and then state_dict() on the recipient. Accelerate's prepare(), and "
                "so Hugging Face's Trainer, makes this call on every rank, and therefore cannot be "
                "given this optimizer."
            )
        return checkpoint.assemble(first, entries)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take this rank's part of a whole state. If that raises, nothing has changed."""
        self._adopt_groups()
        self._wait_for_weights()
        saved = checkpoint.read(state_dict, self._replicas[0])
        with torch.no_grad(), self._ranks.working():
            for complete in [checkpoint.prepare_load(own, saved) for own in self._replicas]:
                complete()
        self._adopt_loaded_state()

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's own attributes, such as a schedule-free one's `train()`."""
        rule = None if name.startswith("_") else self._replicas[0].rule
        if not (isinstance(rule, TorchRule) and hasattr(rule.inner, name)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(rule.inner, name)
        return partial(self._call_inner, name) if callable(found) else found

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"A {type(self).__name__} cannot be copied or pickled: use state_dict().")

    def _step_rules(self, keywords: Mapping[str, Any]) -> None:
        """Run the exchange's `update`, and make sure that it has stepped each rank once."""
        stepped = []

        def step(replica: Replica, weights: Mapping[Piece, Tensor] | None = None) -> None:
            if not isinstance(replica, Replica):
                raise TypeError(f"step() takes one replica, not a {type(replica).__name__}.")
            with _precise(replica, weights) as precise:
                replica.rule.step(precise, **keywords)
            replica.drop_means()
            stepped.append(replica.overall_rank)

        self._ranks.call("update", step)
        if sorted(stepped) != [replica.overall_rank for replica in self._replicas]:
            raise RuntimeError(
                "An exchange's update must call step(replica) once for each replica that it is "
                f"given, but {type(self._ranks.exchange).__name__} called it for ranks {stepped}."
            )
        if isinstance(state := self._replicas[0].state, StateDict):
            state.check_after_step()

    def _call_inner(self, method: str, /, *args: Any, **keywords: Any) -> Any:
        """Returns the result on the first rank in this process."""
        results = []

        def call(replica: Replica, weights: Mapping[Piece, Tensor] | None = None) -> None:
            assert isinstance(replica.rule, TorchRule)
            with _precise(replica, weights) as precise:
                results.append(replica.rule.call(precise, method, *args, **keywords))

        self._check_open()
        self._meet(Kind.STEP, changes_slices=f"{method}()")
        with self._after_edits():
            self._consolidated = None
            if self._replicas[0].layout.sharded:  # it may change the weights, as a step does
                for team in self._ranks.teams:
                    team.call("update", call)
            else:
                for replica in self._replicas:
                    call(replica)
        return results[0]

    def _add_groups(self, groups: Sequence[Any]) -> None:
        """Add a parameter group to each replica. If that raises, nothing has changed."""
        self._check_open()
        self._meet(Kind.OTHER, changes_slices="add_param_group()")
        with self._after_edits():
            checked = agreement.agree_on_group(self._ranks, groups)
            self._claim(p for group in checked for p in group["params"])
            self._copy_from_rank_0([group["params"] for group in checked])
            first_index = len(self._replicas[0].params)
            for replica, group in zip(self._replicas, checked, strict=True):
                replica.add_group(group)
            self.param_groups.append(checked[0])
            new = [index for index in self._replicas[0].unfrozen() if index >= first_index]
            self._each_reducer(Reducer.deal_out, new)
        self._consolidated = None
        self._each_reducer(Reducer.forget)  # the new parameters may have gradients already

    def _clip(self, max_norm: float, norm_type: float) -> list[Tensor]:
        self._check_open()
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}.")
        if not float(norm_type) > 0:
            raise ValueError(
                f"norm_type must be above 0, such as 2 or {math.inf}, not {norm_type}."
            )
        self._meet(Kind.STEP)
        if (
            self._overflowed and not self._reducer.reduced
        ):  # an inf would spoil the exchange's state
            return [torch.tensor(math.inf, device=replica.device) for replica in self._replicas]
        with torch.no_grad(), self._ranks.working():
            self._each_reducer(Reducer.reduce)
            norms = self._ranks.norms(float(norm_type))
            for replica, norm in zip(self._replicas, norms, strict=True):
                replica.clip(norm, max_norm)
            self._each_reducer(Reducer.stamp)
        return norms

    def _each_reducer(self, action: Callable[..., Any], *args: Any) -> None:
        for reducer in self._reducers:
            action(reducer, *args)

    def _meet(self, kind: Kind, changes_slices: str | None = None) -> None:
        """At stage 3, check that all ranks have come to this call, and free any whole units."""
        if self._sharded_models is not None:
            if changes_slices:
                self._sharded_models.refuse_if_whole(changes_slices)
            self._sharded_models.meet(kind)

    def _copy_from_rank_0(self, params: Sequence[Iterable[Tensor]]) -> None:
        """Those that have been cut into slices came from rank 0 then."""
        pairs = zip(self._replicas, params, strict=True)
        self._ranks.copy_from_rank_0([[p for p in own if p not in r.slices] for r, own in pairs])

    def _warn_of_16_bits(self) -> None:
        first = self._replicas[0]
        if first.master_weights or self._has_warned_of_16_bits:
            return
        if narrow := [i for i in first.trainable if first.params[i].dtype in SIXTEEN_BITS]:
            self._has_warned_of_16_bits = True
            warnings.warn(
                f"{first.names[narrow[0]]} is {first.params[narrow[0]].dtype}, in which a small "
                "update is rounded away, so at a low learning rate most weights never change. Pass "
                "master_weights=True, and the optimizer will step a float32 copy of them.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _wait_for_weights(self) -> None:
        for replica in self._replicas:
            replica.wait_for_weights()

    def _share_buffers(self, teams: Sequence[Ranks]) -> None:
        for team in teams if self._replicas[0].broadcast_buffers and self.world_size > 1 else ():
            team.copy_from_rank_0([replica.model.buffers() for replica in team.replicas])

    @contextmanager
    def _after_edits(self) -> Iterator[None]:
        """A block that first honours `optimizer.param_groups = ...` and `optimizer.state = {}`."""
        self._adopt_groups()
        self._adopt_state()
        self._wait_for_weights()
        with torch.no_grad(), self._ranks.working():
            yield

    def _adopt_groups(self) -> None:
        """Hyperparameters may change at any time, but the ranks have agreed on who owns what."""
        first = self._replicas[0]
        listed = [(n, id(p)) for n, group in enumerate(self.param_groups) for p in group["params"]]
        if listed != list(zip(first.group_of, map(id, first.params), strict=True)):
            raise RuntimeError(
                "param_groups no longer lists the parameters that this optimizer was given, in "
                "their places. They have been dealt out among buckets and ranks, so only the "
                "hyperparameters can be changed there. To add parameters, use add_param_group(). "
                "To stop training one, set its requires_grad to False."
            )
        first.groups[:] = self.param_groups

    def _adopt_state(self) -> None:
        if self.state is self._replicas[0].rule.state:
            return
        is_empty = not any(self.state.values())
        for replica in self._replicas if is_empty else ():
            replica.rule.reset()
        self.state = self._replicas[0].rule.state  # type: ignore[assignment]
        if not is_empty:
            raise RuntimeError(
                "optimizer.state was replaced, but a rank holds its state in a form of its own, so "
                "the earlier state has been put back. Use load_state_dict() to set the state."
            )

    def _adopt_loaded_state(self) -> None:
        self.state = self._replicas[0].rule.state  # type: ignore[assignment]
        self._consolidated = None

    def _claim(self, params: Iterable[Tensor]) -> None:
        """Close any earlier optimizer of these parameters, or both would reduce their gradients."""
        params = list(params)
        _close_earlier(params, but=self)
        for p in params:
            _claims[p] = weakref.ref(self)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"This {type(self).__name__} is closed: {self._closed}.")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler skips `step()` on a rank that sees an inf, unless this is true.

        Ranks that see different gradients would then skip different steps, and hang. So we ask to
        be called anyway, in order to refuse.
        """
        return not self._reducer.reduced_in_backward or self._replicas[0].layout.sharded

    def _refuse_grad_scaler(self) -> None:
        if "found_inf" in vars(self):
            del vars(self)["found_inf"], vars(self)["grad_scale"]
            raise RuntimeError(
                "torch's GradScaler looks for infs in this rank's .grad alone, so the ranks would "
                "skip different steps. Use course_lib.optimizers.GradScaler, which has the same "
                "calls and asks all ranks, or use torch.bfloat16, which needs no scaler."
            )


def close_any_at_stage_3(model: object) -> None:
    """A new optimizer needs a whole model, so close any earlier one that has cut it up."""
    params = model.parameters() if isinstance(model, nn.Module) else ()
    cut = [p for p in params if isinstance(p, FreedParameter | GatheredParameter)]
    _close_earlier(cut, why="a newer one was built on its model, and at stage 3 there can be one")


def _close_earlier(
    params: Iterable[Tensor],
    but: Engine | None = None,
    why: str = "a newer one was built on its parameters",
) -> None:
    for p in params:
        if p in _claims and (earlier := _claims[p]()) not in (None, but):
            earlier._closed = earlier._closed or why
            earlier.close()


def _precise(
    replica: Replica, weights: Mapping[Piece, Tensor] | None
) -> AbstractContextManager[Mapping[Piece, Tensor]]:
    """A block that gives what the rule should step: the weights, or their float32 masters."""
    masters = replica.masters
    return nullcontext(weights or {}) if masters is None else masters.in_place_of(weights or {})
