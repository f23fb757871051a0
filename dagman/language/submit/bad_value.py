"""The error for a value in a description, raised before it is known where that was written."""

from dagman.common.problems import InvalidInput, Place, Problem
from dagman.language.submit.syntax import COMMENT_HINT, has_comment


class BadValue(Exception):
    """A text cannot be used. Whoever knows where it was written calls `at`."""

    def __init__(self, message: str, hint: str, *, without_value: str = "") -> None:
        """A message that quotes the text needs a second wording, `without_value`."""
        super().__init__(message)
        self.message, self.hint, self.without_value = message, hint, without_value or message

    @classmethod
    def quoting(cls, text: str, fault: str, hint: str) -> "BadValue":
        return cls(f'"{text[:60]}" {fault}', hint, without_value=f"the value {fault}")

    def about(self, subject: str) -> "BadValue":
        return BadValue(
            f"{subject}: {self.message}", self.hint, without_value=f"{subject}: {self.without_value}"
        )

    def expanded_from(self, written: str | None) -> "BadValue":
        """A value is quoted only if it stands in the file. One that came from a variable may be a secret."""
        return BadValue(self.without_value, self.hint) if written is None or "$" in written else self

    def at(self, place: Place) -> InvalidInput:
        hint = f"{self.hint} {COMMENT_HINT}" if has_comment(place.text) else self.hint
        return InvalidInput(Problem(self.message, place, hint))
