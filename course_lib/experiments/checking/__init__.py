"""Checks that two results agree, and that replicas have stayed the same."""

__all__: list[str] = []
