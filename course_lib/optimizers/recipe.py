"""Ask an optimizer class what it is made of, so that another optimizer can be built round it."""

from collections.abc import Callable, Mapping
from typing import Any

from course_lib.optimizers.exchanges.exchange import Exchange
from course_lib.optimizers.layouts.layout import Layout, Replicated

__all__: list[str] = []

# Given this in place of a model, either twin's engine builds nothing, and raises its `Recipe`.
NO_MODEL: Any = object()
_SHARED = ("params", "collectives", "broadcast_buffers", "master_weights", "process_group")


class Recipe(Exception):
    """What an optimizer class passes to the engine."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.name = type(arguments["self"]).__name__
        self.rule: type = arguments["rule"]
        self.exchange: Exchange = arguments["exchange"]
        self.layout: Layout = arguments["layout"] or Replicated()
        self.keywords = {name: arguments[name] for name in _SHARED} | arguments["keywords"]


def recipe_of(build: Callable[..., Any], keywords: Mapping[str, Any]) -> Recipe:
    """The parts of `build(model, **keywords)`. The twins have the same ones, so either will do."""
    try:
        build(NO_MODEL, **keywords)
    except Recipe as recipe:
        return recipe.with_traceback(None)
    raise TypeError(f"{build!r} does not build one of the optimizers of course_lib.")
