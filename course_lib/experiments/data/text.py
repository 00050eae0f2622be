"""Text for the character-level transformer, and each rank's batches of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

from course_lib.collectives.chunks import check_rank
from course_lib.experiments.data.text_files import read_text

_HELD_OUT_SHARE = 0.1
_HELD_OUT_WINDOWS = 32


@dataclass(frozen=True, repr=False)
class Text:
    """Characters as their places in `alphabet`. The last tenth is held out."""

    alphabet: str
    train: Tensor
    held_out: Tensor

    def batch(
        self, step: int, rank: int, world_size: int, size: int = 8, context: int = 32, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Rank `rank`'s `size` windows at `step`, and the same windows one character on."""
        check_rank("rank", rank, world_size)
        generator = torch.Generator().manual_seed(seed * 1_000_003 + step)
        starts = torch.randint(len(self.train) - context, (world_size * size,), generator=generator)
        return _windows(self.train, starts[rank * size : (rank + 1) * size], context)

    def held_out_batch(self, context: int = 32) -> tuple[Tensor, Tensor]:
        if (last := len(self.held_out) - context - 1) < 0:
            raise ValueError(f"The held-out text is too short for a context of {context}.")
        starts = torch.arange(_HELD_OUT_WINDOWS) * last // _HELD_OUT_WINDOWS
        return _windows(self.held_out, starts, context)

    def __repr__(self) -> str:
        return (
            f"<Text: {len(self.train):,} characters to train on, {len(self.held_out):,} held out>"
        )


def load_text(path: str | Path | None = None) -> Text:
    """A text file, whose alphabet is the characters that it has. By default, Python's reference."""
    if path is None:
        alphabet, codes = _python_reference()
    else:
        points = numpy.frombuffer(read_text(Path(path)).encode("utf-32-le"), dtype="<u4")
        distinct, places = numpy.unique(points, return_inverse=True)
        alphabet, codes = "".join(map(chr, distinct)), torch.from_numpy(places)
    split = round(len(codes) * (1 - _HELD_OUT_SHARE))
    return Text(alphabet, codes[:split].clone(), codes[split:].clone())


@torch.no_grad()
def sample_text(
    model: nn.Module, text: Text, length: int = 240, temperature: float = 0.8, seed: int = 0
) -> str:
    """What the model writes after the first few held-out characters."""
    generator, device = torch.Generator().manual_seed(seed), next(model.parameters()).device
    codes, context, was_training = text.held_out[:8], getattr(model, "context", 32), model.training
    for _ in range(length):
        scores = model.eval()(codes[None, -context:].to(device))[0, -1].float().cpu()
        odds = (scores.nan_to_num(0, 1e4, -1e4) / temperature).softmax(dim=0)
        codes = torch.cat([codes, torch.multinomial(odds, 1, generator=generator)])
    model.train(was_training)
    return "".join(text.alphabet[code] for code in codes[8:].tolist())


def _python_reference() -> tuple[str, Tensor]:
    """The language reference that comes with Python for `help()`, as printable ASCII.

    The words differ between versions of Python. The alphabet, and so a model's size, does not.
    """
    from pydoc_data.topics import topics

    alphabet = "\n" + "".join(map(chr, range(32, 127)))
    place = {character: place for place, character in enumerate(alphabet)}
    lines = (" ".join(line.split()) for name in sorted(topics) for line in topics[name].split("\n"))
    # Topics repeat each other, which would leak the held-out tenth into training.
    text = "\n".join(dict.fromkeys(lines))
    return alphabet, torch.tensor([place[character] for character in text if character in place])


def _windows(codes: Tensor, starts: Tensor, context: int) -> tuple[Tensor, Tensor]:
    windows = codes[starts[:, None] + torch.arange(context + 1)]
    return windows[:, :-1], windows[:, 1:]
