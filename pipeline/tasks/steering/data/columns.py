"""Parses the header of a driving log: the role and the unit of each column."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.data.diagnostics import format_truncated_list
from pipeline.data.tables import TableError, detect_separator, normalize_column_name, split_cells
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH
from pipeline.tasks.steering.data.log import VALUE_RANGES
from roadcraft.recording_writer import CAMERAS

SIMULATOR_COLUMNS = (*CAMERAS, *VALUE_RANGES)
_IMAGE_KEYWORDS = "image|img|picture|photo|frame|file|path"
_IMAGE_QUALIFIERS = f"{_IMAGE_KEYWORDS}|camera|cam|name|array|view|id|rgb|location|index|idx|num(?:ber)?|no|s"
_NUMBER_QUALIFIERS = (
    "user|car|vehicle|current|wheel|pedal|position|in|"
    "val(?:ue)?|amount|measurement|data|input|command|cmd|norm(?:ali[sz]ed)?"
)
# For each role: the keywords, one of which a column name must contain, and the qualifiers that may surround it.
_ROLE_KEYWORDS = {
    "center": ("cent(?:er|re)|front|middle", _IMAGE_QUALIFIERS),
    "left": ("left", _IMAGE_QUALIFIERS),
    "right": ("right", _IMAGE_QUALIFIERS),
    "image": (f"{_IMAGE_KEYWORDS}|name", _IMAGE_QUALIFIERS),
    "steering": ("steer(?:ing)?s?", f"{_NUMBER_QUALIFIERS}|angles?|ang"),
    "angle": ("angles?", _NUMBER_QUALIFIERS),
    "wheel": ("wheel", _NUMBER_QUALIFIERS),
    "throttle": ("thrott?le|throtel|gas|accelerator", _NUMBER_QUALIFIERS),
    "brake": ("brakes?|breaks?|braking|reverse", _NUMBER_QUALIFIERS),
    "speed": ("speed|velocity", _NUMBER_QUALIFIERS),
    # "micro" is not a unit, because DeepPicar's ts_micro holds milliseconds.
    "time": ("time(?:stamp)?|datetime|ts|t|(?:milli)?seconds", "unix|epoch|elapsed|date|utc|in|micro"),
}
_KILOMETERS_PER_MILE = 1.609344
_KILOMETERS_PER_NAUTICAL_MILE = 1.852
# For each role, the factor that converts each unit to mph, seconds or a fraction.
_UNIT_FACTORS = {
    "speed": {
        **dict.fromkeys(("mph", "mih", "milesh", "mileshour", "milesperhour"), 1.0),
        **dict.fromkeys(("kmh", "kph", "kmph", "kmhr", "kmhour", "kmperhour"), 1 / _KILOMETERS_PER_MILE),
        **dict.fromkeys(("ms", "mps", "msec", "meterspersecond", "metrespersecond"), 1 / METERS_PER_SECOND_PER_MPH),
        **dict.fromkeys(("knots", "knot", "kn", "kt", "kts"), _KILOMETERS_PER_NAUTICAL_MILE / _KILOMETERS_PER_MILE),
        "cms": 0.01 / METERS_PER_SECOND_PER_MPH,
        "fts": 0.3048 / METERS_PER_SECOND_PER_MPH,
    },
    "time": {**dict.fromkeys(("s", "sec", "secs"), 1.0), "ms": 1e-3, "millis": 1e-3, "us": 1e-6, "ns": 1e-9},
    **{role: dict.fromkeys(("%", "pct", "percent"), 0.01) for role in ("throttle", "brake")},
    **{role: dict.fromkeys(("deg", "degrees", "rad", "radians"), 1.0) for role in ("steering", "angle", "wheel")},
}
_ROLE_PATTERNS = {
    role: re.compile(f"(?:{qualifiers})*?(?:{keywords})(?:{qualifiers})*?({'|'.join(_UNIT_FACTORS.get(role, ()))})?")
    for role, (keywords, qualifiers) in _ROLE_KEYWORDS.items()
}
_MAX_COLUMN_NAME_LENGTH = 40
_BRACKETED_WORD = re.compile(r"[(\[][^(\[]*?(?:[^\W\d_]|%)")
# Udacity's real-car logs do not state their units.
_REAL_CAR_COLUMN_NAMES = {"frameid", "filename", "angle", "torque", "speed"}
_REAL_CAR_UNITS = {"steering": "radians", "speed": "mps"}
_CLASS_COLUMN_NAMES = {"class", "classid", "label", "category"}


@dataclass(frozen=True)
class LogHeader:
    """The parsed header line of a driving log.

    Attributes:
        separator: The character between cells.
        column_names: The name of each column, as written.
        roles: The role of each column, such as "center" or "steering"; None for a column that is not read.
        units: The unit of each role that has a known one.
    """

    separator: str
    column_names: list[str]
    roles: list[str | None]
    units: dict[str, str]

    @property
    def is_standard(self) -> bool:
        """Whether the roles are exactly the simulator's seven columns."""
        return tuple(self.roles) == SIMULATOR_COLUMNS

    @property
    def has_standard_order(self) -> bool:
        """Whether the columns appear to be the simulator's, with some under unrecognized names."""
        if len(self.roles) != len(SIMULATOR_COLUMNS) or self.is_standard:
            return False
        numeric_roles = self.roles[len(CAMERAS) :]
        is_consistent = all(role in (None, column) for role, column in zip(self.roles, SIMULATOR_COLUMNS, strict=True))
        return is_consistent and (all(numeric_roles) or "steering" not in numeric_roles)

    def get_column_names(self, role: str | None) -> list[str]:
        """Returns the names of the columns that have `role`."""
        return [name for name, column_role in zip(self.column_names, self.roles, strict=True) if column_role == role]

    def get_unit_factor(self, role: str) -> float:
        """Returns the factor that converts the values of `role` to mph, seconds or a fraction."""
        return _UNIT_FACTORS[role][self.units[role]] if role in self.units else 1.0

    def describe_assumptions(self) -> Iterator[tuple[str, str]]:
        """Yields a message and its advice for each unit conversion and each assumption about a column."""
        for role, unit in self.units.items():
            if role == "steering":
                yield f"the steering is in {unit}", "--full_scale (default 1) is read as full lock to the right."
            elif role in VALUE_RANGES and self.get_unit_factor(role) != 1:
                target_unit = "mph" if role == "speed" else "a fraction of 1"
                column_name = self.get_column_names(role)[0]
                yield f"{column_name!r} was converted to {target_unit}", "The file itself is unchanged."
        if set(SIMULATOR_COLUMNS) <= set(self.roles):
            return
        if "speed" in self.roles and "speed" not in self.units:
            yield "the speed was taken to be in mph", "If it is not, name the column speed_kmh or speed_mps."
        steering_name = self.get_column_names("steering")[0]
        if "steering" not in self.units and "steer" not in steering_name.lower():
            yield (
                f"{steering_name!r} was taken for the steering, from -1 (left) to 1 (right)",
                "If it has another range, set --full_scale.",
            )
        if unread_names := [name for name in self.get_column_names(None) if name]:
            yield (
                f"columns that were not read: {format_truncated_list(unread_names)}",
                "Rename any that is a camera, throttle or speed.",
            )

    def validate_columns(self) -> None:
        """Raises `TableError` if two columns have the same one of the simulator's roles, or a speed unit is unknown."""
        for role in SIMULATOR_COLUMNS:
            names = self.get_column_names(role)
            if len(names) > 1:
                raise TableError(f"the header has more than one {role} column ({', '.join(names)}); rename one")
        for name in self.get_column_names("speed"):
            if "speed" not in self.units and _BRACKETED_WORD.search(name):
                raise TableError(
                    f"the unit of the column {name!r} is unknown. Name it speed_mph, speed_kmh or speed_mps, or "
                    "anything without 'speed' to leave it unread"
                )


def parse_header(line: str) -> LogHeader | None:
    """Parses `line` as a header. Returns None unless at least two of its column names are recognized."""
    separator = detect_separator(line)
    column_names = split_cells(line.strip(" "), separator)
    normalized_names = set(map(normalize_column_name, column_names))
    parsed_names = [_parse_column_name(name) for name in column_names]
    roles = [role for role, _ in parsed_names]
    # An angle or wheel column is the steering, unless another column is or the table has class labels.
    for fallback_role in ("angle", "wheel"):
        if "steering" not in roles and _CLASS_COLUMN_NAMES.isdisjoint(normalized_names):
            roles = ["steering" if role == fallback_role else role for role in roles]

    # Space-separated words are more often a caption than a header, so all of them must be recognized.
    min_recognized_count = max(2, len(roles)) if separator == " " else 2
    if len(roles) - roles.count(None) < min_recognized_count:
        return None

    units = dict(_REAL_CAR_UNITS) if normalized_names >= _REAL_CAR_COLUMN_NAMES else {}
    # Iterate in reverse, so that the first column of a role determines its unit.
    for role, (_, unit) in zip(reversed(roles), reversed(parsed_names), strict=True):
        if role and unit:
            units[role] = unit
    return LogHeader(separator, column_names, roles, units)


def _parse_column_name(column_name: str) -> tuple[str | None, str | None]:
    """Returns the role and the unit. The entire name must match: `brightness` is not the right camera."""
    column_name = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]", "u", column_name)
    name_before_brackets = re.sub(r"[(\[].*", "", column_name)
    for name in map(normalize_column_name, (column_name, name_before_brackets)):
        if len(name) > _MAX_COLUMN_NAME_LENGTH:
            continue
        for role, pattern in _ROLE_PATTERNS.items():
            if match := pattern.fullmatch(name):
                return role, match[1] or None
    return None, None
