"""Explain a hang or a mismatch: each rank records its calls, and the driver compares them."""
