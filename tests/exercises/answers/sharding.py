"""Wrong answers to lesson 04's exercises, and other right ones."""

ARRIVED = "    arrived = "
EVERYTHING = "    dist.all_gather([shard.clone() for _ in range(N)], shard)\n"
LENGTHS = "    dist.all_to_all_single(torch.zeros(N), torch.tensor(leaving_sizes).float())\n"
# It sends each piece of each tensor by itself. All ranks go through them in one order.
REWRITTEN = """
def flat_to_whole_tensors(shard, sizes, owners):
    r, k, start, mine = dist.get_rank(), len(shard), 0, [torch.zeros(0)]
    for size, owner in zip(sizes, owners):
        for holder in range(start // k, (start + size - 1) // k + 1):
            first, last = max(start - holder * k, 0), min(start + size - holder * k, k)
            piece = shard[first:last].clone()
            if r == holder != owner:
                dist.send(piece, owner)
            if r == owner != holder:
                dist.recv(piece, holder)
            if r == owner:
                mine.append(piece)
        start += size
    return torch.cat(mine)
"""

MISTAKES = {
    "fullest_state_bytes": [
        ("8 * ", "", "8 bytes for each"),
        ("8 * ", "4 * ", "m and v"),
        ("8 * ", "12 * ", "no master copy"),
        ("in sizes", "in sorted(sizes, reverse=True)", "their own order"),
        (
            "size in sizes:\n        loads[loads.index(min(loads))]",
            "i, size in enumerate(sizes):\n        loads[i % N]",
            "take turns",
        ),
    ],
    "clip_shards": [
        ("simulated.all_reduce(", "(", "own shard's norm"),
        (".clamp(max=1)", "", "left as it is"),
        (
            "simulated.all_reduce([shard.square().sum() for shard in shards])",
            "[t**2 for t in simulated.all_reduce([shard.norm() for shard in shards])]",
            "Norms do not add up",
        ),
        ("    squares =", "    simulated.all_gather(shards)\n    squares =", "One number"),
    ],
    "consolidate": [("    N =", "    simulated.all_gather(shards)\n    N =", "each element once")],
    "flat_to_whole_tensors": [
        ("torch.cat(pieces)", "data", "in the order of the ranks"),
        ("return arrived", "return pieces[r]", "nothing has arrived"),
        ("return arrived", "return arrived[comes_from != r]", "is missing"),
        (ARRIVED, EVERYTHING + ARRIVED, "only to its new owner"),
        (ARRIVED, LENGTHS + ARRIVED, "without asking"),
        ("return arrived", "arrived", "must be a list of 3 tensors"),
    ],
}
OTHER_ANSWERS = {
    "fullest_state_bytes": [
        ("max(loads)", "torch.tensor(loads).max()"),
        ("max(loads)", "torch.tensor(loads).numpy().max()"),
    ],
    "flat_to_whole_tensors": [(None, REWRITTEN)],
}
