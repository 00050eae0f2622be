"""What an optimizer refuses, and why: each module finds one kind of mistake."""
