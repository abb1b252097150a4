"""Shows a count of frames during long work."""

from typing import Any

from tqdm import tqdm

_DELAY_SECONDS = 1


def open_frame_counter(description: str, total: int | None = None) -> "tqdm[Any]":
    """Returns a progress bar on stderr, which appears only on a terminal and after a delay, and is erased on closing.

    Args:
        description: The text before the count.
        total: The expected number of frames, or None if it is unknown.
    """
    bar_format = "{desc}: {n:,} of {total:,} frames {bar} {remaining} left" if total else "{desc}: {n:,} frames"
    return tqdm(desc=description, total=total, bar_format=bar_format, delay=_DELAY_SECONDS, disable=None, leave=False)
