"""What an optimizer refuses, and why: each module finds one kind of mistake."""

__all__: list[str] = []
