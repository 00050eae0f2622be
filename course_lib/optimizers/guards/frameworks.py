"""Warn when a training framework steps an optimizer whose gradients it cannot clip.

Frameworks clip through `.grad`, and Hugging Face's Trainer does so by default. At ZeRO's stage 2
every `.grad` is None, so nothing is clipped, and no hook can see the attempt. What we can see is
who calls `step()`.
"""

import inspect
import sys
import traceback
import warnings

_NAMES = {
    "accelerate": "Accelerate (or Hugging Face's Trainer)",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
}


def any_framework_is_imported() -> bool:
    return any(package in sys.modules for package in _NAMES)


def warn_if_a_framework_is_calling() -> None:
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    if caller := next((package for package in packages if package in _NAMES), None):
        warnings.warn(
            f"{_NAMES[caller]} clips gradients through .grad, which is None at ZeRO's stage 2, so "
            "any clipping that you have asked of it does nothing. Use stage=1, or call this "
            "optimizer's own clip_grad_norm_().",
            RuntimeWarning,
            stacklevel=2,
        )
