"""Diagnostics about data sets and models, and the record of a data set's invalid images."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from roadcraft.errors import UserError

MAX_INVALID_FRACTION = 0.05
_MAX_LISTED_ITEMS = 5


class Diagnostic(NamedTuple):
    """A problem in a data set or a model.

    Attributes:
        what: A sentence that describes the problem.
        advice: A sentence that tells the user how to fix it, or how it was handled.
        files: Every file that was skipped for this reason; `what` may name only the first few.
    """

    what: str
    advice: str
    files: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.what} {self.advice}"


def format_truncated_list(items: Iterable[object], separator: str = ", ", max_count: int = _MAX_LISTED_ITEMS) -> str:
    """Joins the first `max_count` of `items` with `separator`, followed by the count of omitted items."""
    all_items = list(items)
    parts = [str(item) for item in all_items[:max_count]]
    if len(all_items) > max_count:
        parts.append(f"and {len(all_items) - max_count:,} more")
    return separator.join(parts)


def pluralize(count: int, noun: str) -> str:
    """Returns `count` followed by `noun`, with an "s" appended unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


@dataclass
class InvalidImages:
    """The images of a data set that are missing or cannot be decoded.

    Attributes:
        image_count: The total number of images, valid or not.
        causes: Maps the name of each invalid image to its error message.
        hint: A probable common cause, if one is known.
    """

    image_count: int = 0
    causes: dict[str, str] = field(default_factory=dict)
    hint: str | None = None

    @property
    def is_within_limit(self) -> bool:
        """Whether at most `MAX_INVALID_FRACTION` of the images are invalid."""
        return len(self.causes) <= MAX_INVALID_FRACTION * self.image_count

    @property
    def is_all_invalid(self) -> bool:
        """Whether the data set has no valid image."""
        return len(self.causes) >= self.image_count

    def format_summary(self) -> str:
        """Returns a sentence, without a final period, that counts the invalid images and names the first few."""
        examples = [f"{name}: {cause}" for name, cause in list(self.causes.items())[:_MAX_LISTED_ITEMS]]
        omitted_count = len(self.causes) - _MAX_LISTED_ITEMS
        if omitted_count > 0:
            examples.append(f"and {omitted_count:,} more, which `describe --json` names")
        summary = f"{len(self.causes):,} of {self.image_count:,} images cannot be used ({'; '.join(examples)})"
        return f"{summary}. {self.hint}" if self.hint else summary

    def get_diagnostics(self) -> list[Diagnostic]:
        """Returns one diagnostic for all invalid images, or an empty list if there are none."""
        if not self.causes:
            return []
        outcome = "They are left out." if self.is_within_limit else f"Training stops above {MAX_INVALID_FRACTION:.0%}."
        return [Diagnostic(f"{self.format_summary()}.", f"{outcome} Copy them again from their source.")]

    def validate_limit(self) -> None:
        """Raises `UserError` if more than `MAX_INVALID_FRACTION` of the images are invalid."""
        if not self.is_within_limit:
            raise UserError(f"{self.format_summary()}. The limit is {MAX_INVALID_FRACTION:.0%}")
