"""What `python -m course_lib demo` runs, and how it is judged."""

__all__: list[str] = []
