"""The gradients, from backward to the step.

There is one rule: after a backward outside `no_sync()`, `.grad` is the gradient that the step will
use. Nothing of a gradient is kept where `.grad` does not lead to it, so whatever a loop does to
`.grad`, such as clipping it or setting it to None, is done to the whole gradient.

`reducer.py` says when things are sent, and `rank.py` what one rank does then. `held.py` and
`sharded.py` are a `.grad` of which a rank has only pieces.
"""
