"""From the settings of `LocalSGD` to the parts that both twins are built from.

Around another optimizer, it takes that one's parts and builds no second engine, so that one set of
hooks, clipping and checkpoints serves both levels.
"""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

from course_lib.compression import Compressor, PowerSGD
from course_lib.local_sgd.exchange import EveryHSteps
from course_lib.local_sgd.fragments import name_fragments
from course_lib.local_sgd.global_weights import Outer
from course_lib.local_sgd.schedule import Schedule
from course_lib.local_sgd.settings import Settings
from course_lib.optimizers import Mean, Replicated, Sharded, ToOwners
from course_lib.optimizers.engine.engine import Engine
from course_lib.optimizers.engine.parts import Parts


def parts_for(
    model: Any,
    /,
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
    **keywords: Any,
) -> Parts:
    if not isinstance(average_state, Iterable):
        raise TypeError(f'average_state must be names, such as ["exp_avg"], not {average_state!r}.')
    names = [average_state] if isinstance(average_state, str) else average_state
    rounds = schedule, tuple(sorted(set(names))), outer, start_step
    streaming = compress, name_fragments(fragments, model), delay, keep_local
    settings = Settings(*rounds, *streaming, ranks_per_node)
    if ranks_per_node is None:
        if ours := _one_of_ours(optimizer_class):
            raise ValueError(
                f"LocalSGD around {ours.__name__} needs ranks_per_node=, the number of ranks that "
                f"run {ours.__name__} together as one worker."
            )
        return Parts(optimizer_class, EveryHSteps(settings), Replicated(), keywords)

    rule, inner, layout, keywords = _within_a_node(optimizer_class, keywords)
    assert isinstance(inner, ToOwners)
    if settings.average_state:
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
    return Parts(rule, EveryHSteps(settings, inner), layout, keywords)


def _within_a_node(build: Any, keywords: dict[str, Any]) -> Parts:
    """Every element needs one owner in the node, so that it crosses between nodes only once.

    ZeRO-1 over whole tensors takes the same steps as data parallelism, and so stands in for it.
    """
    ours = _one_of_ours(build)
    if ours is None:  # a torch.optim class, or else the rule will refuse it
        return Parts(build, ToOwners(stage=1), Sharded("tensor"), keywords)
    name = ours.__name__
    # A subclass with a constructor of its own may be made of other parts than its base.
    builder: Any = next(base for base in ours.__mro__ if "__init__" in vars(base))
    if "parts" in vars(builder):
        parts = builder.parts(**_settings_of(build, name, keywords))
        if type(parts.exchange) is ToOwners:
            return parts
        if type(parts.exchange) is Mean:
            layout = Sharded("tensor", parts.layout.bucket_bytes)
            return parts._replace(exchange=ToOwners(stage=1), layout=layout)
        for key in ("compress", "ranks_per_node"):
            name += f" with {key}=" if getattr(parts.exchange, key, None) else ""
    raise ValueError(
        f"LocalSGD cannot be built around {name}. "
        "The ranks of a node must share out the weights among themselves, as they do under "
        "Zero, Shampoo, Muon or Soap. compress= and ranks_per_node= belong to LocalSGD itself."
    )


def _settings_of(build: Any, name: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """All that `build(model, **keywords)` would be given after the model, with its defaults."""
    _, *parameters = inspect.signature(build).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    settings = defaults | (build.keywords if isinstance(build, partial) else {}) | keywords
    if settings.get("optimizer_class") is inspect.Parameter.empty:
        raise TypeError(
            f"{name} needs an optimizer class of its own. Give LocalSGD "
            f"partial({name}, optimizer_class=torch.optim.AdamW) in its place."
        )
    return settings


def _one_of_ours(build: Any) -> type | None:
    found = build.func if isinstance(build, partial) else build
    return found if isinstance(found, type) and issubclass(found, Engine) else None
