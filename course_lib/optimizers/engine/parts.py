"""What an optimizer class is made of, so that another optimizer can be built around it."""

from typing import Any, NamedTuple

from course_lib.optimizers.exchanges.exchange import Exchange
from course_lib.optimizers.layouts.layout import Layout


class Parts(NamedTuple):
    """What a class passes to the engine. Its static method `parts` makes them from its settings."""

    rule: Any
    exchange: Exchange
    layout: Layout
    keywords: dict[str, Any]  # for the engine and for the rule
