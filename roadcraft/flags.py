"""Command-line flags, declared as the fields of frozen dataclasses (configs) and parsed by absl.

A field declared with `option` or `repeated` is a flag, and one declared with `section` is a nested config. Flagfiles
have absl's format but are read here, because absl assumes that every file is in the system's code page. A line
may also be a JSON string, for an argument that a plain line cannot hold, such as one with a line break.
"""

import csv
import dataclasses
import io
import json
import locale
import math
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from absl import flags

from roadcraft.errors import UserError
from roadcraft.filesystem import decode_text

ConfigT = TypeVar("ConfigT")

_FLAGFILE_ARGUMENT = re.compile(r"--?flagfile(?:=(?P<path>.*))?")
# A line break, a byte of a file name that is not UTF-8, or trailing whitespace.
_NOT_PLAIN_LINE = re.compile(r"[\n-\r\x1c-\x1e\x85\u2028\u2029\ud800-\udfff]|\s\Z")
_DEFAULT_SECTION_TITLE = "Flags"


def option(default: Any, help: str, *, low: float | None = 0, high: float | None = None, **metadata: object) -> Any:
    """Declares a dataclass field that is a flag. The field's annotation determines the flag's type.

    Args:
        default: The default value.
        help: The flag's description in --help.
        low: The inclusive lower bound of a numeric flag, or None for no bound.
        high: The inclusive upper bound of a numeric flag, or None for no bound.
        **metadata: Stored in the field's metadata, for callers of `list_flags`. `flag_name=NAME` gives the flag a
            name other than its field's.
    """
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, **metadata})


def repeated(help: str) -> Any:
    """Declares a string flag that may be given several times. Its value is a tuple."""
    return option((), help, repeated=True)


def positional() -> Any:
    """Declares the field that receives the positional arguments, as a tuple."""
    return dataclasses.field(default=(), metadata={"positional": True})


def section(config_class: Any, title: str) -> Any:
    """Declares a nested config of type `config_class`, whose flags --help lists under `title`."""
    return dataclasses.field(default=config_class(), metadata={"title": title})


class Flag(NamedTuple):
    """A flag's dataclass field, its value in one config, and the title of its section in --help."""

    field: dataclasses.Field[Any]
    value: Any
    title: str

    @property
    def name(self) -> str:
        """The name on the command line, without dashes."""
        return _get_flag_name(self.field)


def _get_flag_name(field: dataclasses.Field[Any]) -> str:
    return field.metadata.get("flag_name", field.name)


def list_flags(config: Any, title: str = _DEFAULT_SECTION_TITLE) -> Iterator[Flag]:
    """Yields the flags of `config` and its sections in declaration order. `title` is for those in no section."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if "help" in field.metadata:
            yield Flag(field, value, title)
        elif dataclasses.is_dataclass(value):
            yield from list_flags(value, field.metadata.get("title", title))


def get_flag_values(config: Any) -> dict[str, Any]:
    """Returns the value of every flag in `config` and its sections, by flag name."""
    return {flag.name: flag.value for flag in list_flags(config)}


def replace_flags(config: ConfigT, **changes: Any) -> ConfigT:
    """Returns a copy of `config` with `changes` applied by flag name, in whichever section each flag is."""
    if unknown_names := changes.keys() - get_flag_values(config).keys():
        raise TypeError(f"{type(config).__name__} has no flag {unknown_names.pop()}")
    return _replace_fields(config, changes)


def _replace_fields(config: Any, changes: Mapping[str, Any]) -> Any:
    new_values = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            new_values[field.name] = _replace_fields(value, changes)
        elif _get_flag_name(field) in changes:
            new_values[field.name] = changes[_get_flag_name(field)]
    return dataclasses.replace(config, **new_values)


def split_flagfile_arguments(
    arguments: Sequence[str], including_files: Sequence[Path] = ()
) -> tuple[list[str], list[str]]:
    """Expands each --flagfile in `arguments`, recursively.

    Args:
        arguments: Command-line arguments.
        including_files: The chain of flagfiles that `arguments` came from, to detect a cycle.

    Returns:
        The arguments read from flagfiles, and the remaining arguments, which override them.
    """
    flagfile_arguments: list[str] = []
    overrides: list[str] = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        match = _FLAGFILE_ARGUMENT.fullmatch(argument)
        if not match:
            overrides.append(argument)
            continue
        path = next(remaining_arguments, None) if match["path"] is None else match["path"].strip()
        if path is None:
            raise UserError("--flagfile requires a path")
        if path:
            flagfile_arguments += _read_flagfile(Path(path).expanduser(), including_files)
    return flagfile_arguments, overrides


def _read_flagfile(path: Path, including_files: Sequence[Path]) -> list[str]:
    if path in including_files:
        raise UserError(f"the flagfile {path} includes itself")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the flagfile {path}: {error.strerror}") from None
    # Notepad and PowerShell save UTF-8, UTF-16 with a byte order mark, or the system's code page.
    text = decode_text(content, likely_encodings=[locale.getencoding(), "cp1252"])
    if "\0" in text:
        raise UserError(f"the flagfile {path} is not text in one encoding (PowerShell's >> adds UTF-16 to any file)")
    arguments = []
    for line in map(str.strip, re.split("[\r\n]", text)):
        if line and not line.startswith(("#", "//")):
            included_arguments, line_arguments = split_flagfile_arguments(
                [_unquote_line(line, path)], [*including_files, path]
            )
            arguments += included_arguments + line_arguments
    return arguments


def _unquote_line(line: str, path: Path) -> str:
    try:
        return json.loads(line) if line.startswith('"') else line
    except ValueError as error:
        raise UserError(f"the line {line} of the flagfile {path} is not a valid JSON string: {error}") from None


def _quote_line(argument: str) -> str:
    return json.dumps(argument) if _NOT_PLAIN_LINE.search(argument) else argument


class _ListParser(flags.ListParser):
    """Accepts an item with an unquoted line break, which absl rejects, because a path may have one."""

    def parse(self, argument: str | list[str]) -> list[str]:
        if isinstance(argument, str) and '"' not in argument:
            return flags.BaseListParser.parse(self, argument)
        return super().parse(argument)


def _define_flag(flag: Flag, flag_values: flags.FlagValues) -> None:
    field_type = flag.field.type
    metadata = flag.field.metadata
    help_text = metadata["help"]
    bounds = (metadata["low"], metadata["high"])
    # absl groups its help text by module name.
    registry: dict[str, Any] = {"flag_values": flag_values, "module_name": flag.title}
    if "repeated" in metadata:
        flags.DEFINE_multi_string(flag.name, flag.value, help_text, **registry)
    elif typing.get_origin(field_type) is typing.Literal:
        flags.DEFINE_enum(flag.name, flag.value, typing.get_args(field_type), help_text, **registry)
    elif typing.get_origin(field_type) is tuple:
        default = [str(item) for item in flag.value]
        flags.DEFINE(_ListParser(), flag.name, default, help_text, serializer=flags.CsvListSerializer(","), **registry)
    elif field_type is bool:
        flags.DEFINE_bool(flag.name, flag.value, help_text, **registry)
    elif field_type in (int, int | None):
        flags.DEFINE_integer(flag.name, flag.value, help_text, *bounds, **registry)
    elif field_type in (float, float | None):
        flags.DEFINE_float(flag.name, flag.value, help_text, *bounds, **registry)
        # NaN passes any bounds check.
        flags.register_validator(flag.name, lambda value: math.isfinite(value or 0), "it must be finite", flag_values)
    else:
        flags.DEFINE_string(flag.name, flag.value, help_text, **registry)


def _define_flags(*configs: Any) -> flags.FlagValues:
    """Defines an absl flag for each flag of `configs`. Of two flags with the same name, the first is used."""
    flag_values = flags.FlagValues()
    for config in configs:
        for flag in list_flags(config):
            if flag.name not in flag_values:
                _define_flag(flag, flag_values)
    return flag_values


def _convert_parsed_value(flag: Flag, value: Any) -> Any:
    """Converts absl's list of strings to a tuple of the field's item type. Other values are returned unchanged."""
    if not isinstance(value, list):
        return value
    if typing.get_args(flag.field.type)[0] is str:
        return tuple(value)
    parser = flags.IntegerParser(flag.field.metadata["low"], flag.field.metadata["high"])
    try:
        return tuple(map(parser.parse, value))
    except ValueError as error:
        raise UserError(f"--{flag.name} takes integers; got {','.join(value)} ({error})") from None


def _apply_arguments(
    config: Any, arguments: Sequence[str], ignored_configs: Sequence[Any]
) -> tuple[Any, list[str], set[str]]:
    """Returns the updated `config`, the positional arguments, and the names of all flags present in `arguments`."""
    flag_values = _define_flags(config, *ignored_configs)
    try:
        positional_arguments = flag_values(["", *arguments])[1:]
    except flags.Error as error:
        raise UserError(f"{error} (--help lists the flags)") from None
    changes = {flag.name: _convert_parsed_value(flag, flag_values[flag.name].value) for flag in list_flags(config)}
    present_names = {name for name in flag_values if flag_values[name].present}
    return _replace_fields(config, changes), positional_arguments, present_names


def parse_known_flags(defaults: ConfigT, arguments: Sequence[str], ignored_configs: Sequence[Any]) -> ConfigT:
    """Returns `defaults` updated from `arguments`, skipping positional arguments and flags of `ignored_configs`."""
    flagfile_arguments, overrides = split_flagfile_arguments(arguments)
    config, _, _ = _apply_arguments(defaults, flagfile_arguments + overrides, ignored_configs)
    return config


def parse_flags(
    defaults: ConfigT, arguments: Sequence[str], inapplicable_configs: Mapping[str, Any] | None = None
) -> ConfigT:
    """Returns `defaults` updated by each --flagfile in `arguments` and then by the other flags, wherever they stand.

    Args:
        defaults: The config that provides the flags and their default values.
        arguments: Command-line arguments, without the program's name.
        inapplicable_configs: Configs that do not apply, keyed by when they would, such as "--task=signs". Their
            flags are ignored in a flagfile and rejected on the command line.

    Raises:
        UserError: If a flag, a value or a flagfile is invalid.
    """
    inapplicable_configs = inapplicable_configs or {}
    ignored_configs = list(inapplicable_configs.values())
    flagfile_arguments, overrides = split_flagfile_arguments(arguments)
    # Two passes, so that a repeated flag on the command line replaces the flagfile's values.
    config, flagfile_positionals, _ = _apply_arguments(defaults, flagfile_arguments, ignored_configs)
    config, override_positionals, override_names = _apply_arguments(config, overrides, ignored_configs)

    unknown_names = override_names - get_flag_values(config).keys()
    for condition, other_config in inapplicable_configs.items():
        if rejected_names := unknown_names & get_flag_values(other_config).keys():
            raise UserError(f"--{min(rejected_names)} is only for {condition}")

    positionals = tuple(flagfile_positionals + override_positionals)
    positional_fields = [field.name for field in dataclasses.fields(config) if "positional" in field.metadata]
    if positionals and not positional_fields:
        raise UserError(f"unexpected argument {positionals[0]!r}; flags are written --name=value")
    return dataclasses.replace(config, **dict.fromkeys(positional_fields, positionals))


def serialize_flags(config: Any) -> list[str]:
    """Returns the lines of a flagfile from which `parse_flags` restores `config`."""
    flag_values = _define_flags(config)
    arguments = []
    for flag in list_flags(config):
        if "repeated" in flag.field.metadata:
            arguments += [f"--{flag.name}={item}" for item in flag.value]
        elif flag.value is not None:
            arguments.append(flag_values[flag.name].serialize())
    return list(map(_quote_line, arguments))


def format_arguments(**values: Any) -> list[str]:
    """Formats Python values as `--name=value` arguments. None is omitted, and list items may contain commas."""
    return [f"--{name}={_format_value(value)}" for name, value in values.items() if value is not None]


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        line = io.StringIO()
        csv.writer(line).writerow(map(_format_value, value))
        return line.getvalue().removesuffix("\r\n")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def format_flag_help(*configs: Any) -> str:
    """Returns the --help text for the flags of `configs`, grouped by section."""
    flag_values = _define_flags(*configs)
    sections = "\n".join(map(flag_values.module_help, flag_values.flags_by_module_dict()))
    return f"{sections}\n\n  --flagfile: A file with one flag per line. Flags on the command line override it."
