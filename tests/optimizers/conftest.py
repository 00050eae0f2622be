"""The common suite: a test that takes `kind` is run on many of the optimizers' configurations.

The whole product of cases and kinds has thousands of tests, most of which repeat each other. So
each case is paired with one kind of every family, and the cases take turns through its members. One
of those pairs is in `make test`, and the others are slow. The rest of the product is exhaustive.
"""

from collections import defaultdict
from pathlib import Path
from zlib import crc32

import pytest

from tests.optimizers.kinds import FAMILIES, KINDS

HERE = Path(__file__).parent


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    by_test = defaultdict(lambda: defaultdict(list))
    for item in items:
        is_common = item.path.is_relative_to(HERE) and "kind" in item.fixturenames
        if is_common and not item.get_closest_marker("every_kind"):
            by_test[item.module, item.originalname][item.callspec.params["kind"]].append(item)
    for (module, test), cases_of in by_test.items():
        families = getattr(module, "FAMILIES", FAMILIES)
        for name, cases in cases_of.items():
            (family,) = (family for family in families if name in family)
            for turn, item in enumerate(cases, crc32(test.encode())):
                if name != family[(turn + turn // len(families)) % len(family)]:
                    item.add_marker(pytest.mark.exhaustive)
                elif family is not families[turn % len(families)]:
                    item.add_marker(pytest.mark.slow)
