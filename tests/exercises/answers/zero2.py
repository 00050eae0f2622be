"""Wrong answers to lesson 03's exercises, and other right ones."""

MEAN_SHARDS = "[total / N for total in simulated.reduce_scatter(g)]"
RETURNED = "[whole[:psi] for whole in simulated.all_gather(w_shard)], momentum"
SUM = "    dist.all_reduce(squares)\n"
ROOTS_FIRST = "    squares = squares.sqrt()\n" + SUM + "    squares = squares**2\n"
PADDING_AS_A_TENSOR = "    sizes = [*sizes, -sum(sizes) % dist.get_world_size()]\n    pieces = []"
WHOLE_SHARDS = """    message = torch.cat([squares.flatten(), w_shard])
    dist.all_reduce(message)
    squares = message[: squares.numel()].view(2, -1)
"""
# It labels each element with its tensor, and gathers the sums in float64.
REWRITTEN = """
def lars_step(w_shard, g_shard, sizes, lr):
    r, N, k = dist.get_rank(), dist.get_world_size(), len(w_shard)
    ends = torch.tensor(sizes).cumsum(0)[:-1]
    label = torch.bucketize(torch.arange(r * k, (r + 1) * k), ends, right=True)
    both = torch.stack([w_shard, g_shard], dim=1).double()
    own = torch.zeros(len(sizes), 2).double().index_add(0, label, both**2)
    parts = [torch.empty_like(own) for _ in range(N)]
    dist.all_gather(parts, own)
    norms = sum(parts).sqrt().float()[label]
    return w_shard - lr * norms[:, 0] / norms[:, 1] * g_shard
"""

MISTAKES = {
    "momentum_bytes": [
        ("4 * (", "(", "Each has 4 bytes"),
        ("* psi)", "* psi + (k if stage else psi))", "Adam's bill"),
        ("(psi + N - 1) // N", "psi // N", "round up"),
        ("(psi + N - 1) // N", "psi / N", "round up"),
        ("    k =", "    stage += 1\n    k =", "too many"),
        ("    k =", "    stage = max(0, stage - 1)\n    k =", "too few"),
        ("(psi + N - 1) // N", "psi // N + 1", "no padding"),
        ("* psi)", "* k * N)", "Only shards are padded"),
        ("4 * (", "5 * (", "number is wrong"),
    ],
    "reshard": [
        ("[:psi]", "", "old padding was kept"),
        (
            "[shard_of(whole, r, new_N) for r in range(new_N)]",
            "[s.clone() for s in whole.chunk(new_N)]",
            "needs padding",
        ),
        ("shard_of(whole, r, new_N)", "pad(whole, new_N).chunk(new_N)[r]", ".clone() it"),
    ],
    "zero2_momentum_step": [
        ("total / N", "total", "4× too large"),
        ("beta * momentum[r] + ", "", "never used"),
        ("beta * momentum[r]", "lr * momentum[r]", "values differ"),
        ("beta * momentum[r]", "(1 - beta) * momentum[r]", "values differ"),
        ("beta * momentum[r]", "momentum[r].mul_(beta)", "changed its inputs"),
        ("whole[:psi]", "whole", "still have their padding"),
        (
            MEAN_SHARDS,
            "[shard_of(t / N, r, N) for r, t in enumerate(simulated.all_reduce(g))]",
            "costs as much",
        ),
        (")], momentum", ")], list(torch.stack(momentum))", ".clone() it"),
        (")], momentum", ")]", "must return a tuple: w, momentum"),
        (
            "    if momentum is None",
            "    g = [t / N for t in simulated.all_reduce(g)]\n"
            "    momentum = [beta * m + t for m, t in zip(momentum or [0] * N, g)]\n"
            "    return [a - lr * m for a, m in zip(w, momentum)], momentum\n"
            "    if momentum is None",
            "data parallel, not ZeRO",
        ),
    ],
    "sharded_adam_step": [("total / N", "total", "m is 4× too large")],
    "lars_step": [
        (SUM, "", "its own pieces"),
        (
            SUM,
            SUM + "    squares = squares.sum(1, keepdim=True).expand_as(squares)\n",
            "whole model",
        ),
        ("squares.sqrt()", "squares", "take the root"),
        (SUM, ROOTS_FIRST, "Norms do not add up"),
        ("    pieces = []", PADDING_AS_A_TENSOR, "padding has become NaN"),
        ("dist.all_reduce(squares)", "[dist.all_reduce(row) for row in squares]", "made 2 calls"),
        (SUM, WHOLE_SHARDS, "Two numbers for each tensor"),
        ("w_shard.clone()", "w_shard", "changed its inputs"),
    ],
}
OTHER_ANSWERS = {
    "zero2_momentum_step": [(RETURNED, f"[{RETURNED}]")],
    "lars_step": [(None, REWRITTEN)],
}
