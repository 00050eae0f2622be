"""Checkpoints that released versions saved must open whole, and train on as they did then.

`python -m tests.optimizers.checkpoints.test_released` adds a file for each kind that has none in
the current format. It never replaces one.
"""

from functools import partial

import pytest
import torch

from course_lib import compare
from course_lib.optimizers.checkpoints.state_dicts import FORMAT_VERSION
from tests.optimizers.checkpoints.test_state_dicts import resume, save_after
from tests.optimizers.kinds import KINDS, NESTEROV
from tests.optimizers.worlds import play, public
from tests.support import ROOT

FOLDER, STEPS = ROOT / "tests" / "data" / "checkpoints", 4


def path_of(name):
    return FOLDER / f"{name.replace(' ', '_')}.v{FORMAT_VERSION}.pt"


def test_every_kind_has_a_file_in_the_current_format():
    assert [name for name in KINDS if not path_of(name).exists()] == []


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_a_released_checkpoint_resumes(path):
    old = torch.load(path, weights_only=True)
    logs, _ = play(resume(old["saved"], STEPS), KINDS[old["kind"]], "simulated", 3)
    compare(old["later"], public(logs)[0][-1]).check()


def outer_in_groups(params):
    """Its state dict numbers the tensors in this order, which is not that of the parameters."""
    vectors, matrices = ([p for p in params if (p.dim() > 1) == wanted] for wanted in (False, True))
    return NESTEROV([{"params": vectors, "lr": 0.3}, {"params": matrices}])


def test_a_released_checkpoint_whose_outer_optimizer_has_groups_resumes_in_mid_round():
    old = torch.load(FOLDER.with_name("diloco_in_groups.v1.pt"), weights_only=True)
    play_here = partial(play, kind=KINDS["diloco"], side="simulated", world_size=3)
    logs, _ = play_here(resume(old["saved"], 3), outer=outer_in_groups)
    compare(old["later"], public(logs)[0][-1]).check()
    logs, _ = play_here(save_after(3), outer=outer_in_groups)
    compare(old["saved"], public(logs)[0][3]).check()


if __name__ == "__main__":
    for name, kind in KINDS.items():
        if not path_of(name).exists():
            log = public(play(save_after(STEPS), kind, "simulated", 3)[0])[0]
            torch.save({"kind": name, "saved": log[STEPS], "later": log[-1]}, path_of(name))
