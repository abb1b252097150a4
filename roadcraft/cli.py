"""The entry point that all commands share: flag parsing, logging, output escaping and exit statuses."""

import atexit
import copy
import errno
import gc
import io
import logging
import os
import re
import shlex
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from roadcraft.errors import UserError
from roadcraft.flags import ConfigT, format_flag_help, parse_flags
from roadcraft.imports import PACKAGE_NAMES
from roadcraft.signals import catch_stop_signals, get_interrupted_exit_status, propagate_interrupt

TERMINAL_WIDTH = 100

_HELP_FLAGS = {"-h", "--help", "--helpshort", "--helpfull"}
# Terminal control characters, line and paragraph separators, and bidirectional overrides. Tabs are allowed.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# With a carriage return at the start of a write, a progress bar or a status line redraws itself.
_CONTROL_CHARACTER_EXCEPT_LINE_BREAK = re.compile(rf"(?!\A\r|\n){_CONTROL_CHARACTER.pattern}")
# On Windows, writing to a closed pipe fails with EINVAL.
_CLOSED_PIPE_ERRNOS = (errno.EPIPE, errno.EINVAL) if os.name == "nt" else (errno.EPIPE,)
# TensorFlow allocates a million objects. At the default threshold, garbage collection adds a second to its import.
GC_THRESHOLD = 100_000

# The standard streams whose reader has exited, as `head` does.
_closed_streams: list[Any] = []


def escape_control_characters(text: str) -> str:
    """Replaces control characters in `text`, except line breaks, with JSON escapes."""
    return _CONTROL_CHARACTER_EXCEPT_LINE_BREAK.sub(_escape_match, text)


def escape_line(value: object) -> str:
    """Returns `value` as one line. A file name or a class name in it may contain a line break, which is escaped."""
    return _CONTROL_CHARACTER.sub(_escape_match, str(value))


def _escape_match(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def wrap_text(text: object, prefix: str = "", indent: str = "  ") -> str:
    """Escapes `text` and wraps it at `TERMINAL_WIDTH`. A path, or a command in backticks, is never split.

    Args:
        text: One paragraph.
        prefix: Precedes the first line.
        indent: Precedes the other lines.
    """
    # No NUL remains after escaping, so it can stand for a space at which a line must not break.
    protected_text = re.sub("`[^`]*`", lambda match: match[0].replace(" ", "\0"), escape_line(text))
    wrapper = textwrap.TextWrapper(TERMINAL_WIDTH, prefix, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(protected_text).replace("\0", " ")


def format_bullet_list(items: Iterable[object]) -> str:
    """Returns `items` as a wrapped list for the terminal."""
    return "\n".join(wrap_text(item, "- ") for item in items)


def print_lines(*lines: object, file: Any = None) -> None:
    """Prints each of `lines` as exactly one line, on `file` or stdout, and flushes it."""
    print(*map(escape_line, lines), sep="\n", file=file, flush=True)


def is_stdout_closed() -> bool:
    """Returns whether stdout is a pipe whose reader has exited. A command that only prints can then stop."""
    return sys.stdout in _closed_streams


class _ConsoleHandler(logging.Handler):
    """Looks up the stream for each record, because notebooks and tests replace `sys.stdout`.

    A message may have several lines, but an argument that is a string, a path or an exception stays on one.
    """

    min_stderr_level = logging.ERROR

    def emit(self, record: logging.LogRecord) -> None:
        record = copy.copy(record)
        if isinstance(record.args, tuple):
            record.args = tuple(
                escape_line(value) if isinstance(value, str | os.PathLike | Exception) else value
                for value in record.args
            )
        stream = sys.stderr if record.levelno >= self.min_stderr_level else sys.stdout
        print(record.getMessage(), file=stream, flush=True)


def configure_logging() -> None:
    """Prints the packages' log records: errors on stderr, the rest on stdout. Existing handlers take precedence."""
    for package_name in PACKAGE_NAMES:
        logger = logging.getLogger(package_name)
        if not logger.handlers:
            logger.addHandler(_ConsoleHandler())
            logger.setLevel(logger.level or logging.INFO)
            logger.propagate = False


@contextmanager
def _guard_stream(stream: Any) -> Iterator[None]:
    """Escapes control characters written to `stream`, and discards its output once it is a closed pipe."""
    if stream is None:  # It was closed when the process started.
        yield
        return
    if isinstance(stream, io.TextIOWrapper):
        # The terminal's encoding may be unable to represent a file name.
        stream.reconfigure(errors="backslashreplace")
    original_write = stream.write
    original_flush = stream.flush

    def call_ignoring_closed_pipe(method: Callable[..., Any], *arguments: str) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            if error.errno not in _CLOSED_PIPE_ERRNOS:
                raise
        _closed_streams.append(stream)
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
        return method(*arguments)

    stream.write = lambda text: call_ignoring_closed_pipe(original_write, escape_control_characters(text))
    stream.flush = lambda: call_ignoring_closed_pipe(original_flush)
    try:
        yield
    finally:
        # On Windows, tqdm's colorama writes an escape sequence of its own at exit. `flush` stays wrapped, because
        # Python calls it at exit.
        stream.write = original_write


def run_command(
    main: Callable[[ConfigT], int | None],
    defaults: ConfigT | Callable[[Sequence[str]], ConfigT],
    extra_help_configs: Sequence[Any] = (),
) -> NoReturn:
    """Parses `sys.argv`, calls `main` and exits. A UserError, an OSError or a stop signal is reported in one line.

    Args:
        main: Takes the parsed config and returns the exit status. Its module's docstring heads the --help text.
        defaults: The default config or, if the defaults depend on the arguments, a function that parses them.
        extra_help_configs: Further configs whose flags --help lists.
    """
    arguments = [argument for argument in sys.argv[1:] if argument not in _HELP_FLAGS]
    catch_stop_signals()
    configure_logging()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Skips the final collection, which is as slow.
    with _guard_stream(sys.stdout), _guard_stream(sys.stderr):
        try:
            config = defaults(arguments) if callable(defaults) else parse_flags(defaults, arguments)
            if _HELP_FLAGS & set(sys.argv):
                summary = sys.modules[main.__module__].__doc__ or ""
                print(summary.strip(), format_flag_help(config, *extra_help_configs), sep="\n")
                sys.exit(0)
            # With --json, stdout is for JSON only.
            _ConsoleHandler.min_stderr_level = logging.NOTSET if getattr(config, "json", False) else logging.ERROR
            with propagate_interrupt():
                sys.exit(main(config))
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            sys.exit(get_interrupted_exit_status())
        except (UserError, OSError) as error:
            print_lines(f"error: {error}", file=sys.stderr)
        except Exception:
            # Printed here, while the streams still escape control characters.
            traceback.print_exc()
        finally:
            _ConsoleHandler.min_stderr_level = logging.ERROR
    sys.exit(1)


def format_command(module: str, *arguments: object) -> str:
    """Returns the command line `python -m MODULE ARGUMENTS...`, quoted for this operating system's shells."""
    quote = _quote_for_windows if os.name == "nt" else shlex.quote
    return escape_line(" ".join(["python -m", module, *(quote(str(argument)) for argument in arguments)]))


def _quote_for_windows(argument: str) -> str:
    """Uses double quotes, which cmd, PowerShell and Git Bash all accept and no Windows path contains."""
    if re.fullmatch(r"[\w=:./-]+", argument):
        return argument
    # A backslash before the closing quote would escape it.
    return '"' + re.sub(r"(\\+)$", r"\1\1", argument) + '"'
