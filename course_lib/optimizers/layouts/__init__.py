"""Layouts: which rank owns which piece of which parameter. Read `layout.py` first."""

__all__: list[str] = []
