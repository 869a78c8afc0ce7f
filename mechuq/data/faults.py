"""Rows that cannot be read. Each keeps its place and gets its error, unless most rows are bad."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mechuq.data.example import Example, text_key
from mechuq.errors import MechuqError

KEPT_CHARACTERS = 200


@dataclass(frozen=True)
class BadRecord:
    """A line or record that could not be read: why, the text to know it by, and its id if it has one."""

    error: str
    text: str
    id: str = ""

    def as_example(self, dataset: str, label_rule: str) -> Example:
        """An example that holds the error, and is small enough to store."""
        return Example(
            id=_storable(self.id) or text_key(self.text),
            question=_storable(self.text) or "(empty)",
            dataset=dataset,
            label_rule=label_rule,
            error=_storable(self.error, 5 * KEPT_CHARACTERS),
        )


def report_errors(examples: Sequence[Example]) -> None:
    """Refuse data of which more than half is bad, and warn of fewer bad rows."""
    errors = [example.error for example in examples if example.error]
    if 2 * len(errors) > len(examples):
        count = f" In all, {len(errors)} of the {len(examples)} rows are bad." if len(errors) > 1 else ""
        raise MechuqError(errors[0] + count)
    if errors:
        message = f"{len(errors)} of the {len(examples)} rows cannot be read, and will be skipped. {errors[0]}"
        warnings.warn(message, stacklevel=4)


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Say where a fault is, and turn a reader's stumble on a malformed record into a message."""
    try:
        yield
    except MechuqError as error:
        raise MechuqError(f"{subject} {error}.") from error
    except KeyError as error:
        raise MechuqError(f"{subject} lacks the field {error}.") from error
    except (AttributeError, IndexError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise MechuqError(f"{subject} is malformed ({error}).") from error


def _storable(text: str, most: int = KEPT_CHARACTERS) -> str:
    return text[:most].encode(errors="replace").decode().strip()
