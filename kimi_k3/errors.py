"""The one exception that users are meant to meet."""

from kimi_k3.text.escapes import escaped


class K3Error(Exception):
    """A fault in the input, the files or the machine. Its message names the cause and the cure."""

    def __str__(self) -> str:
        """It quotes names and files, and is printed by whoever catches it, or in a traceback."""
        return escaped(super().__str__())


class TooLong(K3Error):
    """A context past a limit."""


class ComputedWrongly(K3Error):
    """A NaN, or an unsound result of a user's function, in one sequence. The others of its pass go on."""


class FieldError(K3Error):
    """A fault in one field of a request."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field


class ConstraintError(K3Error):
    """A reply that cannot be held to its schema."""


def in_brief(error: Exception) -> str:
    """What a user's function raised, to quote within a sentence."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.'):.200}"


class NotFinite(K3Error):
    """A metric or a gradient that is NaN or infinite."""
