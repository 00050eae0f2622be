"""Layouts: which rank owns which piece of which parameter. Read `layout.py` first."""
