"""The engine on one real rank. `simulated.py` is its twin."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from course_lib.collectives import Algorithm, RealGroup, RealNodes, real, socket_threads
from course_lib.optimizers.checkpoints.state_dicts import local_state
from course_lib.optimizers.engine.claims import close_any_at_stage_3
from course_lib.optimizers.engine.engine import Engine
from course_lib.optimizers.exchanges.exchange import Exchange, written_methods
from course_lib.optimizers.exchanges.ranks import RealRank
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.exchanges.state import start_replica
from course_lib.optimizers.exchanges.uneven import gather_objects, watch_progress
from course_lib.optimizers.gradients.norms import share_of_mean
from course_lib.optimizers.guards.agreement import Facts, agree, describe
from course_lib.optimizers.guards.ddp import DdpGuard
from course_lib.optimizers.guards.model import check_model, check_parts
from course_lib.optimizers.guards.probe import check_can_be_sharded
from course_lib.optimizers.layouts.layout import Layout, Replicated
from course_lib.optimizers.rules.choosing import rule_for
from course_lib.optimizers.stage3.lockstep import Kind


class RealOptimizer(Engine):
    """One rank's optimizer, made of a rule, an exchange and a layout. Every rank must build it.

    Args:
        rule: a `torch.optim` class, or a subclass of `Rule`.
        layout: by default `Replicated()`, under which every rank owns every parameter.
        params: tensors or groups, as for `torch.optim`. By default, all of the model's.
        collectives: "ordered" or "native". By default, the one that suits the device.
        broadcast_buffers: copy rank 0's buffers at the start, and after each step.
        master_weights: keep float32 weights and state behind 16-bit parameters. Only False turns
            that off.
        param_dtype: bfloat16 or float16. A float32 model is converted to it, and its earlier values
            become the master weights.
        process_group: the ranks that train together. By default, all of them.
        keywords: these go to the rule, such as `lr`.
    """

    def __init__(
        self,
        model: nn.Module,
        rule: type,
        exchange: Exchange,
        layout: Layout | None = None,
        *,
        params: Iterable[Any] | None = None,
        collectives: Algorithm | None = None,
        broadcast_buffers: bool = True,
        master_weights: bool | None = None,
        param_dtype: torch.dtype | None = None,
        process_group: ProcessGroup | None = None,
        **keywords: Any,
    ) -> None:
        group = RealGroup(process_group, collectives)
        self.rank, layout = group.rank, layout or Replicated()
        close_any_at_stage_3(model)

        def build() -> tuple[Replica, list[Facts]]:
            written_methods(exchange, prefix="")
            check_model(model, exchange.accepts_ddp)
            check_parts(exchange, layout, master_weights, param_dtype)
            parts = rule_for(rule, keywords), exchange, layout, broadcast_buffers
            own = Replica(
                model, params, group.rank, group.world_size, *parts, master_weights, param_dtype
            )
            check_can_be_sharded(own, own.groups)
            start_replica(own, exchange)
            return own, [describe(own, collectives)]

        self._replica = agree(
            build,
            lambda answers: gather_objects(answers[0], process_group),
            "could not build its optimizer",
            "The models or the settings differ among ranks",
        )
        if exchange.ranks_per_node is not None:
            group = RealNodes(group, exchange.ranks_per_node)
        self._group = group
        watch_progress(group)
        if exchange.inner is not None:
            watch_progress(group.within)
        super().__init__(RealRank(self._replica, group, exchange))
        self._ddp_guard = DdpGuard(self._replica, group)
        if group.others:  # last, since some of the groups are new
            socket_threads.stop_preempting()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters, starting from rank 0's values. Every rank must call it."""
        if "_ranks" not in vars(self):  # torch's constructor is listing the first groups
            return super().add_param_group(param_group)
        self._add_groups([param_group])
        self._ddp_guard.watch_all()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Scale the gradient down to a norm of `max_norm`, and return the norm that it had."""
        return self._clip(max_norm, norm_type)[0]

    def full_gradient(self, p: Tensor) -> Tensor:
        """A copy of p's gradient, whole and averaged over the ranks. Every rank must call it."""
        share = share_of_mean(self._replica, p)
        self._meet(Kind.STEP)
        return real.all_reduce(share, process_group=self._group).to(p.dtype)

    def memory(self) -> dict[str, int]:
        """The bytes of storage that this rank holds: "parameters", "gradients" and "state"."""
        return self._memory()[0]

    def local_state(self) -> dict[str, Any]:
        """A copy of the state that this rank holds, for inspection. It sends nothing."""
        return local_state(self._replica)

    def close(self) -> None:
        """Remove the hooks, and leave a plain model. The state can still be saved."""
        super().close()
        self._ddp_guard.remove()
