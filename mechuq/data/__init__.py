"""Questions to put to a model: reading them from files, tables and the hub, and sampling them."""

from mechuq.data.example import Example, Examples, choose_shots, sample_order, seed_for
from mechuq.data.reading import read_examples, read_responses
from mechuq.data.rows import lone_example, lone_response

__all__ = [
    "Example",
    "Examples",
    "choose_shots",
    "lone_example",
    "lone_response",
    "read_examples",
    "read_responses",
    "sample_order",
    "seed_for",
]
