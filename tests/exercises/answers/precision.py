"""Wrong answers to lesson 11's exercises, and other right ones."""

AGREE = "    dist.all_reduce(largest, op=dist.ReduceOp.MAX)\n"
# Its scales are not powers of two, and the owners add in float32, as in section 4.
REWRITTEN = """
def mean_through_float16(gradients):
    N, sizes = dist.get_world_size(), [len(g) for g in gradients]
    largest = torch.tensor([g.abs().max().item() for g in gradients]).double()
    dist.all_reduce(largest, op=dist.ReduceOp.MAX)
    unit = (largest.float() / 60_000).clamp(min=1e-30).repeat_interleave(torch.tensor(sizes))
    terms = pad((torch.cat(gradients) / unit).half(), N)
    arrived = torch.empty_like(terms)
    dist.all_to_all_single(arrived, terms)
    shard = arrived.view(N, -1).float().mean(dim=0).half()
    shards = [torch.empty_like(shard) for _ in range(N)]
    dist.all_gather(shards, shard)
    return (torch.cat(shards)[: len(unit)].float() * unit).split(sizes)
"""

MISTAKES = {
    "largest_mixed_model": [
        ("[0, 12, 14, 16][stage]", "[0, 8, 12, 16][stage]", "float32's sizes"),
        ("12, 14, 16]", "8, 10, 12]", "sharded with m and v"),
        (
            "(sharded + N * (16 - sharded))",
            "(sharded - 4 + N * (16 - sharded)) if stage else memory // 12",
            "master weights are missing",
        ),
        ("return ", "return 1 + ", "Round down"),
    ],
    "unscale_and_clip": [
        ("    dist.all_reduce(squares)\n", "", "own shard's norm"),
        ("g.square()", "shard.float().square()", "scaled norm"),
        (
            "g.square().sum()\n    dist.all_reduce(squares)",
            "g.norm()\n    dist.all_reduce(squares)\n    squares = squares**2",
            "Norms do not add up",
        ),
        (" / scale", "", "never divided"),
        (".clamp(max=1)", "", "already short enough"),
        ("shard.float() / scale", "(shard / scale).float()", "Convert to float32 first"),
        ("g.square().sum()", "shard.square().sum().float() / scale**2", "Convert to float32 first"),
        ("shard.float()", "shard", "must return float32"),
    ],
    "step_or_skip": [
        ("2 if votes[r]", "2 if overflowed[r]", "different scales"),
        ("~shard.isfinite().all()", "shard.isinf().any()", "A NaN got into the masters"),
        (
            "simulated.all_reduce([flag.float() for flag in overflowed])",
            "overflowed",
            "decides alone",
        ),
        ("scale / 2", "scale", "never falls"),
        (
            "    new_masters, new_scales =",
            "    simulated.all_gather(masters)\n    simulated.all_gather(shards)\n"
            "    new_masters, new_scales =",
            "One number",
        ),
    ],
    "mean_through_float16": [
        (AGREE, "", "the same scale"),
        (AGREE, AGREE + "    largest[:] = largest.max()\n", "a scale of its own"),
        ("2.0**15 / N", "65504.0", "overflowed"),
        ("2.0**15 / N", "1.0", "top of float16's range"),
        ("    scales[largest == 0] = 1\n", "", "zeros must stay zero"),
        ("scale / N", "scale", "3× too large"),
        (".half()", ".bfloat16()", "too few digits"),
        (".half()", "", "travel in 16 bits"),
        ("bucket.float()", "bucket", "list of float32 vectors"),
        (AGREE, AGREE * 3, "made 4 calls"),
    ],
}
OTHER_ANSWERS = {
    "unscale_and_clip": [("squares.sqrt()", "(squares.sqrt() + 1e-6)")],
    "mean_through_float16": [(None, REWRITTEN)],
}
