"""The checker, which knows no lesson. The assignments are checked with its parts too."""
