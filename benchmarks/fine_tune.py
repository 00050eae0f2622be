"""A fine-tune at a rate of 1e-5: how much of float32's fall in loss does bfloat16 get?

The character transformer is trained in float32 on the course's text, and rounded to bfloat16. It is
then fine-tuned on the same text in capitals.
"""

import copy
import statistics
from dataclasses import replace

import torch
from torch import nn

from benchmarks.measure import print_table
from course_lib.experiments import Workload, char_transformer, load_text
from course_lib.threads import one_thread
from course_lib.zero import SimulatedZero

RANKS, PRETRAINING, STEPS, SEEDS, TARGET = 2, 300, 300, (0, 1, 2), 0.9
WAYS = {
    "float32": (torch.float32, False),
    "bfloat16": (torch.bfloat16, False),
    "bfloat16, master weights": (torch.bfloat16, True),
}


def train(
    workload: Workload, start: nn.Module, steps: int, lr: float, master_weights: bool = False
) -> nn.Module:
    replicas = [copy.deepcopy(start) for _ in range(RANKS)]
    optimizer = SimulatedZero(replicas, torch.optim.AdamW, lr=lr, master_weights=master_weights)
    for step in range(1, steps + 1):
        batches = [workload.batch(step, r, RANKS) for r in range(RANKS)]
        optimizer.backward(list(map(workload.loss, replicas, batches)))
        optimizer.step()
        optimizer.zero_grad()
    optimizer.close()
    return replicas[0]


@one_thread()
def falls(seed: int) -> dict[str, float]:
    """The fall in held-out loss, which is always measured in float32."""
    text = load_text()
    capital = torch.tensor([text.alphabet.index(letter.upper()) for letter in text.alphabet])
    capitals = replace(text, train=capital[text.train], held_out=capital[text.held_out])
    first, second = (char_transformer(seed=seed, text=own) for own in (text, capitals))
    start = train(first, first.model(), PRETRAINING, 5e-3).bfloat16().float()
    before, results = second.held_out_loss(start), {}
    for name, (dtype, master_weights) in WAYS.items():
        tuned = train(second, copy.deepcopy(start).to(dtype), STEPS, 1e-5, master_weights)
        results[name] = before - second.held_out_loss(tuned.float())
    return results


def main() -> bool:
    by_seed = list(map(falls, SEEDS))
    shares = {name: [own[name] / own["float32"] for own in by_seed] for name in WAYS}
    rows = [
        [
            name,
            f"{statistics.median(own[name] for own in by_seed):.3f}",
            f"{min(shares[name]):.1%} to {max(shares[name]):.1%}",
        ]
        for name in WAYS
    ]
    print_table(["weights", "median fall in held-out loss", "of float32's, over three seeds"], rows)
    met = min(shares["bfloat16, master weights"]) >= TARGET
    print(f"With master weights, the target is {TARGET:.0%}{'' if met else ': MISSED'}.")
    return met
