"""Under torchrun, ranks that run different numbers of steps are told so."""

import pytest

from tests.docs.commands import LOOPBACK
from tests.support import ROOT, python

SCRIPT = """
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from course_lib.local_sgd import LocalSGD
from course_lib.optimizers import check_same_model
from course_lib.zero import Zero

kind, afterwards, extra = sys.argv[1:]
dist.init_process_group("gloo")
group = dist.new_group(timeout=timedelta(seconds=3 if afterwards == "wait" else 600))
model = torch.nn.Linear(3, 3)
keywords = {"schedule": 1} if kind == "LocalSGD" else {"overlap": afterwards == "read"}
optimizer = globals()[kind](model, torch.optim.SGD, process_group=group, **keywords)
for step in range(3 + int(extra) * dist.get_rank()):
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    if step == 1:
        check_same_model(model, process_group=group)
if afterwards == "save":
    optimizer.state_dict(all_ranks=True)
elif afterwards == "read" and dist.get_rank() == 0:
    time.sleep(2)
    torch.save(model.state_dict(), "weights.pt")
elif afterwards == "wait":
    dist.barrier()
dist.destroy_process_group()
"""


def run(tmp_path, *args):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    settings = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "TMPDIR": str(tmp_path)}
    return python(
        "-m", *launcher, "--nproc-per-node=2", "train.py", *args, cwd=tmp_path, **settings
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "afterwards"), [("Zero", "save"), ("Zero", "exit"), ("LocalSGD", "wait")]
)
def test_one_rank_takes_a_step_more(tmp_path, name, afterwards):
    done = run(tmp_path, name, afterwards, 1)
    assert done.returncode != 0
    assert "different numbers of steps. Rank 1 has begun reduction 4" in done.stderr
    assert "rank 0 stopped after 3" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("afterwards", ["save", "read"])
def test_even_ranks_are_left_alone(tmp_path, afterwards):
    """With "read", rank 1 ends while the last weights are still on their way to rank 0."""
    done = run(tmp_path, "Zero", afterwards, 0)
    assert done.returncode == 0, done.stderr
