"""The rivals of DUD and FLUE, a family to a file. `mechuq.methods` makes methods of them."""
