"""Prompts, tokens with their offsets, and the rules that end an answer. Nothing here runs a model."""
