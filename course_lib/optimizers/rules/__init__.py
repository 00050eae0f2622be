"""Rules: how an owner updates its pieces. Read `rule.py` first."""

__all__: list[str] = []
