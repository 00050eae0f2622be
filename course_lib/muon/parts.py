"""From the settings of `Muon` to the parts that both twins are built from."""

from typing import Any

from course_lib.muon.layout import Matrices
from course_lib.muon.rule import MuonRule
from course_lib.muon.update import Settings
from course_lib.optimizers import ToOwners
from course_lib.optimizers.engine.parts import Parts


def parts_for(overlap: bool, **keywords: Any) -> Parts:
    defaults = Settings.take_from(keywords) | {"muon": None, "stacks": True}
    exchange, layout = ToOwners(overlap=overlap, uneven=True), Matrices()
    return Parts(MuonRule, exchange, layout, keywords | {"defaults": defaults})
