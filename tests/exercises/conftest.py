"""A test of an exercise that starts real ranks is slow. Its parameter `name` says which it is."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from course_lib import Cluster
from course_lib.exercises import EXERCISES


@cache
def starts_ranks(name):
    """Drive the exercise's first case, with a `Cluster` that refuses to start."""
    refusing = mock.patch.object(Cluster, "__init__", side_effect=RuntimeError)
    with refusing as start, suppress(Exception):  # the exercise's own tests report its errors
        case = next(iter(EXERCISES[name](torch.Generator().manual_seed(0))))
        if case.drive:
            case.drive(lambda *args: None, *case.args)
    return start.called


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents and hasattr(item, "callspec"):
            name = item.callspec.params.get("name")
            if isinstance(name, str) and name in EXERCISES and starts_ranks(name):
                item.add_marker(pytest.mark.slow)
