"""From the settings of `LocalSGD` to the parts that both twins are built from."""

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from course_lib.compression import Compressor, PowerSGD
from course_lib.local_sgd.exchange import EveryHSteps
from course_lib.local_sgd.fragments import name_fragments
from course_lib.local_sgd.rank import Outer
from course_lib.local_sgd.schedule import Schedule
from course_lib.local_sgd.streaming import Streaming
from course_lib.optimizers import Exchange, Layout, Mean, Replicated, Sharded, ToOwners
from course_lib.optimizers.engine.engine import Engine
from course_lib.optimizers.recipe import recipe_of

__all__: list[str] = []

Parts = tuple[Any, Exchange, Layout, dict[str, Any]]  # with the rule first, and the keywords last


def settings_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of a constructor's arguments, those that `parts_for` takes after the model."""
    return {name: arguments[name] for name in list(inspect.signature(parts_for).parameters)[1:]}


def parts_for(
    model: Any,
    optimizer_class: Any,
    schedule: Schedule,
    average_state: Iterable[str],
    outer: Outer | None,
    start_step: int,
    compress: Compressor | None,
    fragments: Any,
    delay: int,
    keep_local: float,
    ranks_per_node: int | None,
    keywords: dict[str, Any],
) -> Parts:
    if not isinstance(average_state, Iterable):
        raise TypeError(f'average_state must be names, such as ["exp_avg"], not {average_state!r}.')
    rounds = schedule, average_state, outer, start_step
    streaming = compress, name_fragments(fragments, model), delay, keep_local
    if ranks_per_node is None:
        if ours := _one_of_ours(optimizer_class):
            raise ValueError(
                f"LocalSGD around {ours.__name__} needs ranks_per_node=, the number of ranks that "
                f"run {ours.__name__} together as one worker."
            )
        is_plain = streaming == (None, 1, 0, 0) and type(fragments) is type(delay) is int
        exchange = EveryHSteps(*rounds) if is_plain else Streaming(*rounds, *streaming)
        return optimizer_class, exchange, Replicated(), keywords

    rule, inner, layout, keywords = _within_a_node(optimizer_class, keywords)
    exchange = Streaming(*rounds, *streaming, inner, ranks_per_node)
    if exchange.average_state:
        raise ValueError(
            "average_state cannot be used with ranks_per_node: the state is then cut into pieces "
            "that only the inner optimizer knows. Leave it out, as DiLoCo does."
        )
    cuts_matrices = isinstance(layout, Sharded) and layout.partition == "flat"
    if isinstance(compress, PowerSGD) and cuts_matrices and ranks_per_node != 1:
        raise ValueError(
            'PowerSGD needs whole matrices, but Zero\'s partition="flat" cuts through them. Give '
            'Zero partition="tensor", or use TopK or Quantize.'
        )
    return rule, exchange, layout, keywords


def _within_a_node(build: Any, keywords: dict[str, Any]) -> Parts:
    """Every element needs one owner in the node, so that it crosses between nodes only once.

    ZeRO-1 over whole tensors takes the same steps as data parallelism, and so stands in for it.
    """
    if (isinstance(build, type) and not issubclass(build, Engine)) or not callable(build):
        return build, ToOwners(stage=1), Sharded("tensor"), keywords
    if isinstance(build, partial) and isinstance(build.func, type) and not _one_of_ours(build):
        return build, ToOwners(stage=1), Sharded("tensor"), keywords  # for the rule to refuse
    if isinstance(build, type) and "optimizer_class" in inspect.signature(build).parameters:
        raise TypeError(
            f"{build.__name__} needs an optimizer class of its own. Give LocalSGD "
            f"partial({build.__name__}, optimizer_class=torch.optim.AdamW) in its place."
        )
    recipe = recipe_of(build, keywords)
    if type(recipe.exchange) is Mean and isinstance(recipe.layout, Replicated):
        layout = Sharded("tensor", recipe.layout.bucket_bytes)
        return recipe.rule, ToOwners(stage=1), layout, recipe.keywords
    if type(recipe.exchange) is not ToOwners:
        given = [key for key in ("compress", "ranks_per_node") if getattr(recipe.exchange, key, 0)]
        name = f"{recipe.name} with {given[0]}=" if given else recipe.name
        raise ValueError(
            f"LocalSGD cannot be built around {name}. "
            "The ranks of a node must share out the weights among themselves, as they do under "
            "Zero, Shampoo, Muon or Soap. compress= and ranks_per_node= belong to LocalSGD itself."
        )
    return recipe.rule, recipe.exchange, recipe.layout, recipe.keywords


def _one_of_ours(build: Any) -> type | None:
    found = build.func if isinstance(build, partial) else build
    return found if isinstance(found, type) and issubclass(found, Engine) else None
