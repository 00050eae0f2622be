"""Have the rules change the weights, inside the exchange's `update`, which then shares them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.exchanges.state import StateDict
from course_lib.optimizers.gradients.rank import RankGradients
from course_lib.optimizers.layouts.pieces import Piece
from course_lib.optimizers.rules.torch_rule import TorchRule


def step_rules(
    ranks: Ranks, gradients: Sequence[RankGradients], keywords: Mapping[str, Any]
) -> None:
    """Run the exchange's `update`, and make sure that it has stepped each rank once."""
    stepped, of_rank = [], {own.replica.overall_rank: own for own in gradients}
    for replica in ranks.replicas:  # the model may have been converted to 16 bits
        if replica.masters is not None and replica.masters.grow() and not replica.layout.sharded:
            replica.rule.add_pieces([], {})

    def step(replica: Replica, weights: Mapping[Piece, Tensor] | None = None) -> None:
        if not isinstance(replica, Replica):
            raise TypeError(f"step() takes one replica, not a {type(replica).__name__}.")
        replica.means = of_rank[replica.overall_rank].means() if replica.layout.sharded else {}
        try:
            with replica.precise(weights or {}) as precise:
                replica.rule.step(precise, **keywords)
        finally:
            replica.means = {}
        stepped.append(replica.overall_rank)

    ranks.call("update", step)
    if sorted(stepped) != [replica.overall_rank for replica in ranks.replicas]:
        raise RuntimeError(
            "An exchange's update must call step(replica) once for each replica that it is "
            f"given, but {type(ranks.exchange).__name__} called it for ranks {stepped}."
        )
    if isinstance(state := ranks.replicas[0].state, StateDict):
        state.check_after_step()


def call_inner_optimizers(ranks: Ranks, method: str, /, *args: Any, **keywords: Any) -> Any:
    """Returns the result on the first rank in this process."""
    results = []

    def call(replica: Replica, weights: Mapping[Piece, Tensor] | None = None) -> None:
        assert isinstance(replica.rule, TorchRule)
        with replica.precise(weights or {}) as precise:
            results.append(replica.rule.call(precise, method, *args, **keywords))

    if ranks.replicas[0].layout.sharded:  # it may change the weights, as a step does
        for team in ranks.teams:
            team.call("update", call)
    else:
        for replica in ranks.replicas:
            call(replica)
    return results[0]
