"""Tests publishing, listing and rolling back versions, and how the local server follows them."""

import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from pipeline.tasks.registry import parse_recipe
from roadcraft.errors import UserError
from serving import repository, versions
from serving.card import read_card, write_card
from serving.repository import publish_run, roll_back_model
from serving.server.watcher import ModelWatcher
from tests.support import EXPORTS, ROOT, WINDOWS, copy_steering_export, run_module

TINY_EXPORT = ROOT / "tests/releases/0.2.0/exports/steering/1"
TINY_CARD = read_card(TINY_EXPORT)
WEIGHTS_FILE = "variables/variables.data-00000-of-00001"
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


def publish_model(export_dir, model_id):
    """Publishes TINY_EXPORT with `model_id` as its card's data, which distinguishes it from other copies."""
    card = msgspec.structs.replace(TINY_CARD, data=(model_id,))
    return repository.publish_version(TINY_EXPORT, export_dir / "steering", card)


def read_model_ids(export_dir):
    return [read_card(export).data[0] for export in repository.list_versions(export_dir / "steering").values()]


def roll_back_steering(export_dir):
    restored_version, _ = roll_back_model(export_dir, "steering")
    return restored_version


def corrupt_weights(export):
    path = export / WEIGHTS_FILE
    path.write_bytes(bytes(path.stat().st_size))


def run_listing(export_dir, capsys, as_json=False):
    capsys.readouterr()
    versions.main(versions.VersionsConfig(export_dir=str(export_dir), json=as_json))
    output = capsys.readouterr().out
    return json.loads(output) if as_json else " ".join(output.split())  # This undoes the line wrapping.


def list_current_versions(export_dir, capsys):
    return [entry["version"] for entry in run_listing(export_dir, capsys, as_json=True) if entry["live"]]


def start_watcher(export_dir):
    watcher = ModelWatcher(export_dir)
    watcher.sync_models()
    return watcher


def test_concurrent_publishers_get_distinct_versions(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: publish_model(tmp_path, str(index)), range(8)))
    assert sorted(path.name for path in (tmp_path / "steering").iterdir()) == list("12345678")
    assert len(set(read_model_ids(tmp_path))) == 8


@pytest.mark.skipif(WINDOWS, reason="Windows has no umask or file modes")
def test_version_is_readable_by_other_users_regardless_of_umask(tmp_path):
    original_umask = os.umask(0o077)
    try:
        publish_model(tmp_path / "exports", "a")
    finally:
        os.umask(original_umask)
    for path in tmp_path.rglob("*"):
        required_bits = 0o005 if path.is_dir() else 0o004
        assert path.stat().st_mode & required_bits == required_bits, path


def test_interrupted_publish_leaves_no_version(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        assert repository.list_versions(tmp_path / "steering") == {}
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_model(tmp_path, "a")
    assert list((tmp_path / "steering").iterdir()) == []


def test_publish_run_accepts_only_a_finished_valid_run(tmp_path):
    export_dir = tmp_path / "exports"
    run_directory = tmp_path / "run"
    with pytest.raises(UserError, match="holds no model"):
        publish_run(export_dir, run_directory)
    export = shutil.copytree(TINY_EXPORT, run_directory / "export")
    for _ in range(2):
        assert publish_run(export_dir, run_directory) == export_dir / "steering/1"
    (export / WEIGHTS_FILE).unlink()
    with pytest.raises(UserError, match=f"{WEIGHTS_FILE} is missing"):
        publish_run(export_dir, run_directory)
    write_card(export, msgspec.structs.replace(TINY_CARD, verdict=None))
    with pytest.raises(UserError, match="interrupted"):
        publish_run(export_dir, export)


def test_car_model_that_release_0_2_0_stored_as_steering_is_published_as_car(tmp_path):
    version = shutil.copytree(TINY_EXPORT, tmp_path / "steering/3")
    stored_card = json.loads((version / "card.json").read_text()) | {"on_board": True, "restored_from": 2}
    (version / "card.json").write_text(json.dumps(stored_card))
    assert publish_run(tmp_path, version) == tmp_path / "car/1"
    assert read_card(tmp_path / "car/1").restored_from is None


def test_run_is_published_under_its_model_name(tmp_path):
    export = copy_steering_export(tmp_path / "run/export", requested_name="jungle")
    assert publish_run(tmp_path / "exports", export.parent) == tmp_path / "exports/jungle/1"


@pytest.mark.parametrize("model_name", ["../car", "a/b", "a\\b", ".car", "car.", "my car", "car\n", "wägen", "a" * 65])
def test_model_name_that_is_not_a_portable_directory_name_is_rejected(tmp_path, model_name):
    with pytest.raises(UserError, match="--model_name takes"):
        repository.validate_model_name(tmp_path, model_name, "steering")


@pytest.mark.parametrize(
    ("model_name", "task"),
    [("signs", "steering"), ("car", "signs"), ("rover", "signs"), ("Rover", "steering"), ("Car", "steering")],
)
def test_model_name_of_another_model_is_rejected(tmp_path, model_name, task):
    copy_steering_export(tmp_path / "rover/1")
    repository.validate_model_name(tmp_path, "rover", "steering")
    with pytest.raises(UserError, match="give another --model_name"):
        repository.validate_model_name(tmp_path, model_name, task)


@pytest.mark.slow
def test_repeated_rollbacks_restore_earlier_versions_and_delete_nothing(tmp_path):
    for model_id in "abc":
        publish_model(tmp_path, model_id)
    assert roll_back_steering(tmp_path) == 2
    assert roll_back_steering(tmp_path) == 1
    with pytest.raises(UserError, match="no earlier version"):
        roll_back_steering(tmp_path)
    roll_back_model(tmp_path, "steering/3")
    assert read_model_ids(tmp_path) == list("abcbac")
    listing = run_module("serving.versions", f"--export_dir={tmp_path}").stdout
    assert "steering/6 (live), a copy of 3" in listing
    assert "Interventions" in listing


@pytest.mark.parametrize(
    ("actions", "expected_model_ids"),
    [
        ("a b rollback c rollback", "abaca"),
        ("a b c rollback d rollback rollback", "abcbdba"),
        ("a b c 1 3 rollback", "abcaca"),
        ("a b c 2 rollback", "abcba"),
    ],
)
def test_rollback_restores_the_previous_model_and_never_a_rejected_one(tmp_path, actions, expected_model_ids):
    for action in actions.split():
        if action == "rollback":
            roll_back_steering(tmp_path)
        elif action.isdecimal():
            roll_back_model(tmp_path, f"steering/{action}")
        else:
            publish_model(tmp_path, action)
    assert read_model_ids(tmp_path) == list(expected_model_ids)


def test_rollback_skips_a_rejected_model_after_the_copy_is_deleted(tmp_path):
    for model_id in "ab":
        publish_model(tmp_path, model_id)
    roll_back_steering(tmp_path)
    publish_model(tmp_path, "c")
    shutil.rmtree(tmp_path / "steering/3")
    assert roll_back_steering(tmp_path) == 1


def test_rollback_infers_the_history_of_cards_that_store_none(tmp_path):
    for version, restored_from in enumerate([None, None, 1, None], start=1):
        copy_steering_export(tmp_path / "steering" / str(version), restored_from=restored_from)
    assert roll_back_steering(tmp_path) == 1


def test_rollback_skips_a_rejected_model_after_the_original_is_deleted(tmp_path):
    for model_id in "ab":
        publish_model(tmp_path, model_id)
    roll_back_steering(tmp_path)
    shutil.rmtree(tmp_path / "steering/1")
    with pytest.raises(UserError, match="no earlier version"):
        roll_back_steering(tmp_path)
    publish_model(tmp_path, "c")
    assert roll_back_steering(tmp_path) == 3


@pytest.mark.parametrize("filename", ["saved_model.pb", "variables/variables.index", WEIGHTS_FILE, WARMUP_FILE])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.999])
def test_truncation_is_detected_without_checksums(tmp_path, filename, kept_fraction):
    export = shutil.copytree(ROOT / "tests/releases/0.1.0/exports/signs/1", tmp_path / "1")
    assert repository.find_export_corruption(export) is None
    content = (export / filename).read_bytes()
    (export / filename).write_bytes(content[: int(kept_fraction * len(content))])
    corruption = repository.find_export_corruption(export)
    if filename == WARMUP_FILE and kept_fraction == 0:
        assert corruption is None  # A server does not require warmup requests.
    else:
        assert corruption.startswith(filename)


def test_corrupt_version_is_never_current_resolved_or_restored(tmp_path, capsys):
    publish_model(tmp_path, "a")
    corrupt_weights(publish_model(tmp_path, "b"))
    assert list_current_versions(tmp_path, capsys) == []
    listing = run_listing(tmp_path, capsys)
    assert "(live)" not in listing
    assert f"{WEIGHTS_FILE} has changed" in listing
    with pytest.raises(UserError, match=WEIGHTS_FILE):
        repository.resolve_export(str(tmp_path / "steering"))
    with pytest.raises(UserError, match=WEIGHTS_FILE):
        roll_back_model(tmp_path, "steering/2")
    publish_model(tmp_path, "c")
    assert roll_back_steering(tmp_path) == 1
    assert WEIGHTS_FILE in capsys.readouterr().out


def test_json_listing_has_an_empty_damage_string_for_a_valid_version(tmp_path, capsys):
    publish_model(tmp_path, "a")
    corrupt_weights(publish_model(tmp_path, "b"))
    entries = run_listing(tmp_path, capsys, as_json=True)
    assert [entry["damage"] for entry in entries] == ["", f"{WEIGHTS_FILE} has changed since it was exported"]


@pytest.mark.parametrize(
    "card_text",
    [
        "",
        "{",
        "[]",
        "null",
        "{}",
        '{"format": "2"}',
        '{"format": 2}',
        '{"format": 1, "task": "a", "crop_rows": [1, 2]}',
        '{"format": 2, "task": "a", "data": 3}',
        '{"format": 2, "task": "a", "restored_from": []}',
        '{"format": 2, "task": "a", "task": "../a"}',
    ],
)
def test_version_with_an_invalid_card_is_reported_and_stays_current(tmp_path, capsys, card_text):
    publish_model(tmp_path, "a")
    (publish_model(tmp_path, "b") / "card.json").write_text(card_text)
    assert list_current_versions(tmp_path, capsys) == [2]
    assert "no readable card.json" in run_listing(tmp_path, capsys)
    assert roll_back_steering(tmp_path) == 1


@pytest.mark.parametrize("model_name", ["steering", "signs", "scenes"])
def test_shipped_export_has_a_valid_recipe_warmup_requests_and_no_xla(model_name, tmp_path):
    export = EXPORTS / model_name / "1"
    flagfile = tmp_path / "card.flags"
    flagfile.write_text("\n".join(read_card(export).flags))
    # The base model of a fine-tuned export is not shipped.
    assert parse_recipe([f"--flagfile={flagfile}", "--init_from="]).run.task == model_name
    assert (export / WARMUP_FILE).stat().st_size > 0
    assert b"_XlaMustCompile" not in (export / "saved_model.pb").read_bytes()


def test_shipped_steering_export_is_under_two_megabytes():
    assert sum(path.stat().st_size for path in (EXPORTS / "steering/1").rglob("*")) < 2 * 10**6


@pytest.mark.slow
def test_watcher_keeps_its_loaded_version_and_tries_no_other_if_the_latest_is_corrupt(tmp_path, capsys):
    publish_model(tmp_path, "a")
    running_watcher = start_watcher(tmp_path)
    shutil.rmtree(publish_model(tmp_path, "b") / "variables")
    running_watcher.sync_models()
    assert list(running_watcher.servables) == [("steering", 1)]
    assert list(running_watcher.load_errors) == [("steering", 2)]

    restarted_watcher = start_watcher(tmp_path)
    assert restarted_watcher.servables == {}
    assert "variables.index is missing" in " ".join(capsys.readouterr().out.split())
    roll_back_steering(tmp_path)
    restarted_watcher.sync_models()
    assert list(restarted_watcher.servables) == [("steering", 3)]
    assert restarted_watcher.load_errors == {}


@pytest.mark.slow
def test_watcher_unloads_a_deleted_model(tmp_path):
    publish_model(tmp_path, "a")
    watcher = start_watcher(tmp_path)
    assert list(watcher.servables) == [("steering", 1)]
    shutil.rmtree(tmp_path / "steering")
    watcher.sync_models()
    assert watcher.servables == {}


@pytest.mark.slow
def test_watcher_frees_the_graph_of_a_replaced_version(tmp_path):
    publish_model(tmp_path, "a")
    watcher = start_watcher(tmp_path)
    graph_reference = weakref.ref(watcher.servables["steering", 1].model._session.graph)
    publish_model(tmp_path, "b")
    watcher.sync_models()
    assert list(watcher.servables) == [("steering", 2)]
    assert graph_reference() is None
