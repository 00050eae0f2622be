"""Wrong answers to lesson 12's exercises."""

MISTAKES = {
    "iterations_needed": [
        ("return done", "return done + 1", "one too many"),
        ("s / norm", "s", "divided by its norm first"),
        ("s / norm", "s / max(values)", "not the largest"),
        ("min(values)", "max(values)", "All of them must be"),
    ],
    "orthogonalize_columns": [
        ("        dist.all_reduce(A)\n", "", "A is not"),
        ("    dist.all_reduce(squares)\n", "", "own slice's norm"),
        ("dist.all_reduce(A)", "dist.all_reduce(A); A /= dist.get_world_size()", "not their mean"),
        (
            "X.square().sum()\n    dist.all_reduce(squares)",
            "X.norm()\n    dist.all_reduce(squares)\n    squares = squares**2",
            "Norms do not add up",
        ),
        (
            "    for _ in",
            "    dist.all_gather_object([None] * dist.get_world_size(), X)\n    for _ in",
            "received the other ranks' columns",
        ),
    ],
    "refresh_left_basis": [
        ("v[r][order]", "0 * v[r]", "Keep v"),
        ("v[r][order]", "v[r][:, order]", "rows of v"),
        ("v[r][order]", "v[r][order][:, order]", "right basis"),
        ("v[r][order]", "v[r][order.argsort()]", "inverse of the right order"),
        ("strengths.argsort(descending=True)", "torch.arange(len(strengths))", "Keep the sort"),
    ],
}
OTHER_ANSWERS = {}
