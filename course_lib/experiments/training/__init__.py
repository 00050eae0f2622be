"""The training loops, the record of a run, and the settings of each method."""
