"""Parsing and serializing recipes, and the values that are derived from them."""

import contextlib
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model.networks import NETWORKS, NetworkConfig, build_builtin_network
from pipeline.recipe import NetworkName
from pipeline.tasks.registry import TASKS, parse_recipe
from roadcraft.errors import UserError
from roadcraft.flags import list_flags, parse_flags, replace_flags
from tests.support import ROOT

FLAGFILES = sorted([*ROOT.glob("*.flags"), *ROOT.glob("recipes/*.flags")])
STEERING_FLAGFILE = ROOT / "steer.flags"
STAGED_FLAGFILE = ROOT / "recipes/a-staged-clahe.flags"
# Characters and tokens that have a meaning to CSV, flagfiles or shells.
SPECIAL_TOKENS = [",", '"', "'", " ", "\t", "=", "#", "//", "\\", "--", "--flagfile=", "~", "%", "$", "é", "道"]


def parse_arguments(*arguments):
    return parse_recipe(arguments)


def make_text_strategy():
    """Returns a strategy for strings. A flagfile has no escapes for line breaks or surrounding whitespace."""
    characters = st.characters(exclude_categories=["Cc", "Cs", "Zl", "Zp"])
    return st.lists(st.sampled_from(SPECIAL_TOKENS) | characters, max_size=6).map("".join).map(str.strip)


def make_value_strategy(value_type, metadata):
    """Returns a strategy for a flag's values, from its field's type and bounds."""
    arguments = typing.get_args(value_type)
    if typing.get_origin(value_type) is typing.Literal:
        return st.sampled_from(arguments)
    if typing.get_origin(value_type) is tuple:
        items = make_value_strategy(arguments[0], metadata)
        if arguments[-1] is Ellipsis:
            return st.lists(items.filter(lambda item: item != ""), max_size=3).map(tuple)
        return st.tuples(*[items] * len(arguments))
    if type(None) in arguments:
        return st.none() | make_value_strategy(arguments[0], metadata)
    if value_type is bool:
        return st.booleans()
    if value_type is int:
        return st.integers(metadata["low"], metadata["high"])
    if value_type is float:
        return st.floats(metadata["low"], metadata["high"], allow_nan=False, allow_infinity=False)
    return make_text_strategy()


@st.composite
def generate_recipe(draw):
    """Generates a recipe of any task with arbitrary values for any subset of its flags."""
    recipe = TASKS[draw(st.sampled_from(list(TASKS)))].make_blank_recipe()
    strategies = {flag.name: make_value_strategy(flag.field.type, flag.field.metadata) for flag in list_flags(recipe)}
    del strategies["task"]
    strategies["network"] = st.sampled_from(list(NETWORKS)) | make_text_strategy().map("{}.py:build".format)
    for name, value in draw(st.fixed_dictionaries({}, optional=strategies)).items():
        with contextlib.suppress(UserError):  # A section may reject a value that is within its flag's bounds.
            recipe = replace_flags(recipe, **{name: value})
    return replace_flags(recipe, base="none")


@pytest.mark.slow
@settings(max_examples=60)
@given(generate_recipe())
def test_any_recipe_survives_a_flagfile_round_trip(tmp_path_factory, recipe):
    flagfile = tmp_path_factory.getbasetemp() / "round_trip.flags"
    flagfile.write_text("\n".join(recipe.serialize_flags()), "utf-8")
    assert parse_flags(TASKS[recipe.run.task].make_blank_recipe(), [f"--flagfile={flagfile}"]) == recipe


@pytest.mark.parametrize("flagfile", FLAGFILES, ids=lambda path: path.name)
def test_shipped_recipe_survives_a_flagfile_round_trip(flagfile, tmp_path):
    recipe = parse_arguments(f"--flagfile={flagfile}", '--data="laps, wet",b c')
    saved_flagfile = tmp_path / "recipe.flags"
    saved_flagfile.write_text("\n".join(recipe.serialize_flags()))
    assert parse_arguments(f"--flagfile={saved_flagfile}") == recipe


def test_data_argument_overrides_the_flagfile_in_any_order():
    assert parse_arguments(f"--flagfile={STEERING_FLAGFILE}", "--data=a,b").run.data == ("a", "b")
    assert parse_arguments("--data=a,b", f"--flagfile={STEERING_FLAGFILE}").run.data == ("a", "b")
    assert parse_arguments("--data", "a", "--flagfile", str(STEERING_FLAGFILE)).run.data == ("a",)


@pytest.mark.parametrize("task", TASKS)
def test_task_gets_its_default_recipe_without_a_flagfile(task):
    assert replace_flags(parse_arguments(f"--task={task}"), base="none") == TASKS[task].load_default_recipe()


def test_flagfile_may_have_a_byte_order_mark_and_crlf(tmp_path):
    flagfile = tmp_path / "windows.flags"
    flagfile.write_bytes("\ufeff# mine\r\n--epochs=3 \r\n\r\n--noflip\r\n".encode())
    recipe = parse_arguments(f"--flagfile={flagfile}")
    assert recipe.optimization.epochs == 3
    assert recipe.geometric.flip is False


def get_stage_values(*arguments):
    """Returns --scaling, --clahe and --rotation for each epoch of the staged recipe."""
    stages = parse_arguments(*arguments, f"--flagfile={STAGED_FLAGFILE}").get_epoch_recipes()
    return [(stage.model.scaling, stage.photometric.clahe, stage.geometric.rotation) for stage in stages]


def test_each_epoch_gets_the_flags_of_its_stage():
    assert get_stage_values() == [("dataset", 0, 0)] * 2 + [("none", 1, 10)] * 7 + [("none", 1, 0)] * 7


def test_run_of_one_epoch_gets_the_last_stage():
    assert get_stage_values("--epochs=1") == [("none", 1, 0)]


def test_stage_argument_replaces_the_stages_of_the_flagfile():
    assert get_stage_values("--stage=--clahe=0.5") == [("none", 0.5, 0)] * 16


def test_stage_cannot_change_the_network():
    with pytest.raises(UserError, match="--network cannot differ"):
        parse_arguments("--stage=--network=nvidia").get_epoch_recipes()


@pytest.mark.parametrize(
    ("task", "flag"), [("signs", "--yaw=0.1"), ("signs", "--noside_cameras"), ("steering", "--label_smoothing=0")]
)
def test_flag_of_another_task_is_rejected_as_an_argument_and_ignored_in_a_flagfile(task, flag, tmp_path):
    with pytest.raises(UserError, match="is only for --task="):
        parse_arguments(f"--task={task}", flag)
    flagfile = tmp_path / "saved.flags"
    flagfile.write_text(f"--task={task}\n{flag}\n")
    assert parse_arguments(f"--flagfile={flagfile}") == parse_arguments(f"--task={task}")


@pytest.mark.parametrize(
    "flag",
    ["--epochs=0", "--clahe=2", "--learning_rate=nan", "--widths=a", "--input_size=9", "--task=cats", "--nope", "x"],
)
def test_invalid_flag_is_rejected_by_name(flag):
    with pytest.raises(UserError, match=flag.strip("-").split("=")[0]):
        parse_arguments(flag)


@pytest.mark.parametrize(
    ("flagfile", "flags", "expected"),
    [
        ("steer.flags", [], True),
        ("car.flags", [], True),
        ("signs.flags", [], False),
        ("scenes.flags", [], False),
        ("recipes/steer-all-tracks.flags", [], True),
        ("recipes/signs-best.flags", [], False),
        ("steer.flags", [f"--init_from={ROOT / 'exports/steering'}"], True),
        ("steer.flags", ["--input_size=160,320"], False),
        ("steer.flags", ["--network=model.py:build"], False),
        ("recipes/c-signs-six-convolutions.flags", [], False),
    ],
)
def test_ops_are_small_only_for_a_small_network_of_known_size(flagfile, flags, expected):
    assert parse_arguments(f"--flagfile={ROOT / flagfile}", *flags).has_small_ops == expected


def test_nvidia_network_has_its_published_parameter_count():
    assert build_builtin_network(NetworkConfig("nvidia", (66, 200, 3), 1)).count_params() == 252_219


def test_network_flag_lists_every_builtin_network():
    assert set(typing.get_args(NetworkName)) == set(NETWORKS)
