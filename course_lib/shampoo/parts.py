"""From the settings of `Shampoo` to the parts that both twins are built from."""

from typing import Any

from course_lib.optimizers import ToOwners
from course_lib.optimizers.engine.parts import Parts
from course_lib.shampoo.block_rule import LAYOUT
from course_lib.shampoo.blocks import Assign
from course_lib.shampoo.layout import Blocks
from course_lib.shampoo.rule import ShampooRule
from course_lib.shampoo.update import Settings


def parts_for(assign: Assign, overlap: bool, **keywords: Any) -> Parts:
    defaults = Settings.take_from(keywords, *LAYOUT)
    exchange, layout = ToOwners(overlap=overlap, uneven=True), Blocks(assign)
    return Parts(ShampooRule, exchange, layout, keywords | {"defaults": defaults})
