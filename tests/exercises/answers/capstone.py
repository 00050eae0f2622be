"""Wrong answers to lesson 09's exercises, and other right ones."""

FIRST = "    votes = pack("
IN_BYTES = "    dist.all_reduce((g > 0).to(torch.int8))\n" + FIRST
EXCHANGE = "dist.all_to_all_single(arrived, votes)"
GATHERED = """everyones = [torch.empty_like(votes) for _ in range(N)]
    dist.all_gather(everyones, votes)
    arrived = torch.cat([own.chunk(N)[dist.get_rank()] for own in everyones])"""

MISTAKES = {
    "fewest_ranks": [
        ("-(-12 * psi // spare)", "12 * psi // spare", "not quite enough"),
        ("-(-12 * psi // spare)", "12 * psi / spare", "whole number"),
        ("-(-12 * psi // spare)", "-(-16 * psi // gpu_bytes)", "stage 3"),
        (" if spare > 0 else 0", "", "return 0"),
    ],
    "smallest_h": [
        (" * 2 * ", " * ", "two halves"),
        ("4 * psi", "psi", "4 bytes"),
        (" * (N - 1) / N", "", "a little less"),
        ("-(-10 * sync // seconds_a_step)", "10 * sync // seconds_a_step", "Round up"),
    ],
    "half_precision_mean": [
        ("total.float()", "total", "back into float32"),
        (".half()", "", "2 bytes for each"),
    ],
    "one_bit_vote": [
        ("1.0, -1.0", "1.0, 0.0", "and not 0"),
        ("]) > 0)", "]) >= 0)", "exactly zero votes down"),
        ("ups > N", "ups >= N", "A tie goes down"),
        ("unpack(torch.cat(pieces))", "g > 0", "own vote alone"),
        ("[: len(g)]", "", "Cut off the padding"),
        (FIRST, IN_BYTES, "pack eight votes"),
        (EXCHANGE, GATHERED, "count the votes for one shard"),
    ],
}
OTHER_ANSWERS = {
    "one_bit_vote": [
        # The highest bit first.
        ("torch.arange(8)", "torch.arange(7, -1, -1)"),
        # Whole numbers.
        ("1.0, -1.0", "1, -1"),
    ],
}
