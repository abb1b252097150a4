import locale
from dataclasses import dataclass

import pytest

from roadcraft.errors import UserError
from roadcraft.flags import format_arguments, option, parse_flags, repeated, serialize_flags


@dataclass(frozen=True)
class ExampleConfig:
    data: str = option("", "")
    epochs: int = option(1, "")


@pytest.fixture(autouse=True)
def flagfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "my.flags"


def parse_flagfile(flagfile, content):
    flagfile.write_bytes(content)
    return parse_flags(ExampleConfig(), ["--flagfile", flagfile.name])


@pytest.mark.parametrize("first_line", ["", "# mine\r\n", "  // mine\r\n\r\n"])
@pytest.mark.parametrize(
    ("byte_order_mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be"), ("", "system")],
)
@pytest.mark.parametrize(("code_page", "name"), [("cp1252", "Zoë"), ("cp1251", "Даша"), ("cp936", "数据")])
def test_flagfile_is_parsed_identically_in_every_encoding(
    flagfile, monkeypatch, first_line, byte_order_mark, encoding, code_page, name
):
    monkeypatch.setattr(locale, "getencoding", lambda: code_page)
    text = f"{byte_order_mark}{first_line}--data=C:\\Users\\{name}\\my laps \r\n--epochs=3\r\n"
    content = text.encode(code_page if encoding == "system" else encoding)
    assert parse_flagfile(flagfile, content) == ExampleConfig(f"C:\\Users\\{name}\\my laps", 3)


@pytest.mark.parametrize("content", [b"", "".encode("utf-8-sig"), "\r\n".encode("utf-16")])
def test_empty_flagfile_changes_nothing(flagfile, content):
    assert parse_flagfile(flagfile, content) == ExampleConfig()


def test_included_flagfile_is_expanded_in_place(flagfile, tmp_path):
    (tmp_path / "bäse.flags").write_text("--data=é\n--epochs=5", "utf-16")
    assert parse_flagfile(flagfile, "--data=first\n--flagfile=bäse.flags\n--epochs=7".encode()) == ExampleConfig("é", 7)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"--epochs=3\n" + "--data=laps\r\n".encode("utf-16-le"), "not text in one encoding"),
        (b"--flagfile=./my.flags", "includes itself"),
        (b"--flagfile=none.flags", "cannot read the flagfile none.flags"),
        (b"--flagfile", "requires a path"),
        (b'"--data=a', "not a valid JSON string"),
    ],
)
def test_invalid_flagfile_is_rejected_with_cause(flagfile, content, cause):
    with pytest.raises(UserError, match=cause):
        parse_flagfile(flagfile, content)


@dataclass(frozen=True)
class PathsConfig:
    run_dir: str = option("", "")
    data: tuple[str, ...] = option((), "")
    stage: tuple[str, ...] = repeated("")


@pytest.mark.parametrize("name", ["a\n--run_dir=b", "a\r\nb", "a\x85\u2028b", "Stra\udcdfe", 'a,"\nb', r"C:\new"])
def test_any_path_survives_arguments_and_flagfile(flagfile, name):
    expected = PathsConfig(f"{name} ", (name, "other"), (name, name))
    arguments = [*format_arguments(run_dir=expected.run_dir, data=expected.data), *[f"--stage={name}"] * 2]
    flagfile.write_text("\n".join(serialize_flags(parse_flags(PathsConfig(), arguments))), "utf-8")
    assert parse_flags(PathsConfig(), [f"--flagfile={flagfile}"]) == expected


def test_list_item_may_have_an_unquoted_line_break():
    assert parse_flags(PathsConfig(), ["--data=a\nb,c"]).data == ("a\nb", "c")
