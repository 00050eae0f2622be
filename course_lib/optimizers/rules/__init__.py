"""Rules: how an owner updates its pieces. Read `rule.py` first."""
