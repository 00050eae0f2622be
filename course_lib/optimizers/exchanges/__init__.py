"""Exchanges: what the ranks send one another, and when. Read `exchange.py` first."""
