"""The one exception that means "your input is at fault", as opposed to a bug."""

from collections.abc import Collection


class MechuqError(ValueError):
    """Bad input. The message is one sentence that names the cause, and the command line prints it as it is."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of the choices, listing them."""
    if value not in choices:
        raise MechuqError(f"Unknown {what} {value!r}: choose from {', '.join(choices)}.")


def reason(error: Exception) -> str:
    """One line on why an example failed, to store beside it."""
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, MechuqError) else f"{type(error).__name__}: {text}"
