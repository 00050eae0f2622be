"""Checkpoints that released versions saved must open whole, and train on as they did then.

`python -m tests.optimizers.test_released` adds a file for each kind that has none in the current
format. It never replaces one.
"""

import pytest
import torch

from course_lib import compare
from course_lib.optimizers.checkpoints.state_dicts import FORMAT_VERSION
from tests.optimizers.kinds import KINDS
from tests.optimizers.test_checkpoints import resume, save_after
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


if __name__ == "__main__":
    for name, kind in KINDS.items():
        if not path_of(name).exists():
            log = public(play(save_after(STEPS), kind, "simulated", 3)[0])[0]
            torch.save({"kind": name, "saved": log[STEPS], "later": log[-1]}, path_of(name))
