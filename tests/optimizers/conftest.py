import pytest

from tests.optimizers.kinds import KINDS
from tests.support import slow

QUICK = ["data parallel", "zero 2 flat adamw", "local sgd"]


@pytest.fixture(params=[*QUICK, *slow(*(name for name in KINDS if name not in QUICK))])
def kind(request):
    return KINDS[request.param]
