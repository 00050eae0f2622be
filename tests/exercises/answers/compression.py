"""Wrong answers to lesson 13's exercises, and other right ones."""

OWED = "N * (chunk - codes * scale)"
BY_ALL_TO_ALL = """scales = x.new_empty(N)
    dist.all_to_all_single(scales, scale.repeat(N))
    chunk = scales @ arrived.view(N, -1).double() / N"""

MISTAKES = {
    "largest_matrix_rank": [
        ("* 4 *", "*", "takes 4 bytes"),
        ("budget * N // (2 * (N - 1) * 4", "budget // (4", "are all-reduced"),
        ("budget * N // (2 * ", "budget // (", "an all-gather's traffic"),
        ("(rows + columns)", "rows", "Both travel"),
        ("budget * N // (2 * (N - 1) * 4", "budget // (2 * 4", "less than twice"),
    ],
    "follow_the_leader": [
        ("src=leader", "src=0", "rank 0's places"),
        ("x.abs()", "x", "large negative number"),
        (" / dist.get_world_size()", "", "the sum, and not the mean"),
        ("return mean, residual", "return mean, x - mean", "no part in it"),
        (
            "    values = x[places]",
            "    dist.all_reduce(x.clone())\n    values = x[places]",
            "k is only",
        ),
    ],
    "feedback_step": [
        ("x - sent[r]", "g[r] - sent[r]", "forgets the old residual"),
        (".bfloat16()", "", "keep the bfloat16"),
    ],
    "eight_bit_mean": [
        (OWED, "0", "own rounding left out is lost"),
        (OWED, "chunk - codes * scale", "divide this residual by N"),
        (
            "return (gather(codes) * gather(scale)).flatten(), residual",
            "mean = (gather(codes) * gather(scale)).flatten()\n    return mean, x - mean",
            "whole disagreement",
        ),
        (".mean(dim=0)", ".sum(dim=0)", "the sum, and not the mean"),
        ("torch.int8", "torch.int32", "as int8"),
        ("flatten(), residual", "flatten()", "must return a tuple"),
    ],
}
OTHER_ANSWERS = {
    "eight_bit_mean": [
        # Scales by all-to-all.
        (
            "chunk = (arrived.view(N, -1) * gather(scale)).mean(dim=0)",
            BY_ALL_TO_ALL,
        )
    ],
}
