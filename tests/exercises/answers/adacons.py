"""Wrong answers to lesson 07's exercises, and other right ones."""

GATHER = """rows = [torch.empty_like(g) for _ in range(N)]
    dist.all_gather(rows, g)
    columns = torch.stack(rows).chunk(N, dim=1)[dist.get_rank()]"""
GATHERED_DOTS = """parts = [torch.empty_like(dots) for _ in range(N)]
    dist.all_gather(parts, dots)
    dots = sum(parts)"""

MISTAKES = {
    "mean_of_normalized": [
        ("own.norm()", "(sum(g) / len(g)).norm()", "before the mean"),
        ("total / len(g)", "total", "4× too large"),
    ],
    "raw_from_shards": [
        ("simulated.all_reduce(parts)", "parts", "only its own columns"),
        ("s.mean(", "s.sum(", "mean, not the sum"),
        (
            "s.square().sum(dim=1)]) for s in shards]\n    return [dots / squares.sqrt()",
            "s.norm(dim=1)]) for s in shards]\n    return [dots / squares",
            "Norms do not add up",
        ),
        (
            "[dots / squares.sqrt() for dots, squares in simulated.all_reduce(parts)]",
            "simulated.all_reduce([dots / squares.sqrt() for dots, squares in parts])",
            "Ratios do not add up",
        ),
    ],
    "hand_back": [("place[r]", "r", "order of places")],
    "geometric_median": [
        ("range(iterations)", "range(0)", "That is the mean"),
        ("range(iterations)", "range(iterations - 1)", "one iteration too few"),
        ("squares.sqrt()", "squares", "not from their squares"),
        (" / alphas.sum()", "", "by their sum"),
        ("    dist.all_reduce(dots)\n", "", "own shard alone"),
        (
            "        alphas = 1 /",
            "        dist.all_reduce(squares.clone())\n        alphas = 1 /",
            "made 6 calls",
        ),
        ("dist.all_to_all_single(columns.view(-1), g)", GATHER, "nobody can gather"),
    ],
}
OTHER_ANSWERS = {
    "geometric_median": [
        # The dot products gathered.
        ("dist.all_reduce(dots)", GATHERED_DOTS)
    ],
}
