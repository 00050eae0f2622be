"""Wrong answers to lesson 05's exercises, and other right ones."""

MIRROR = "M.triu() + M.triu(1).T"
ONE_ALL_TO_ALL = """    order = [i for theirs in owned for i in theirs]
    own = torch.cat([factors[0].new_zeros(0), *(roots[i][upper[i]] for i in owned[rank])])
    sizes = [sum(int(upper[i].sum()) for i in theirs) for theirs in owned]
    arrived = own.new_empty(sum(sizes))
    dist.all_to_all_single(arrived, own.repeat(N), sizes, [len(own)] * N)
    for i, part in zip(order, arrived.split([int(upper[i].sum()) for i in order])):
        roots[i][upper[i]] = part
    for owner, theirs in []:"""

MISTAKES = {
    "shampoo_state_bytes": [
        ("4 * sum", "sum", "Each has 4 bytes"),
        ("2 * (p * q + p * p + q * q)", "2 * p * q + p * p + q * q", "kept too"),
        ("p * q + ", "", "m and v are missing"),
        ("2 * (", "(", "two matrices of each shape"),
        ("4 * sum", "rows % 2 * 2 * sum", "number is wrong"),  # half, but only by coincidence
        ("(p * q + p * p + q * q)", "3 * block_size**2", "not padded"),
        ("in widths)", "in widths if p == q == block_size)", "edges are missing"),
    ],
    "orthogonalize": [
        ("-0.25", "-0.5", "inverts the singular values"),
        (" @ root(G.T @ G)", "", "both L and R"),
        ("-0.25", "0.25", "power is negative"),
    ],
    "owners_sgd_step": [
        ("total.norm()", "len(w)", "that block's norm"),
        ("total.norm()", "torch.cat(totals).norm()", "whole norm"),
        ("    steps =", "    simulated.all_gather(g)\n    steps =", "nothing is padded"),
    ],
    "graft": [("s.norm() if s.any() else s", "(s.norm() + 1e-8)", "too short")],
    "share_roots": [
        (MIRROR, "M.triu()", "Mirror it"),
        (MIRROR, "M.triu().T", "Only one triangle"),
        (MIRROR, "M.triu() + M.triu().T", "diagonal is doubled"),
        ("-0.25", "-0.5", "power −1/2"),
        ("in owned[rank]", "in range(len(factors))", "exactly once"),
        ("-len(factors[i])", "i", "costliest should be assigned first"),
        ("** 3", "** 2", "cube of its side"),
        (
            "    for i in owned[rank]:",
            "    dist.barrier()\n    for i in owned[rank]:",
            "wait for each other",
        ),
        ("    return [", "    dist.barrier()\n    return [", "took 4 collectives"),
        (".triu().bool()", ".bool()", "read off another part"),
        ("for M in roots]", "for M in roots[1:]]", "list of all the roots"),
    ],
}
OTHER_ANSWERS = {
    "share_roots": [
        # One all-to-all.
        ("    for owner, theirs in enumerate(owned):", ONE_ALL_TO_ALL),
        # The lesson's inverse_root.
        ("values**-0.25", "(values + 1e-8) ** -0.25"),
    ],
}
