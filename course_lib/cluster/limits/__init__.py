"""Make a laptop's ranks meet a cluster's problems: a slow link between nodes, and scarce memory."""
