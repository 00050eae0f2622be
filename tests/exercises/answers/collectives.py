"""Wrong answers to lesson 01's exercises, and other right ones."""

GATHERED = "[whole[:psi] for whole in simulated.all_gather(shards)]"
SHARDS = "[shard / N for shard in simulated.reduce_scatter(x)]"
NORMS = "[total.sqrt() for total in simulated.all_reduce(squares)]"
UNPADDED = """    sizes = [len(part) for part in x[0].tensor_split(N)]
    shards = [shard / N for shard in simulated.reduce_scatter(x, sizes)]
    return simulated.all_gather(shards, sizes)
    shards ="""
LOOP = "    while have < N:"
FROM_THE_ROOT = """    if place:
        dist.recv(held, src)
    for other in range(1, 1 if place else N):
        dist.send(held, (src + other) % N)
    while False:"""
TWO_CHILDREN_EACH = """    if place:
        dist.recv(held, ((place - 1) // 2 + src) % N)
    for child in (2 * place + 1, 2 * place + 2):
        if child < N:
            dist.send(held, (child + src) % N)
    while False:"""
ONCE_MORE = """    if place == 0:
        dist.send(held, (src + 1) % N)
    if place == 1:
        dist.recv(held, src)
    return held"""
# It halves the ranks in place of doubling them, and does not say whom it receives from.
REWRITTEN = """
def tree_broadcast(x, src):
    r, N, x = dist.get_rank(), dist.get_world_size(), x.clone()
    team = [src] + [other for other in range(N) if other != src]
    if r != src:
        dist.recv(x)
    while len(team) > 1:
        first, second = team[: len(team) // 2], team[len(team) // 2 :]
        if r == first[0]:
            dist.isend(x, second[0]).wait()
        team = first if r in first else second
    return x
"""

MISTAKES = {
    "average": [
        ("shard / N", "shard", "4× too large: summed, not averaged?"),
        ("whole[:psi]", "whole", "padding is still there"),
        (GATHERED, "shards", "only its own chunk"),
        (GATHERED, "[t / N for t in simulated.all_reduce(x)]", "not all_reduce"),
        (GATHERED, "[w.view(N, -1).mean(0) for w in simulated.all_gather(x)]", "not whole tensors"),
        (SHARDS, "list(pad(sum(x) / N, N).chunk(N))", "only through a collective"),
        (GATHERED, GATHERED + "[0]", "must be a list of 4 tensors"),
        ("shard / N", "shard / N + 1", "first at rank 0"),
        ("    N, psi", "    x[0] += 1\n    N, psi", "changed its inputs"),
        ("return ", "", "returned None"),
        ("shard / N", "shard / n", "raised NameError"),
        ("N, psi = len(x), len(x[0])", "psi = len(x[0])", "reads the notebook's own `N`"),
        (GATHERED, GATHERED + "[:1] * N", "ranks share one tensor"),
    ],
    "global_norm": [
        (NORMS, "[s.sqrt() for s in squares]", "own shard alone"),
        (NORMS, "simulated.all_reduce([s.sqrt() for s in squares])", "Norms do not add up"),
        ("total.sqrt()", "total", "squared norm"),
        ("total.sqrt()", "total.sqrt().view(1)", "wrong shape"),
        (NORMS, "[w.norm() for w in simulated.all_gather(shards)]", "One number from each rank"),
        (NORMS, "[sum(squares).sqrt() for s in shards]", "only through a collective"),
    ],
    "ordered_reduce_scatter": [
        ("sum(arrived.view(N, -1))", "arrived", "still to be added up"),
        ("sum(arrived.view(N, -1))", "arrived.view(-1, N).sum(1)", "neighbouring elements"),
        ("view(N, -1))", "view(N, -1).flip(0))", "last bits differ"),
        ("    N = len(x)", "    return simulated.reduce_scatter(x)", "not reduce_scatter"),
    ],
    "ring_all_gather": [
        (
            "in_hand = simulated.send_right(in_hand)",
            "in_hand = [t[0] for t in simulated.send_right([h.expand(N, -1) for h in in_hand])]",
            "one shard a hop",
        ),
        (
            "r - hop - 1",
            "r - hop",
            "Rank 0's slot 1 was never filled. It filled, in order: 0, 3, 2",
        ),
        ("r - hop - 1", "r + hop", "Rank 0's slot 3 was never filled"),
        ("(r - hop - 1) % N", "r - hop - 1", "It filled, in order: 0, -1, -2, -3"),
    ],
    "tree_broadcast": [
        ("return held", "return x", "still has its own tensor"),
        ("    place =", "    src = 0\n    place =", "The root is `src`"),
        ("x.clone()", "x", "changed its inputs"),
        (" and place + have < N", "", "did not finish"),
        (LOOP, "    dist.broadcast(held, src)\n    while False:", "only sends and receives"),
        (LOOP, FROM_THE_ROOT, "takes 3 hops, and 2 are enough"),
        (LOOP, TWO_CHILDREN_EACH, "takes 4 hops, and 3 are enough"),
        ("    return held", ONCE_MORE, "2 messages in all"),
    ],
}
OTHER_ANSWERS = {
    "average": [("    shards =", UNPADDED)],
    "tree_broadcast": [(None, REWRITTEN)],
}
