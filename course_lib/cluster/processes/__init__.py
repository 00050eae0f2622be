"""The ranks as processes: starting and stopping them, and carrying calls, results and output."""

__all__: list[str] = []
