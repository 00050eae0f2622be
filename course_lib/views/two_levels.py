"""Lesson 14's widgets."""

from collections.abc import Sequence

from course_lib.collectives import Trace
from course_lib.local_sgd import plan_flights
from course_lib.views.toolkit.picture import Picture, rank_colour, stack, table
from course_lib.views.toolkit.plots import MID_GREY, RED
from course_lib.views.toolkit.sketch import Sketch
from course_lib.views.toolkit.timelines import COMMUNICATE, Span, timeline
from course_lib.views.toolkit.widgets import Explorer, choice, scale, slider

__all__ = ["crossing_explorer", "flight_explorer", "level_traffic"]

_H = 16

Messages = list[tuple[int, int, float]]  # from a rank, to a rank, and its share of the vector


def level_traffic(traces: dict[str, Trace], ranks_per_node: int) -> Picture:
    """Each trace's bytes, by whether their collectives stayed within one node."""
    rows = []
    for name, trace in traces.items():
        leaving = [e for e in trace.events if len({r // ranks_per_node for r in e.sent}) > 1]
        across = Trace(leaving).total_bytes
        rows.append([name, f"{trace.total_bytes - across:,}", f"{across:,}"])
    return table(["bytes, from all ranks", "within nodes", "in groups that span nodes"], rows)


def crossing_explorer() -> Explorer:
    """Who sends to whom in three kinds of all-reduce, and how much of that leaves a node."""
    return Explorer(
        draw_crossing,
        nodes=slider("nodes", 2, 4, 2),
        n=slider("ranks in a node", 1, 8, 2),
        way=choice("all-reduce", ["flat", "ring", "hierarchical"], "flat"),
    )


def messages_of(way: str, nodes: int, n: int) -> Messages:
    N = nodes * n
    pairs = [(a, b) for a in range(N) for b in range(N) if a != b]
    if way == "flat":
        return [(a, b, 2 / N) for a, b in pairs]
    if way == "ring":
        return [(a, (a + 1) % N, 2 * (N - 1) / N) for a in range(N)]
    within = [(a, b, 2 / n) for a, b in pairs if a // n == b // n]
    return within + [(a, b, 2 / N) for a, b in pairs if a % n == b % n]


def draw_crossing(nodes: int, n: int, way: str) -> Picture:
    sketch, gap = Sketch(700, 50 + 30 * n), 540 / (nodes - 1)

    def place(rank: int) -> tuple[float, float]:
        return 80 + gap * (rank // n) + (14 if rank % n % 2 else -14), 42 + 30 * (rank % n)

    for node in range(nodes):
        sketch.boxes([(40 + gap * node, 24, 80, 30 * n + 8)], "#f0f0f0")
        sketch.text(80 + gap * node, 17, f"node {node}", "middle")
    for a, b in sorted({(min(a, b), max(a, b)) for a, b, _ in messages_of(way, nodes, n)}):
        (x0, y0), (x1, y1), apart = place(a), place(b), b // n - a // n
        bend = [((x0 + x1) / 2, (y0 + y1) / 2 + 7 * apart)] if apart > 1 else []
        sketch.line([(x0, y0), *bend, (x1, y1)], RED if apart else MID_GREY, 1)
    for rank in range(nodes * n):
        sketch.dot(place(rank), rank_colour(rank), 6)

    rows = []
    for name in ("flat", "ring", "hierarchical"):
        leaving = [(a, share) for a, b, share in messages_of(name, nodes, n) if a // n != b // n]
        busiest = max(sum(share for a, share in leaving if a == r) for r in range(nodes * n))
        rows.append([name, f"{sum(share for _, share in leaving):.3g} Ψ", f"{busiest:.3g} Ψ"])
    return stack(
        sketch.picture(
            f"{nodes} nodes, with a line between each pair of ranks that talk.",
            f"A {way} all-reduce. Red lines leave a node",
        ),
        table(["numbers that leave a node", "in all", "from the busiest rank"], rows),
    )


def flight_explorer() -> Explorer:
    """Two rounds of DiLoCo on one rank: its steps, and its fragments on the link."""
    return Explorer(
        draw_flights,
        fragments=scale("fragments", [(str(n), n) for n in (1, 2, 4, 8)], 1),
        delay=slider("delay", 0, _H - 1, 0),
        sync=scale("a whole sync", [(f"{n} steps", n) for n in (2, 4, 8, 12, 16, 32)], 8),
    )


def draw_flights(fragments: int, delay: int, sync: int) -> Picture:
    used = min(delay, _H // fragments - 1)
    flights = plan_flights(_H, fragments, used, 2 * _H)
    now, steps, link = 0.0, [], []
    for step in range(1, 2 * _H + 1):
        steps.append(Span(now, now := now + 1))
        for flight in flights:
            if flight.leaves == step:
                link.append(Span(now, now + sync / fragments, str(flight.fragment), COMMUNICATE))
            if flight.merged == step and link[-1].end > now:
                steps.append(Span(now, now := link[-1].end, "", f"{RED}99"))
    lanes: dict[str, Sequence[Span]] = {"the rank": steps, "its link": link}
    capped = f" The delay is held at {used}, since it must be less than h ÷ fragments."
    return timeline(
        lanes,
        f"The mean step takes {now / (2 * _H):.2f}× as long as with no communication",
        f"A model, with h = {_H}. Grey is a step, red is waiting, and purple is a fragment, with "
        f"its number.{capped if used < delay else ''}",
        unit="steps",
        end=2 * (_H + sync),
    )
