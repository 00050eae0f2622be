"""Wrong answers to lesson 08's exercises, and other right ones."""

SHARE = "order[rank::world_size][: count // world_size]"

MISTAKES = {
    "log_mean_loss": [
        (" / dist.get_world_size()", "", "3× too large"),
        ("dist.all_reduce(total)", "total *= dist.get_world_size()", "rank 0's own loss"),
        ("dist.all_reduce(total)", "pass", "never arrived"),
        ("dist.get_rank() == 0", "True", "the other ranks None"),
        ("loss.clone()", "loss", "changed its inputs"),
        ("loss.clone()", "loss.repeat(1 + dist.get_rank())", "did not finish"),
    ],
    "uneven_epoch": [
        ("active == 0", "active < dist.get_world_size()", "throws batches away"),
        ("gradient / active", "gradient / dist.get_world_size()", "last steps are too small"),
        ("lr * gradient", "has_batch * lr * gradient", "replicas differ"),
    ],
    "seeded_replica": [
        ("model.state_dict().values()", "(p.data for p in model.parameters())", "has a buffer"),
        (" + dist.get_rank()", "", "same random numbers"),
    ],
    "own_examples": [
        ("manual_seed(epoch)", "manual_seed(epoch + rank)", "used twice"),
        (SHARE, "order[rank::world_size]", "differ in length"),
        ("manual_seed(epoch)", "manual_seed(0)", "every epoch"),
        (SHARE, SHARE + " + 1", "from 0 to 23"),
        (SHARE, SHARE + ".tolist()", "vector of indices"),
        (SHARE, SHARE + "[1:]", "values differ"),
    ],
    "mean_sgd_step": [
        (
            "weight_decay * w",
            "weight_decay * w / dist.get_world_size()",
            "decay is now 4× too weak",
        ),
        ("gradient.clone()", "gradient / dist.get_world_size()", "divided twice"),
        ("dist.all_reduce(total)", "total *= dist.get_world_size()", "own gradient alone"),
        ("dist.get_world_size()", "4", "values differ"),
    ],
    "deal_documents": [
        ("-lengths[i]", "lengths[i]", "budget"),
        ("loads.index(min(loads))", "index % world_size", "not equal work"),
        ("append(index)", "append(lengths[index])", "exactly one rank"),
        ("return hands", "return loads", "lists of indices"),
    ],
}
OTHER_ANSWERS = {
    "log_mean_loss": [("dist.all_reduce(total)", "dist.reduce(total, 0)")],
    "own_examples": [(SHARE, "order[: count - count % world_size].chunk(world_size)[rank]")],
}
