"""The engine for all ranks, in one process. `real.py` is its twin."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.collectives import Algorithm, SimulatedGroup, SimulatedNodes, simulated
from course_lib.optimizers.checkpoints.state_dicts import local_state
from course_lib.optimizers.engine.claims import close_any_at_stage_3
from course_lib.optimizers.engine.engine import Engine
from course_lib.optimizers.exchanges.exchange import Exchange, written_methods
from course_lib.optimizers.exchanges.ranks import SimulatedRanks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.exchanges.state import start_replica
from course_lib.optimizers.gradients.norms import share_of_mean
from course_lib.optimizers.guards.agreement import check_agree, describe
from course_lib.optimizers.guards.model import check_model, check_parts
from course_lib.optimizers.guards.probe import check_can_be_sharded
from course_lib.optimizers.layouts.layout import Layout, Replicated
from course_lib.optimizers.rules.choosing import rule_for
from course_lib.optimizers.stage3.lockstep import Kind
from course_lib.threads import one_thread


class SimulatedOptimizer(Engine):
    """`RealOptimizer` over `replicas`, a list with a model for each rank.

    `params` is a list by rank too. A simulation always adds in rank order, whatever `collectives`
    says. If `process_group` is a `SimulatedGroup`, traces use its members' numbers.
    """

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        rule: type,
        exchange: Exchange,
        layout: Layout | None = None,
        *,
        params: Sequence[Iterable[Any]] | None = None,
        collectives: Algorithm | None = None,
        broadcast_buffers: bool = True,
        master_weights: bool | None = None,
        param_dtype: torch.dtype | None = None,
        process_group: object = None,
        **keywords: Any,
    ) -> None:
        _check_by_rank("replicas", "model", replicas)
        N = len(replicas)
        if params is not None:
            _check_by_rank("params", "list of parameters or groups", params, N)
        if not isinstance(process_group, SimulatedGroup):
            process_group = SimulatedGroup(range(N))
        self._group = process_group
        _check_by_rank("replicas", "model", replicas, self._group.world_size)

        written_methods(exchange, prefix="simulated_")
        layout = layout or Replicated()
        check_parts(exchange, layout, master_weights, param_dtype)
        for model in replicas:
            close_any_at_stage_3(model)
            check_model(model, exchange.accepts_ddp)
        parts = rule_for(rule, keywords), exchange, layout, broadcast_buffers
        built = [
            Replica(
                replicas[r],
                params[r] if params else None,
                r,
                N,
                *parts,
                master_weights,
                param_dtype,
            )
            for r in range(N)
        ]
        check_can_be_sharded(built[0], built[0].groups)
        for replica in built:
            start_replica(replica, exchange)
        _check_apart([replica.everything().values() for replica in built])
        answers = [describe(replica, collectives) for replica in built]
        check_agree(answers, "The models or the settings differ among ranks")
        if exchange.ranks_per_node is not None:
            self._group = SimulatedNodes(self._group, exchange.ranks_per_node)
        super().__init__(SimulatedRanks(built, self._group, exchange))

    def backward(self, losses: Sequence[Tensor]) -> None:
        """One backward pass on every rank, with the reductions that real ranks would make in it."""
        self._check_open()
        _check_by_rank("losses", "loss", losses, self.world_size)
        with one_thread():
            for team, reducer in zip(self._ranks.teams, self._reducers, strict=True):
                reducer.simulate_backward([losses[own.overall_rank] for own in team.replicas])

    def add_param_group(self, param_group: Any) -> None:
        """Train more parameters. `param_group` is a list, with a group for each rank."""
        if "_ranks" not in vars(self):  # torch's constructor is listing the first groups
            return super().add_param_group(param_group)
        _check_by_rank("param_group", "group", param_group, self.world_size)
        self._add_groups(param_group)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2) -> list[Tensor]:
        """Scale the gradient down to a norm of `max_norm`. Returns the norm it had, by rank."""
        return self._clip(max_norm, norm_type)

    def full_gradient(self, p: Sequence[Tensor]) -> list[Tensor]:
        """From one parameter of each replica, a copy of its mean gradient for each rank."""
        _check_by_rank("p", "parameter", p, self.world_size)
        shares = [share_of_mean(self._replicas[r], p[r]) for r in range(self.world_size)]
        self._meet(Kind.STEP)
        totals = simulated.all_reduce(shares, process_group=self._group)
        return [total.to(p[0].dtype) for total in totals]

    def memory(self) -> list[dict[str, int]]:
        """By rank, the bytes of storage that it holds: "parameters", "gradients" and "state"."""
        return self._memory()

    def local_state(self) -> list[dict[str, Any]]:
        """By rank, a copy of the state that it holds, for inspection."""
        return [local_state(replica) for replica in self._replicas]


def _check_by_rank(name: str, item: str, values: Any, world_size: int | None = None) -> None:
    if not isinstance(values, list | tuple | nn.ModuleList):
        raise TypeError(
            f"{name} must be a list with a {item} for each rank, not a {type(values).__name__}."
        )
    if not len(values) or len(values) != (world_size or len(values)):
        raise ValueError(
            f"{name} must have a {item} for each of {world_size or 'one or more'} ranks, "
            f"but has {len(values)}."
        )


def _check_apart(tensors_by_rank: Sequence[Iterable[Tensor]]) -> None:
    holder: dict[Tensor, int] = {}
    for rank, tensors in enumerate(tensors_by_rank):
        for tensor in tensors:
            if holder.setdefault(tensor, rank) != rank:
                raise ValueError(
                    f"Ranks {holder[tensor]} and {rank} share a parameter, which real ranks cannot "
                    "do. Give each a model of its own, as from copy.deepcopy(model)."
                )
