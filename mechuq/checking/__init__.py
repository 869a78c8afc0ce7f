"""What people pass to `check`."""
