"""Reading sign data sets in the directory layouts that users create."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

from pipeline.data import gtsrb
from pipeline.tasks import jobs
from pipeline.tasks.signs.definition import SIGNS
from pipeline.tasks.steering.data.discovery import is_recording
from roadcraft.errors import UserError
from roadcraft.images import load_thumbnail
from serving.signs import find_image_files
from tests.pipeline.data.trees import (
    classes,
    count_classes,
    format_warnings,
    make_image,
    read_test_signs,
    write,
    write_drive,
    write_zip,
)
from tests.support import EXPORTS, encode_image, make_recipe

FLAT_IMAGES = {f"p{n}.png": n for n in range(4)}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["bus", "tram", "train"], {"bus": 2, "train": 2, "tram": 2}),
        (["bus", "train"], {"bus": 2, "train": 2}),
        (["valid", "invalid", "test track"], {"invalid": 2, "test track": 2, "valid": 2}),
        (["train crossing/day", "train crossing/night", "stop/day"], {"stop": 2, "train crossing": 4}),
        (["bus/day", "bus/night", "train/day", "train/night"], {"bus": 4, "train": 4}),
        (["emission test/day", "constraint/day", "stop"], {"constraint": 2, "emission test": 2, "stop": 2}),
        (["train/bus", "train/train", "test/bus", "test/train"], {"bus": 2, "train": 2}),
        (["seg_train/seg_train/a", "seg_train/seg_train/b", "seg_test/a", "seg_pred"], {"a": 2, "b": 2}),
        (["my test project/a", "my test project/b"], {"a": 2, "b": 2}),
        (["IMG/a", "IMG/b"], {"a": 2, "b": 2}),
        (["DATA/a", "DATA/b", "TEST"], {"a": 2, "b": 2}),
        (["myData/a", "myData/b", "screenshots"], {"a": 2, "b": 2}),
        (["a", "b", "test/a"], {"a": 2, "b": 2}),
        (["a/train", "a/test", "b/train", "b/test"], {"a": 2, "b": 2}),
        (["one/train/a", "one/test/a", "two/train/b"], {"a": 2, "b": 2}),
    ],
)
def test_infers_class_directories(tmp_path, directories, expected):
    assert count_classes(read_test_signs(write(tmp_path, classes(*directories)))) == expected
    assert not is_recording(str(tmp_path))


def test_splits_passed_as_separate_sources_keep_their_roles(tmp_path):
    names = ("train", "valid", "test")
    write(tmp_path, classes(*(f"{split}/{name}" for split in names for name in "ab")))
    dataset = read_test_signs(*(tmp_path / name for name in names))
    assert len(dataset) == 8
    assert dataset.in_validation_split.sum() == 4
    assert read_test_signs(tmp_path / "test", splits=["test", "train"]).split == "test"


@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": "path,label,split\np0.png,a,train\np1.png,b,train\np2.png,a,test\np3.png,b,test\n"},
        {"all.csv": "p0.png,a\np1.png,b\np2.png,a\np3.png,b\n", "test.csv": "p2.png,a\np3.png,b\n"},
    ],
)
def test_test_images_in_same_directory_are_excluded_from_training(tmp_path, tables):
    assert read_test_signs(write(tmp_path, FLAT_IMAGES | tables)).names.tolist() == ["p0.png", "p1.png"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file_name,width,height,category", "p{n}.png,30,30,{key}"),
        ("id,filename,category", "{n},p{n}.png,{key}"),
        (",Image,Kind", "{n},p{n}.png,{key}"),
        ("id,label", "p{n},{key}"),
        ("image,angle,class", "p{n}.png,0.5,{key}"),
        ("", "p{n},{key}"),
        ("", "p{n}.png {key}"),
    ],
)
def test_infers_label_table_columns(tmp_path, header, row):
    write(
        tmp_path,
        FLAT_IMAGES | {"labels.csv": "\n".join([header, *(row.format(n=n, key=13 + n % 2) for n in range(4))])},
    )
    assert not is_recording(str(tmp_path))
    assert count_classes(read_test_signs(tmp_path)) == {"13": 2, "14": 2}


def test_reads_table_in_separate_directory(tmp_path):
    write(tmp_path, {"images/p0.png": 0, "images/p1.png": 1, "labels/all.csv": "p0.png,a\np1.png,b\n"})
    assert count_classes(read_test_signs(tmp_path)) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("listed", "existing"),
    [
        (["cat/0.png", "cat/1.png", "dog/0.png"], ["cat/0.png", "cat/1.png"]),
        (["cat/1.png", "dog/0.png"], ["cat/0.png", "cat/1.png"]),
        (["cat/1.png", "dog/0.png"], ["bird/0.png", "cat/1.png"]),
        (["cat/day/1.png", "dog/day/0.png"], ["cat/day/0.png", "cat/day/1.png"]),
        (["cat/1.png", "dog/0.png"], ["train/cat/1.png", "test/cat/1.png", "test/dog/0.png"]),
        (["1.png", "0.png"], ["train/1.png", "test/0.png", "test/1.png"]),
    ],
)
def test_missing_image_is_not_resolved_to_another_file(tmp_path, listed, existing):
    table = "".join(f"{path},{n}\n" for n, path in enumerate(listed))
    write(tmp_path, {path: n for n, path in enumerate(existing)} | {"train.csv": table})
    assert read_test_signs(tmp_path).invalid_images.causes == {listed[-1]: "missing"}


def test_reads_both_archives_with_identical_member_names(tmp_path):
    archives = [write_zip(write(tmp_path / f"day{n}", classes("a", "b", start=10 * n))) for n in range(2)]
    for sources in (archives, [tmp_path]):
        assert count_classes(read_test_signs(*sources)) == {"a": 4, "b": 4}


def test_path_listed_under_two_classes_is_a_track_of_each(tmp_path):
    dataset = read_test_signs(write(tmp_path, FLAT_IMAGES | {"labels.csv": "path,label\np0.png,a\np0.png,b\n"}))
    assert dataset.tracks.tolist() == [0, 1]


def test_duplicate_counts_once_and_is_excluded_from_validation(tmp_path):
    dataset = read_test_signs(write(tmp_path, classes("train/a", "train/b") | {"valid/a/x.png": 0, "valid/b/y.png": 9}))
    assert len(dataset) == 5
    assert dataset.in_validation_split.sum() == 1
    assert "Duplicate images: 1" in format_warnings(dataset)


def test_merges_spellings_of_one_class(tmp_path):
    labels = ["Stop", "stop", "Stop.", "\uff33top", "Arr\u00eat", "Arre\u0302t", "No entry", "no_entry", "-5", "5"]
    table = "".join(f"p{n}.png,{label}\n" for n, label in enumerate(labels))
    dataset = read_test_signs(
        write(tmp_path, {f"p{n}.png": n for n in range(10)} | {"labels.csv": "path,label\n" + table})
    )
    assert count_classes(dataset) == {"Stop": 4, "Arr\u00eat": 2, "No entry": 2, "-5": 1, "5": 1}


def test_classes_with_same_name_keep_their_ids(tmp_path):
    write(tmp_path, classes("0", "1", "2") | {"names.csv": "ClassId,Name\n0,Cycles\n1,Halt\n2,Cycles\n"})
    dataset = read_test_signs(tmp_path)
    assert dataset.class_names == ("Cycles (0)", "Halt", "Cycles (2)")
    assert "share a name" in format_warnings(dataset)
    for model_names in (dataset.class_names, ("Cycles", "Halt", "Cycles")):
        assert read_test_signs(tmp_path, known=model_names).labels.tolist() == [0, 0, 1, 1, 2, 2]


def test_gtsrb_frames_in_renumbered_directories_do_not_get_gtsrb_names(tmp_path):
    write(tmp_path, {f"{speed}/00014_00000_0000{n}.png": speed + n for speed in (10, 20, 30) for n in range(2)})
    assert read_test_signs(tmp_path).class_names == ("10", "20", "30")


@pytest.mark.parametrize("added", ["43", "Tram"])
@pytest.mark.parametrize("has_table", [False, True])
def test_gtsrb_keeps_its_names_when_class_is_added(tmp_path, added, has_table):
    frames = {f"Train/{n}/{n:05}_00000_00000.png": n for n in (1, 14)}
    table = {"Train.csv": "".join(f"{path},{n}\n" for path, n in frames.items())} if has_table else {}
    dataset = read_test_signs(write(tmp_path, frames | table | classes(f"Train/{added}", start=50)))
    assert dataset.class_names == (*gtsrb.CLASS_NAMES, added)
    assert dataset.labels.tolist() == [1, 14, 43, 43]


@pytest.mark.parametrize("model_names", [("10", "20", "30"), ("bar", "circle", "square")])
def test_unknown_numeric_class_is_not_used_as_model_id(tmp_path, model_names):
    with pytest.raises(UserError, match="no class '1'"):
        read_test_signs(write(tmp_path, classes("1", "2")), known=model_names)


def test_numeric_classes_used_as_model_ids_are_reported(tmp_path):
    dataset = read_test_signs(write(tmp_path, classes("14", "17")), known=gtsrb.CLASS_NAMES)
    assert dataset.labels.tolist() == [14, 14, 17, 17]
    assert "14 is Stop" in format_warnings(dataset)


def test_unrelated_pickle_is_skipped_and_reported(tmp_path):
    dataset = read_test_signs(write(tmp_path, classes("a", "b") | {"train_history.p": pickle.dumps({"loss": [0.5]})}))
    assert len(dataset) == 4
    assert "train_history.p" in format_warnings(dataset)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"train.p": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS"),
        ({"13_0.png": 0, "14_1.png": 1}, "not its file name"),
        (FLAT_IMAGES | {"notes.csv": "file,who,when\np0.png,a,b\n"}, "notes.csv"),
        (FLAT_IMAGES | {"labels.csv": "image,label\np0.png,0.25\np1.png,-0.5\n"}, "steering"),
        (FLAT_IMAGES | {"list.csv": "id,filename\n0,p0.png\n1,p1.png\n"}, "list.csv"),
        ({"signs.rar": "Rar!"}, "unpack it"),
    ],
)
def test_error_for_unreadable_dataset_names_cause(tmp_path, contents, cause):
    with pytest.raises(UserError, match=cause) as error:
        read_test_signs(write(tmp_path, contents))
    assert "gtsrb" not in str(error.value)


@pytest.mark.parametrize("contents", [classes("a"), classes("a", "b", count=1), classes("test/a", "test/b")])
def test_describe_reports_dataset_that_training_rejects(tmp_path, contents):
    source = str(write(tmp_path, contents))
    assert SIGNS.describe([source], SIGNS.describe_config).build_page("").verdict.startswith("You cannot train on this")
    with pytest.raises(UserError):
        SIGNS.read_training_data(make_recipe("signs", f"--data={source}"))


def test_driving_recording_is_rejected(tmp_path):
    with pytest.raises(UserError, match="recorded driving"):
        jobs.train(make_recipe("signs", f"--data={write_drive(tmp_path, range(3))}"))


@pytest.mark.slow
def test_evaluation_gives_verdict_only_for_labeled_test_split(tmp_path):
    def evaluate_shipped_model():
        return SIGNS.evaluate([EXPORTS / "signs" / "1"], [str(tmp_path)], SIGNS.evaluate_config)[0]

    write(tmp_path, classes("Train/Stop", "Train/Yield"))
    assert evaluate_shipped_model().verdict.startswith("No score")
    write(tmp_path, {"Test/00000.png": 9})
    with pytest.raises(UserError, match="test images have no labels"):
        evaluate_shipped_model()
    write(tmp_path, {"Test.csv": "ClassId,Path\n14,Test/00000.png\n"})
    summary = evaluate_shipped_model()
    assert summary.verdict.startswith("It classifies")
    assert summary.metrics["images"] == 1


def test_large_dataset_spills_to_disk_with_identical_images(tmp_path, monkeypatch):
    write(tmp_path, classes("a", "b") | {"b/photo.bmp": make_image(9, (900, 600), "BMP")})
    in_memory = read_test_signs(tmp_path)
    monkeypatch.setattr("pipeline.tasks.signs.data.dataset.MAX_BYTES_IN_MEMORY", 3000)
    is_on_disk = read_test_signs(tmp_path)
    assert not in_memory.is_on_disk
    assert is_on_disk.is_on_disk
    assert is_on_disk.images[0] == str(tmp_path / "a/0.png")
    assert [is_on_disk.read_image(index) for index in range(5)] == in_memory.images.tolist()
    assert Image.open(is_on_disk.images[4]).format == "JPEG"


@pytest.mark.parametrize("size", [40, 900])
@pytest.mark.parametrize(("mode", "key"), [("RGB", (0, 0, 0)), ("L", 0), ("P", 0)])
def test_transparent_color_key_becomes_white_at_any_size(size, mode, key):
    loaded = load_thumbnail(encode_image(Image.new(mode, (size, size)), transparency=key))
    assert np.asarray(Image.open(io.BytesIO(loaded)).convert("RGB")).min() == 255


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(write(tmp_path, classes("photos", count=1))))
    assert list(find_image_files(["~/photos"])) == [tmp_path / "photos/0.png"]
