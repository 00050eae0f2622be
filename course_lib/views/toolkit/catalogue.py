"""The models that explorers offer. They are built on the meta device, so they take no memory."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from course_lib.experiments.data.models import CharTransformer, conv_net, deep_linear, mlp_net

MODELS: dict[str, Callable[[], nn.Module]] = {
    "digits MLP": mlp_net,
    "digits convolutions": conv_net,
    "character transformer": partial(CharTransformer, 96),
    "12 × Linear(512, 512)": deep_linear,
    "GPT-2-sized transformer": partial(CharTransformer, 50257, 1024, 768, 12, 12),
}


@cache
def tensors_of(model: str) -> dict[str, Tensor]:
    with torch.device("meta"):
        return dict(MODELS[model]().named_parameters())
