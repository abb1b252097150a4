import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tasks.steering.data.columns import SIMULATOR_COLUMNS
from pipeline.tasks.steering.data.table import read_log
from roadcraft.errors import UserError

IMAGES = "IMG/center_1.jpg,IMG/left_1.jpg,IMG/right_1.jpg"


def parse_text(text, encoding="utf-8"):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "driving_log.csv")
        path.write_bytes(text.encode(encoding))
        return read_log(path)


def parse_numbers(text):
    return [row[2:6] for row in parse_text(text).rows]


def make_decimal_strategy(minimum, maximum):
    return st.integers(minimum * 10**5, maximum * 10**5).map(lambda value: value / 10**5)


ROWS = st.lists(
    st.tuples(
        make_decimal_strategy(-1, 1),
        make_decimal_strategy(0, 1),
        make_decimal_strategy(0, 1),
        make_decimal_strategy(0, 31),
    ),
    min_size=1,
    max_size=6,
)
DIRECTORIES = st.sampled_from(["IMG/", "", "C:\\Users\\Zoë, B\\run; 1.2\\IMG\\", "/home/数据/IMG/", "./IMG/"])


@pytest.mark.slow
@given(
    rows=ROWS,
    directory=DIRECTORIES,
    style=st.sampled_from([(",", "."), (", ", "."), (", ", ","), (";", ","), (";", "."), ("\t", ","), (" ", ".")]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    header_count=st.integers(0, 2),
    caption=st.sampled_from(["", "Lake track, lap 2"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_format_variants_give_same_values(rows, directory, style, ending, header_count, caption, encoding):
    separator, decimal_mark = style
    row_lines = []
    for index, row in enumerate(rows):
        image_cells = [f"{directory}{camera}_{index}.jpg" for camera in SIMULATOR_COLUMNS[:3]]
        number_cells = [f"{value:.7G}".replace(".", decimal_mark) for value in row]
        row_lines.append(separator.join([*image_cells, *number_cells]))
    lines = [caption, *row_lines]
    if separator != " ":
        header = separator.join(SIMULATOR_COLUMNS).title()
        # The second header follows the first row, as in concatenated logs.
        for line_index in (1, 3)[:header_count]:
            lines.insert(line_index, header)
    log = parse_text(ending.join(lines) + ending, encoding)
    assert [row[2:6] for row in log.rows] == rows
    assert log.rows[0].images[1].endswith("left_0.jpg")


def read_with_bare_decimal_commas(row):
    try:
        return parse_numbers(",".join([IMAGES, *(f"{value:.7G}".replace(".", ",") for value in row)]) + "\n")
    except UserError as error:
        return "ambiguous" if "ambiguous" in str(error) else error


def test_bare_decimal_commas_are_parsed_when_car_is_moving():
    moving_rows = itertools.product([0, -0.0617599, 0.25, 1], [0, 0.9855326, 1], [0], [9.87654, 22.14829, 30.1839])
    assert [row for row in moving_rows if read_with_bare_decimal_commas(row) != [row]] == []


@pytest.mark.slow
@given(ROWS)
def test_bare_decimal_commas_are_parsed_correctly_or_rejected(rows):
    for row in rows:
        assert read_with_bare_decimal_commas(row) in ([row], "ambiguous")


@pytest.mark.slow
@given(st.lists(st.sampled_from([*',;\t" \n0123.-e', ".jpg", "center", "steering"]) | st.text()).map("".join))
def test_arbitrary_text_gives_valid_rows_or_user_error(text):
    try:
        assert all(-1 <= row.steering <= 1 for row in parse_text(f"a.jpg{text}").rows)
    except UserError as error:
        assert str(error).startswith("line")  # noqa: PT017


def test_value_ranges_disambiguate_decimal_commas():
    assert parse_numbers(f"{IMAGES},-0,25,0,9855326,0,30,1839\n") == [(-0.25, 0.9855326, 0, 30.1839)]


def test_ambiguous_row_is_rejected_with_line_number():
    with pytest.raises(UserError, match=r"line 2: .*ambiguous"):
        parse_text(f"{IMAGES},0,0,0,20\n{IMAGES},0,1,0,0,5\n")


def test_quoted_decimal_commas_are_parsed():
    assert parse_numbers(f'{IMAGES},"0,1",1,0,"30,5"\n') == [(0.1, 1, 0, 30.5)]


def test_header_determines_column_order():
    text = ",speed,Steering Angle,brake,throttle,centre,note\n0,30,-0.5,0,1,a.jpg,fine\n"
    assert parse_text(text).rows[0][1:6] == (("a.jpg", "", ""), -0.5, 1, 0, 30)


def test_single_side_camera_keeps_its_column():
    assert parse_text("center_1.jpg,,right_1.jpg,0,0,0,1\n").rows[0].images == ("center_1.jpg", "", "right_1.jpg")


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ("12.5,1,0,30", "degrees"),
        ("nan,1,0,30", "not a number"),
        (",1,0,30", "not a number"),
        ("0.1,1,0", "7 columns"),
        ("0.1,1,0,30.5,7", "7 columns"),
    ],
)
def test_invalid_row_is_rejected_with_cause(tail, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        parse_text(f"{IMAGES},{tail}\n")


def test_truncated_last_row_is_reported():
    log = parse_text(f"{IMAGES},0.1,1,0,30\n{IMAGES},0.")
    assert len(log.rows) == 1
    assert "line 2, which may have been cut off" in log.diagnostics[0].what


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_non_ascii_directory_name_is_decoded(encoding):
    paths = [rf"C:\Users\Jürgen Müller\Übungsfahrt\IMG\center_{index}.jpg" for index in range(20)]
    log = parse_text("".join(f"{path},,,0.1,1,0,30\n" for path in paths), encoding)
    assert [row.images[0] for row in log.rows] == paths
