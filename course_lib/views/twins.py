"""The plot that goes with a match: both twins' training curves, and their distance from oracles."""

from collections.abc import Mapping, Sequence

from course_lib.experiments import Run, compare
from course_lib.views.toolkit.plots import Plot, new_figure, plot_both, plot_differences

__all__ = ["plot_twins"]


def plot_twins(simulated: Run, real: Run, others: Mapping[str, Sequence[object]] = {}) -> Plot:
    """Rank 0's runs. `others` are more histories of its `model.state_dict()`, by step."""
    figure, (left, right) = new_figure(2)
    plot_both(left, {"simulated": simulated.losses, "real": real.losses})
    left.set(xlabel="step", ylabel="held-out loss")
    left.legend(fontsize=9, frameon=False)
    ours = [state["model"] for state in real.states]
    histories = {"simulated twin": [state["model"] for state in simulated.states], **others}
    plot_differences(
        right,
        {
            name: [compare(*pair).largest_difference for pair in zip(history, ours, strict=True)]
            for name, history in histories.items()
        },
    )
    right.set_ylabel("largest difference in a weight")
    return Plot(
        figure,
        "Left: held-out loss by step, on which the twins draw one curve. Right: how far the real "
        f"twin's weights are from those of: {', '.join(histories)}.",
    )
