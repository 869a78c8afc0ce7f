"""The registry, the `Case` that a method is given, and the built-in methods. Importing it does not load torch."""
