"""Wrong answers to lesson 02's exercises, and other right ones."""

COUNT_APPENDED = """    both = [torch.cat([own * n, n.view(1)]) for own, n in zip(g, counts)]
    return [total[:-1] / total[-1] for total in simulated.all_reduce(both)]
    sums ="""
UNWEIGHTED = "spreads, counts = spreads / counts, counts / counts\n    rows ="
RETURNED = "return mean, (spreads + between).sum(dim=0) / rows"
PLAIN = "return means.mean(dim=0), (spreads / counts).mean(dim=0)"
SQUARES = "return mean, (spreads + counts * means**2).sum(dim=0) / rows - mean**2"
ALL_ROWS = """summary = torch.cat([summary, x, torch.zeros(40 - len(x), 3)])
    summaries = [torch.empty_like(summary) for _ in range(dist.get_world_size())]
    dist.all_gather(summaries, summary)
    summaries = [own[:3] for own in summaries]"""
# Sums of squares are safe in float64.
REWRITTEN = """
def batch_statistics(x):
    x = x.double()
    sums = torch.cat([x.sum(dim=0), x.square().sum(dim=0), torch.tensor([len(x)])])
    dist.all_reduce(sums)
    mean, mean_square = (sums[:-1] / sums[-1]).chunk(2)
    return mean.float(), (mean_square - mean**2).float()
"""

MISTAKES = {
    "weighted_gradient": [
        ("total / count", "total", "summed loss"),
        ("total / count", "total / len(g)", "not of ranks"),
        ("simulated.all_reduce(counts)", "counts", "all ranks' examples"),
        ("simulated.all_reduce(counts)", "[sum(counts)] * len(g)", "too few to do the job"),
        ("    sums =", "    counts = [c / c for c in counts]\n    sums =", "plain mean"),
    ],
    "accumulated_gradient": [
        (" / passes", "", "micro-batches are summed"),
        ("total / N", "total", "ranks are summed"),
        ("[total / N for total in simulated.all_reduce(own)]", "own", "only its own"),
        ("    own =", "    simulated.all_reduce(micro[0])\n    own =", "send once"),
    ],
    "average_in_one_bucket": [
        ("total / N", "total", "4× too large"),
        (".view(shape)", "", "still flat"),
        ("    means =", "    simulated.all_reduce(biases)\n    means =", "took 2 collectives"),
    ],
    "clipped_sgd_step": [
        ("clip(total / len(g))", "total / len(g)", "is not clipped"),
        ("clip(total / len(g))", "clip(total) / len(g)", "clips the sum"),
    ],
    "batch_statistics": [
        ("dist.all_gather(summaries, summary)", "summaries = [summary]", "own batch alone"),
        ("rows =", UNWEIGHTED, "Weigh them by their rows"),
        (RETURNED, PLAIN, "plain mean"),
        ("(spreads + between)", "spreads", "means differ too"),
        ("between).sum(dim=0) / rows", "between).sum(dim=0) / (rows - 1)", "one less"),
        ("(x - own_mean).square().sum(dim=0)", "x.var(dim=0) * (len(x) - 1)", "one row gives NaN"),
        (RETURNED, SQUARES, "variance is lost"),
        ("rows =", "dist.all_reduce(own_mean)\n    rows =", "made 2 calls"),
        ("dist.all_gather(summaries, summary)", ALL_ROWS, "not its rows"),
        (RETURNED, "return mean", "tuple of two tensors"),
        ("return mean,", "return mean.double(),", "must be float32"),
    ],
}
OTHER_ANSWERS = {
    "weighted_gradient": [
        ("    sums =", COUNT_APPENDED),
        ("all_reduce(counts)", "all_reduce([c.to(torch.int8) for c in counts])"),
    ],
    "batch_statistics": [(None, REWRITTEN)],
}
