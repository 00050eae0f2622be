"""What `python -m course_lib demo` runs, and how it is judged."""
