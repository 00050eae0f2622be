"""Wrong answers to lesson 06's exercises, and other right ones."""

SHARED = "dist.all_reduce(squares)"
TRUE_DRIFT = """total = w.clone()
        dist.all_reduce(total)
        squares = (w - total / N).square().sum()"""

MISTAKES = {
    "count_syncs": [
        ("syncs += 1", "syncs += t <= len(lrs)", "ends in a sync too"),
        (" ** 2", "", "linear rule"),
        (", min_h) if", ", 1) if", "shorter than min_h"),
        (" if lrs[t] else len(lrs)", "", "nothing drifts"),
    ],
    "local_round": [
        ("[total / N for total in simulated.all_reduce(w)]", "w", "never average"),
        ("total / N", "total", "4× too large"),
        (
            "        w = [",
            "        w = [t / N for t in simulated.all_reduce(w)]\n        w = [",
            "That is data parallel",
        ),
    ],
    "diloco_sync": [
        ("start[r] - mean[r]", "mean[r] - start[r]", "sign is wrong"),
        ("[start[r] - lr", "[mean[r] - lr", "round's start"),
        ("    mean =", "    simulated.all_reduce(start)\n    mean =", "already share"),
    ],
    "sync_with_adam": [
        ("for row in range(3))", "for row in range(1)) + (m, v)", "averaged too"),
        ("    totals =", "    simulated.all_reduce(m)\n    totals =", "took 2 collectives"),
    ],
    "sync_on_drift": [
        (" or t == len(moves)", "", "last step needs a sync"),
        ("w = w / N", "pass", "summed the weights"),
        ("squares / N >", "squares >", "higher than it need be"),
        ("synced = w\n", "pass\n", "start again from zero"),
        ("w - synced", "move", "never be too low"),
        (
            SHARED,
            f"squares = squares.sqrt(); {SHARED}; squares = squares**2 / N",
            "one rank does all",
        ),
        ("squares = (w - synced).square().sum()", TRUE_DRIFT, "only in a sync"),
        ("w = w + move", "w = w.add_(move) if history else w + move", "one tensor many times"),
        (SHARED, "squares *= N * dist.get_rank()", "did not finish"),
        ("return history", "return w", "list of the weights"),
    ],
}
OTHER_ANSWERS = {
    "sync_on_drift": [
        # The largest move.
        (SHARED, "dist.all_reduce(squares, dist.ReduceOp.MAX); squares *= N"),
        # One matrix.
        ("return history", "return torch.stack(history)"),
    ],
}
