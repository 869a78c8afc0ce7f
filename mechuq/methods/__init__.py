"""The registry of methods, and a module for each family of built-in ones. Importing this does not load torch."""
