"""Training and measuring the detector that `mechuq.check` ships with."""
