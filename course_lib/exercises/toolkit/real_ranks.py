"""Run a learner's code on real ranks, and turn what goes wrong there into feedback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from course_lib.cluster import Cluster, DeadlockError, RankError
from course_lib.exercises.toolkit.cases import UNFIXED, Function
from course_lib.exercises.toolkit.feedback import Fault, preformatted
from course_lib.exercises.toolkit.traffic import Call, watching_calls


def run_on(
    cluster: Cluster,
    job: Function,
    args_by_rank: Sequence[tuple],
    explain: Callable[[RankError], Fault],
) -> list[Any]:
    """Each rank's result. A `Fault` that a rank returns is raised, as is a failure's `explain`."""
    try:
        results = cluster.run(_on_a_rank, job, args_by_rank)
    except RankError as error:
        raise explain(error) from None
    for result in results:
        if isinstance(result, Fault):
            raise result
    return results


def _on_a_rank(job: Function, args_by_rank: Sequence[tuple]) -> Any:
    return job(*args_by_rank[dist.get_rank()])


def on_real_ranks(fn: Function, args_by_rank: Sequence[tuple], hangs: str = "") -> list[Any]:
    """Run an answer on new CPU ranks. `hangs` is how the diagnosis of a planted deadlock starts."""

    def job(*args: Any) -> Any:
        try:
            return fn(*args)
        except Fault as fault:
            return fault

    def explain(error: RankError) -> Fault:
        shown = preformatted(error.diagnosis)
        if hangs and isinstance(error, DeadlockError) and error.diagnosis.startswith(hangs):
            return Fault(UNFIXED, shown, "not attempted")
        return Fault("The ranks did not finish.", shown)

    with Cluster(len(args_by_rank), "cpu", timeout=60) as cluster:
        return run_on(cluster, job, args_by_rank, explain)


def watch_real_ranks(
    fn: Function, args_by_rank: Sequence[tuple]
) -> tuple[list[Any], list[list[Call]]]:
    """Run `fn` as `on_real_ranks` does. Returns its results and its calls, both by rank."""

    def watched(*args: Any) -> tuple[Any, list[Call]]:
        with watching_calls() as calls:
            return fn(*args), calls

    both = on_real_ranks(watched, args_by_rank)
    return [result for result, _ in both], [calls for _, calls in both]
