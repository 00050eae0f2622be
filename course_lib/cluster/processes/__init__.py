"""The ranks as processes: starting and stopping them, and carrying calls, results and output."""
