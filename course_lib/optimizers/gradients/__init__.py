"""The gradients between backward and the step: their hooks, their reduction and their norm."""
