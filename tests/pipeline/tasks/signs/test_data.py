"""Reading the published layouts of GTSRB and label tables, and splitting off the validation set."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from pipeline.data import gtsrb
from pipeline.data.diagnostics import InvalidImages
from pipeline.tasks.signs.data.dataset import ClassificationDataset, UntrainableReason, read_signs
from pipeline.tasks.signs.data.label_table import read_label_table
from roadcraft.errors import UserError
from tests.support import MARKUP, write_signs

OFFICIAL_HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n"


def write_official_layout(root):
    """Writes two classes in the layout of the official GTSRB download, and returns `root`."""
    training_directory = write_signs(
        root / "GTSRB/Final_Training/Images", ["00000", "00014"], 6, "{track:05}_{number:05}.ppm"
    )
    for directory in training_directory.iterdir():
        rows = [f"{path.name};1;1;0;0;1;1;{int(directory.name)}\n" for path in sorted(directory.iterdir())]
        (directory / f"GT-{directory.name}.csv").write_text(OFFICIAL_HEADER + "".join(rows))
    test_directory = root / "GTSRB/Final_Test/Images"
    test_directory.mkdir(parents=True)
    for index in range(2):
        Image.new("RGB", (30, 30)).save(test_directory / f"{index:05}.ppm")
    (test_directory / "GT-final_test.test.csv").write_text(
        OFFICIAL_HEADER.replace(";ClassId", "") + "00000.ppm;1;1;0;0;1;1\n"
    )
    (root / "GT-final_test.csv").write_text(OFFICIAL_HEADER + "00000.ppm;1;1;0;0;1;1;14\n00001.ppm;1;1;0;0;1;1;0\n")
    return root


@pytest.mark.parametrize("zipped", [False, True])
def test_reads_official_layout(tmp_path, zipped):
    root = write_official_layout(tmp_path / "data")
    source = shutil.make_archive(tmp_path / "all", "zip", root) if zipped else str(root)
    train = read_signs([source], ["train"])
    test = read_signs([source], ["test"], gtsrb.CLASS_NAMES)
    assert train.labels.tolist() == [0] * 6 + [14] * 6
    assert train.class_names[14] == "Stop"
    assert len(np.unique(train.tracks)) == 6
    assert test.labels.tolist() == [14, 0]


def test_missing_image_is_not_resolved_to_same_name_in_another_class(tmp_path):
    write_signs(tmp_path, ["cat", "dog"], 2)
    (tmp_path / "labels.csv").write_text("path,label\ncat/0.png,cat\ncat/1.png,cat\ndog/1.png,dog\n")
    (tmp_path / "cat/1.png").unlink()
    assert read_signs([str(tmp_path)], ["train"]).invalid_images.causes == {"cat/1.png": "missing"}


@pytest.mark.slow
def test_reads_kaggle_layout(shared):
    train = read_signs([str(shared / "gtsrb-sample")], ["train"])
    test = read_signs([str(shared / "gtsrb-sample")], ["test"])
    assert len(train) == 43 * 24
    assert len(np.unique(train.tracks)) == 43 * 3
    assert len(test) == 43 * 5
    assert train.class_names == tuple(read_label_table(shared / "signnames.csv").class_names.values())


def test_reads_one_directory_per_class(shapes):
    dataset = read_signs([str(shapes)], ["train"])
    assert dataset.class_names == (MARKUP, "circle", "square")
    assert dataset.counts().tolist() == [14] * 3


def test_custom_numeric_classes_do_not_get_gtsrb_names(tmp_path):
    assert read_signs([str(write_signs(tmp_path, ["2", "10"], 2))], ["train"]).class_names == ("2", "10")


def test_validation_set_has_complete_tracks_of_every_class(tmp_path):
    dataset = read_signs([str(write_official_layout(tmp_path))], ["train"])
    validation_mask = dataset.make_validation_mask(0.2)
    assert set(dataset.labels[validation_mask]) == {0, 14}
    assert not set(dataset.tracks[validation_mask]) & set(dataset.tracks[~validation_mask])


def make_dataset(track_sizes_by_class):
    """Returns a data set without image content, given the number of frames in each track of each class."""
    track_sizes = np.concatenate(track_sizes_by_class)
    labels = np.repeat(np.arange(len(track_sizes_by_class)), [sum(sizes) for sizes in track_sizes_by_class])
    return ClassificationDataset(
        class_names=tuple(map(str, range(len(track_sizes_by_class)))),
        names=np.full(len(labels), "", object),
        images=np.full(len(labels), b"", object),
        labels=labels,
        tracks=np.repeat(np.arange(len(track_sizes)), track_sizes),
        in_validation_split=np.zeros(len(labels), bool),
        split="train",
        invalid_images=InvalidImages(),
    )


@pytest.mark.slow
@given(
    track_sizes_by_class=st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=80), min_size=2, max_size=8).filter(
        lambda classes: any(len(track_sizes) > 1 for track_sizes in classes)
    ),
    validation_fraction=st.floats(0.01, 0.5),
)
# Enough tracks that the fraction is applied as given, beside classes of one, two and three tracks.
@example(track_sizes_by_class=[[2] * 120, [30], [1, 1], [5, 1, 9]], validation_fraction=0.5)
def test_splits_are_disjoint_by_track_and_every_class_has_training_images(track_sizes_by_class, validation_fraction):
    dataset = make_dataset(track_sizes_by_class)
    validation_mask = dataset.make_validation_mask(validation_fraction)
    assert validation_mask.any()
    assert set(dataset.tracks[validation_mask]).isdisjoint(dataset.tracks[~validation_mask])
    assert dataset.select_rows(~validation_mask).counts().all()


@pytest.mark.parametrize(
    ("track_sizes_by_class", "expected"),
    [
        ([[1, 1]], UntrainableReason.SINGLE_CLASS),
        ([[30], [30]], UntrainableReason.NO_VALIDATION_TRACKS),
        ([[1, 1], [1]], None),
    ],
)
def test_training_requires_two_classes_and_one_class_with_two_tracks(track_sizes_by_class, expected):
    assert make_dataset(track_sizes_by_class).find_untrainable_reason() is expected


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_reads_udacity_pickles(tmp_path, protocol):
    images = np.random.default_rng(0).integers(0, 255, (134, 32, 32, 3), np.uint8)
    for name, start, count in (("train.p", 0, 86), ("valid.p", 86, 43), ("test.p", 129, 5)):
        content = {"features": images[start:][:count], "labels": np.arange(count, dtype=np.uint8) % 43}
        (tmp_path / name).write_bytes(pickle.dumps(content, protocol))
    dataset = read_signs([str(tmp_path)], ["train"])
    assert len(dataset) == 129
    assert dataset.make_validation_mask(0.1).sum() == 43
    assert dataset.class_names == gtsrb.CLASS_NAMES
    (tmp_path / "1.png").write_bytes(dataset.images[1])
    assert (np.asarray(Image.open(tmp_path / "1.png")) == images[1]).all()


def test_pickle_cannot_execute_code(tmp_path):
    marker = tmp_path / "ran"

    class FileCreatingPayload:
        def __reduce__(self):
            return open, (str(marker), "w")

    (tmp_path / "train.p").write_bytes(pickle.dumps({"features": FileCreatingPayload(), "labels": [0]}))
    with pytest.raises(UserError, match="only arrays of numbers"):
        read_signs([str(tmp_path)], ["train"])
    assert not marker.exists()


def test_error_for_empty_data_flag_names_download_command():
    with pytest.raises(UserError, match=r"pipeline\.fetch gtsrb"):
        read_signs([], ["train"])


@given(
    classes=st.lists(st.integers(0, 42), min_size=1, max_size=5),
    separator=st.sampled_from([",", ";", "\t", ", "]),
    id_format=st.sampled_from(["{}", "{:05}", "{}.0", '"{}"']),
    header=st.sampled_from(["ClassId|Path", "classid|PATH", "Signs, 2024\nClassId|Path", ""]),
    repeats_header=st.booleans(),
    line_ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_reads_label_table_in_any_csv_dialect(
    tmp_path_factory, classes, separator, id_format, header, repeats_header, line_ending, encoding
):
    rows = [f"{id_format.format(label)}|Train/{index}.png" for index, label in enumerate(classes)]
    repeated_header = header.splitlines()[-1:] if repeats_header else []
    lines = [header, rows[0], *repeated_header, *rows[1:]]
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    path.write_bytes(line_ending.join(lines).replace("|", separator).encode(encoding))
    expected = [(f"Train/{index}.png", str(label), None) for index, label in enumerate(classes)]
    assert read_label_table(path).rows == expected


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Straße für Räder", "cp1252"),
        ("Arrêt", "cp1252"),
        ("Уступи дорогу", "cp1251"),
        ("Dej přednost v jízdě", "cp1250"),
        ("Ustąp pierwszeństwa", "cp1250"),
        ("停车让行", "gbk"),
        ("禁止進入", "big5"),
        ("停车让行", "utf-8"),
        ("Über", "utf-16"),
    ],
)
def test_reads_class_names_in_any_encoding(tmp_path, name, encoding):
    (tmp_path / "signnames.csv").write_text(f"ClassId;SignName\n0;Stop\n1;{name}\n", encoding)
    assert read_label_table(tmp_path / "signnames.csv").class_names == {"0": "Stop", "1": name}


def test_spreadsheet_error_in_unused_column_does_not_drop_row(tmp_path):
    (tmp_path / "Test.csv").write_text("Width,ClassId,Path\n# by hand\n#DIV/0!,3,a.png\n")
    assert read_label_table(tmp_path / "Test.csv").rows == [("a.png", "3", None)]


def test_subdirectories_of_class_directory_belong_to_that_class(tmp_path):
    write_signs(tmp_path, ["train/stop/day", "train/stop/night", "train/go", "test/go", "loose"], 2)
    dataset = read_signs([str(tmp_path)], ["train"])
    assert dataset.class_names == ("go", "stop")
    assert dataset.counts().tolist() == [2, 4]
