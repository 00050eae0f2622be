"""ZeRO's memory on paper (Rajbhandari et al., 2020): model states only, no activations."""

from course_lib.collectives.chunks import chunk_size

# Bytes for each parameter under Adam. Mixed precision computes in 16 bits, and counts a float32
# master copy of the weights as optimizer state, beside m and v.
_BYTES = {
    "mixed": {"parameters": 2, "gradients": 2, "state": 12},
    "float32": {"parameters": 4, "gradients": 4, "state": 8},
}
_SHARDED_FROM_STAGE = {"state": 1, "gradients": 2, "parameters": 3}


def memory_per_rank(
    parameters: float, world_size: int, stage: int, precision: str = "mixed"
) -> dict[str, int]:
    """One rank's bytes under Adam, as `{"parameters", "gradients", "state"}`.

    Stage 0 is plain data parallel. `precision` is "mixed" or "float32".
    """
    if stage not in (0, 1, 2, 3):
        raise ValueError(f"stage must be 0, 1, 2 or 3, not {stage!r}.")
    if precision not in _BYTES:
        raise ValueError(f'precision must be "mixed" or "float32", not {precision!r}.')
    if parameters < 0:
        raise ValueError(f"parameters must be at least 0, not {parameters}.")
    whole = round(parameters)
    shard = chunk_size(whole, world_size)
    return {
        kind: each * (shard if stage >= _SHARDED_FROM_STAGE[kind] else whole)
        for kind, each in _BYTES[precision].items()
    }
