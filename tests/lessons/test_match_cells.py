"""A match proves something only if it can fail. So break each lesson's real twin, and run nbval."""

import nbformat
import pytest

from tests.lessons.kernel import LESSONS
from tests.support import broken_library, python

# The gentlest break there is: the right numbers, added in the reverse order.
REVERSED_SUM = (
    "collectives/real.py",
    "swap_chunks(flat, sizes))",
    "swap_chunks(flat, sizes).flip(0))",
)


def nudged(file, line, tensor):
    """After `line`, one of the real twin's tensors is wrong in its last few bits."""
    return file, line, f"{line}; {tensor}.mul_(1 + 1e-15)"


TO_OWNERS = (
    "optimizers/exchanges/owners.py",
    "replica.to_mean_(part) for part",
    "replica.to_mean_(part * (1 + 1e-15)) for part",
)
ONE_PASS = nudged("adacons/exchange.py", "real.all_reduce(sums, process_group=group)", "sums")
BREAKS = {
    "01": REVERSED_SUM,
    "02": nudged(
        "optimizers/exchanges/mean.py", "background.all_reduce(g, group, divisor, add_in)", "mean"
    ),
    "03": REVERSED_SUM,
    "04": TO_OWNERS,
    "05": TO_OWNERS,
    "06": (
        "local_sgd/exchange.py",
        "rank.take_means(rank.agreed, message)",
        "message.parts[0].mul_(1 + 1e-15); rank.take_means(rank.agreed, message)",
    ),
    "07": ONE_PASS,
    "09": ONE_PASS,  # the last of its five
    "10": TO_OWNERS,
    "11": (  # its state is float32, in which 1 + 1e-15 is 1
        "optimizers/exchanges/owners.py",
        "step(replica, w.own)",
        "step(replica, w.own); "
        "[own['exp_avg_sq'].mul_(1 + 1e-7) for own in replica.rule.state.values()]",
    ),
    "12": TO_OWNERS,
    "13": nudged(
        "compression/power_sgd.py", "background.all_reduce([own.times_q()], group, N)", "first"
    ),
    "14": nudged("local_sgd/streaming.py", "for w in weights], group, group.world_size)", "mean"),
}
# These two lessons' real twins are their own cells.
BREAKS_IN_THE_NOTEBOOK = {
    "00": ("dist.all_reduce(total)", "dist.all_reduce(total, dist.ReduceOp.MAX)", "report.check("),
    "08": ("p.grad /= world_size", "p.grad /= world_size + 1e-4", "compare([oracle] * N"),
}


def first_failure(notebook, folder):
    options = ("--nbval", "--nbval-current-env", "--exitfirst", "-p", "no:cacheprovider")
    done = python("-m", "pytest", *options, notebook, cwd=folder, PYTHONPATH=str(folder))
    assert done.returncode == 1, done.stdout
    return done.stdout


def test_every_lesson_is_broken_here():
    assert sorted([*BREAKS, *BREAKS_IN_THE_NOTEBOOK]) == list(LESSONS)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", BREAKS)
def test_the_match_fails_when_the_librarys_real_twin_is_broken(lesson, tmp_path):
    broken_library(tmp_path, *BREAKS[lesson])
    failure = first_failure(LESSONS[lesson], tmp_path)
    assert "check_twins(" in failure and "close, but not identical" in failure


@pytest.mark.slow
@pytest.mark.parametrize("lesson", BREAKS_IN_THE_NOTEBOOK)
def test_the_match_fails_when_the_lessons_own_real_twin_is_broken(lesson, tmp_path):
    right, wrong, match_cell = BREAKS_IN_THE_NOTEBOOK[lesson]
    notebook = nbformat.read(LESSONS[lesson], as_version=4)
    (cell,) = (c for c in notebook.cells if c.cell_type == "code" and right in c.source)
    cell.source = cell.source.replace(right, wrong)
    cell.metadata["tags"] = ["nbval-ignore-output"]  # or nbval would stop here, before the match
    nbformat.write(notebook, tmp_path / "broken.ipynb")
    failure = first_failure("broken.ipynb", tmp_path)
    assert match_cell in failure and "different: first at rank 0" in failure
