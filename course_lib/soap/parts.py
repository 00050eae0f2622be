"""From the settings of `Soap` to the parts that both twins are built from."""

from typing import Any

from course_lib.optimizers import ToOwners
from course_lib.optimizers.engine.parts import Parts
from course_lib.shampoo.block_rule import LAYOUT
from course_lib.shampoo.layout import Blocks
from course_lib.soap.rule import SoapRule
from course_lib.soap.update import Settings


def parts_for(overlap: bool, **keywords: Any) -> Parts:
    defaults = Settings.take_from(keywords, *LAYOUT)
    exchange, layout = ToOwners(overlap=overlap, uneven=True), Blocks()
    return Parts(SoapRule, exchange, layout, keywords | {"defaults": defaults})
