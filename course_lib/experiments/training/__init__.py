"""The training loops, the record of a run, and the settings of each method."""

__all__: list[str] = []
