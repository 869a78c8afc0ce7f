"""The rivals of DUD and FLUE, a family to a file. `mechuq.runs.methods` makes methods of them."""
