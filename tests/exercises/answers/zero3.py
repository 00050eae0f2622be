"""Wrong answers to lesson 10's exercises, and other right ones."""

DUMMY_BATCHES = """    most = torch.tensor(len(batches))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    total = torch.zeros(())
    for h in batches + [torch.zeros(1, 48)] * (int(most) - len(batches)):
        for shard in shards:
            h = h @ gather(shard).T
        total += h.square().sum()
    return total
    for shard in shards:"""

MISTAKES = {
    "ranks_needed": [
        (" - 4 * unit * (prefetch + 4)", "", "whole units need room"),
        ("4 * unit", "unit", "each takes 4 bytes"),
        ("4 * unit", "16 * unit", "has no state"),
        ("-(-16 * psi // room)", "16 * psi // room", "Round up"),
        ("16 * psi", "12 * psi", "weights are sharded too"),
    ],
    "twice_used_gradient": [
        ("total / N", "total", "4× too large"),
        (" + torch.outer(W.T @ g_y, own)", "", "only one of the two uses"),
        ("torch.outer(g_y, W @ own) + ", "", "only one of the two uses"),
        ("g = []", "g = []; simulated.all_gather(shards)", "Keep W whole"),
    ],
    "evaluate_sharded": [
        ("for h in batches]", "for h in batches[:1]]", "extra batches were dropped"),
        (
            "for shard in shards:\n        W = gather(shard)",
            "for W in [gather(shard) for shard in shards]:",
            "free each layer",
        ),
    ],
}
OTHER_ANSWERS = {
    "evaluate_sharded": [("    for shard in shards:", DUMMY_BATCHES)],
}
