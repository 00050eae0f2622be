"""Wrong answers to lesson 14's exercises."""

MISTAKES = {
    "shortest_round": [
        ("(delay + 1)", "delay", "one more step"),
        (" / n / ", " / ", "only its own 1/n"),
        ("fragments * (delay + 1)", "delay + 1", "interval between two fragments"),
    ],
    "broadcast_in_nodes": [
        ("if rank < n:", "if False:", "First it needs rank 0's"),
        ("x = x.clone()", "x = x.clone()\n    dist.broadcast(x, src=0)", "only its share"),
    ],
    "merge_fragment": [
        ("(1 - keep_local) * w + keep_local * local[r]", "w.clone()", "has lost the steps"),
        ("all_reduce(sent)", "all_reduce(local)", "have not travelled"),
    ],
}
OTHER_ANSWERS = {}
