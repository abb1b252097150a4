"""Reading detection data sets, and splitting them for validation."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from pipeline.data import gtsrb
from pipeline.data.diagnostics import InvalidImages
from pipeline.tasks.registry import find_task_for_data
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL, Scene
from pipeline.tasks.scenes.data.dataset import DetectionDataset, UntrainableReason, read_scenes
from pipeline.tasks.scenes.report import summarize_dataset
from roadcraft.boxes import Detections
from roadcraft.errors import UserError
from tests.pipeline.data.trees import write
from tests.scenes import (
    CLASS_NAMES,
    draw_background,
    write_coco_labels,
    write_gtsdb_labels,
    write_scenes,
    write_voc_labels,
    write_yolo_config,
    write_yolo_labels,
)

DOMINANT_GROUP_WARNING = "appear to show one location"


def read_dataset(*paths, split="train"):
    return read_scenes([str(path) for path in paths], [split])


def get_label_rows(dataset):
    return [np.column_stack([scene.labels.boxes, scene.labels.class_ids]).round(3).tolist() for scene in dataset.scenes]


def convert_to_lists(labels):
    return [[list(box) for box in boxes] for boxes in labels.values()]


def format_diagnostics(dataset_or_summary):
    return " ".join(map(str, dataset_or_summary.diagnostics))


def write_darker_copy(path, copy_path, gain=0.8):
    Image.open(path).point(lambda value: gain * value).save(copy_path)


# Each of these writers returns the labels, and the path to give as --data.
def write_gtsdb_dataset(directory):
    labels = write_scenes(directory, 12)
    write_gtsdb_labels(directory, labels)
    return labels, directory


def write_flat_yolo_dataset(directory):
    labels = write_scenes(directory, 12)
    write_yolo_labels(directory, labels)
    (directory / "classes.txt").write_text("\r\n".join(CLASS_NAMES), "utf-8-sig")
    return labels, directory


def write_nested_yolo_dataset(directory):
    labels = write_scenes(directory / "images/train", 12)
    write_yolo_labels(directory / "labels/train", labels)
    write_yolo_config(directory, "train: images/train")
    return labels, directory / "data.yaml"


def write_flat_coco_dataset(directory):
    labels = write_scenes(directory / "train", 12)
    write_coco_labels(directory / "train/_annotations.coco.json", labels)
    return labels, directory


def write_nested_coco_dataset(directory):
    labels = write_scenes(directory / "train2017", 12)
    path = directory / "annotations/instances_train2017.json"
    write_coco_labels(path, labels)
    return labels, path


@pytest.mark.parametrize(
    "write_dataset",
    [
        write_gtsdb_dataset,
        write_flat_yolo_dataset,
        write_nested_yolo_dataset,
        write_flat_coco_dataset,
        write_nested_coco_dataset,
    ],
)
def test_every_format_round_trips_boxes_and_class_names(tmp_path, write_dataset):
    labels, path = write_dataset(tmp_path)
    dataset = read_dataset(path)
    assert get_label_rows(dataset) == convert_to_lists(labels)
    assert dataset.class_names == CLASS_NAMES
    assert dataset.diagnostics == []
    assert find_task_for_data([str(path)]).name == "scenes"


@pytest.mark.parametrize(
    ("image_directory", "label_directory"),
    [("day", "day"), ("JPEGImages", "Annotations"), ("images/train", "xmls/train"), ("photos", "boxes")],
)
def test_voc_round_trips_boxes_and_sorts_class_names(tmp_path, image_directory, label_directory):
    labels = write_scenes(tmp_path / image_directory, 4)
    write_voc_labels(tmp_path / label_directory, labels)
    dataset = read_dataset(tmp_path)
    assert dataset.class_names == tuple(sorted(CLASS_NAMES))
    assert [[[*row[:4], dataset.class_names[int(row[4])]] for row in rows] for rows in get_label_rows(dataset)] == [
        [[*box[:4], CLASS_NAMES[box[4]]] for box in boxes] for boxes in labels.values()
    ]
    assert dataset.diagnostics == []
    assert find_task_for_data([str(tmp_path)]).name == "scenes"


def edit_file(path, old, new, encoding="utf-8"):
    path.write_text(path.read_text("utf-8").replace(old, new, 1), encoding)


def get_file_names(dataset):
    return [Path(scene.name).name for scene in dataset.scenes]


def test_voc_images_with_the_simulators_file_names_are_scenes(tmp_path):
    labels = {}
    for index, (name, boxes) in enumerate(write_scenes(tmp_path, 3).items()):
        new_name = f"center_2021_06_01_12_00_0{index}_000{Path(name).suffix}"
        (tmp_path / name).rename(tmp_path / new_name)
        labels[new_name] = boxes
    write_voc_labels(tmp_path, labels)
    assert find_task_for_data([str(tmp_path)]).name == "scenes"


def test_voc_image_sets_define_splits(tmp_path):
    write_voc_labels(tmp_path / "Annotations", write_scenes(tmp_path / "JPEGImages", 4))
    write(tmp_path / "ImageSets/Main", {"train.txt": "scene0\nscene2\n", "val.txt": "scene1\n", "test.txt": "scene3"})
    dataset = read_dataset(tmp_path)
    assert dataset.in_validation_split.tolist() == [False, True, False]
    assert dataset.other_split_sizes == {"test": 1}


def test_voc_difficult_object_is_ignored_and_unlabeled_image_is_unused(tmp_path):
    write_voc_labels(tmp_path, write_scenes(tmp_path, 2))
    edit_file(tmp_path / "scene0.xml", "<difficult>0", "<difficult>1")
    (tmp_path / "scene1.xml").unlink()
    dataset = read_dataset(tmp_path)
    assert [scene.labels.class_ids.tolist() for scene in dataset.scenes] == [[IGNORE_LABEL, 0]]
    assert "Not used: 1 image" in format_diagnostics(dataset)


def test_voc_filename_element_is_only_a_fallback(tmp_path):
    write_voc_labels(tmp_path, write_scenes(tmp_path, 3))
    expected = get_label_rows(read_dataset(tmp_path))
    edit_file(tmp_path / "scene0.xml", "scene0.jpg", "scene1.jpg")
    (tmp_path / "scene2.xml").rename(tmp_path / "renamed.xml")
    assert get_label_rows(read_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected_cause"),
    [
        ("</annotation>", "", "no element found"),
        ("<xmin>", "<xmin>x", "has no <bndbox> with the numbers"),
        ("<name>ball", "<name>", "has no <name>"),
        ("<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "XML entities"),
        ("<xmax>", "<xmax>1e2", "a coordinate beyond"),
        ("<width>160", "<width>90", "its labels are for 90x112"),
    ],
)
def test_scene_with_an_invalid_voc_file_is_excluded(tmp_path, old, new, expected_cause):
    write_voc_labels(tmp_path, write_scenes(tmp_path, 2))
    edit_file(tmp_path / "scene0.xml", old, new)
    assert expected_cause in read_dataset(tmp_path).invalid_images.causes[str(tmp_path / "scene0.jpg")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file_name", ["scene0.xml", "data.yaml", "labels.json"])
def test_xml_yaml_and_json_take_the_encodings_of_tables(tmp_path, file_name, encoding):
    labels = write_scenes(tmp_path, 1)
    if file_name == "scene0.xml":
        write_voc_labels(tmp_path, labels)
    elif file_name == "data.yaml":
        write_yolo_labels(tmp_path, labels)
        write_yolo_config(tmp_path)
    else:
        write_coco_labels(tmp_path / file_name, labels)
    edit_file(tmp_path / file_name, "ball", "Straße", encoding)
    assert "Straße" in read_dataset(tmp_path).class_names


def test_image_with_labels_in_another_format_is_not_treated_as_empty(tmp_path):
    labels, _ = write_flat_yolo_dataset(tmp_path)
    (tmp_path / "scene4.txt").unlink()
    write_voc_labels(tmp_path, {"scene4.jpg": labels["scene4.jpg"]})
    assert "Pascal VOC" in read_dataset(tmp_path).invalid_images.causes[str(tmp_path / "scene4.jpg")]


def test_empty_label_files_are_named_as_the_cause(tmp_path):
    write_yolo_labels(tmp_path, dict.fromkeys(write_scenes(tmp_path, 3), ()))
    assert "3 empty label files" in format_diagnostics(read_dataset(tmp_path))


@pytest.mark.parametrize("label_directories", [("train_labels", "val_labels"), ("train", "val_boxes")])
def test_renamed_label_directories_pair_with_their_own_images(tmp_path, label_directories):
    for class_id, (split, directory) in enumerate(zip(("train", "val"), label_directories, strict=True)):
        write(tmp_path / "labels" / directory, {"0.txt": f"{class_id} 0.5 0.5 0.5 0.5"})
        write(tmp_path / "images" / split, {"0.png": class_id})
    assert [scene.labels.class_ids.tolist() for scene in read_dataset(tmp_path).scenes] == [[0], [1]]


def test_ambiguous_label_directories_are_not_paired(tmp_path):
    write(tmp_path, {"a/0.png": 0, "b/0.png": 1, "c/0.txt": "0 0.5 0.5 0.5 0.5"})
    with pytest.raises(UserError, match=r"0\.txt: their format is YOLO text"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_names"),
    [
        ("classes.txt", "stop\n\nyield\n\n", ("stop", "1", "yield")),
        ("classes.txt", "stop\nstop\nyield", ("stop (0)", "stop (1)", "yield")),
        ("classes.txt", "a\na\na (0)", ("a (0) (0)", "a (1)", "a (0) (2)")),
        ("data.yaml", "names: {00: stop, 02: yield}", ("stop", "1", "yield")),
        ("data.yaml", "names: [stop, yield, stop]", ("stop (0)", "yield", "stop (2)")),
    ],
)
def test_every_class_id_keeps_its_own_name(tmp_path, file_name, content, expected_names):
    labels = write_scenes(tmp_path, 3)
    write_yolo_labels(tmp_path, labels)
    dataset = read_dataset(write(tmp_path, {file_name: content}))
    assert dataset.class_names == expected_names
    assert get_label_rows(dataset) == convert_to_lists(labels)
    assert len(dataset.diagnostics) == 1


@pytest.mark.parametrize("parent_name", ["signs", "ball"])
def test_roboflow_parent_category_is_not_a_class(tmp_path, parent_name):
    def add_parent(document):
        for category in document["categories"]:
            category["supercategory"] = parent_name
        document["categories"].append({"id": 0, "name": parent_name, "supercategory": "none"})

    write_coco_labels(tmp_path / "labels.json", write_scenes(tmp_path, 1), add_parent)
    assert read_dataset(tmp_path).class_names == CLASS_NAMES


def test_own_gt_file_with_gtsdb_stems_reports_the_assumed_names(tmp_path):
    write(tmp_path, {"00000.jpg": 0, "gt.txt": "00000.jpg;1;1;9;9;0"})
    assert "assumed to be GTSRB's" in format_diagnostics(read_dataset(tmp_path))


@pytest.mark.parametrize(("shape", "keypoints"), [("[2, 2]", "0.1 0.1 0.9 0.9"), ("[1, 3]", "0.9 0.9 1")])
def test_keypoints_are_not_read_as_a_polygon(tmp_path, shape, keypoints):
    write_scenes(tmp_path, 1)
    write_yolo_config(tmp_path, f"kpt_shape: {shape}")
    (tmp_path / "scene0.txt").write_text(f"0 0.25 0.5 0.25 0.5 {keypoints}")
    assert get_label_rows(read_dataset(tmp_path)) == [[[20, 28, 60, 84, 0]]]


@pytest.mark.parametrize("key", ["train", "path", "names", "kpt_shape"])
def test_exponential_yaml_aliases_are_rejected_without_expansion(tmp_path, key):
    write_yolo_labels(tmp_path, write_scenes(tmp_path, 1))
    levels = [f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]" for level in range(60)]
    write(tmp_path, {"data.yaml": "\n".join(["a0: &a0 [x]", *levels, "names: [a]", f"{key}: *a60"])})
    with pytest.raises(UserError, match=f"`{key}` must be .* aliases"):
        read_dataset(tmp_path)


def test_invalid_yaml_escape_is_rejected(tmp_path):
    write_yolo_labels(tmp_path, write_scenes(tmp_path, 1))
    with pytest.raises(UserError, match=r"cannot read .*data\.yaml"):
        read_dataset(write(tmp_path, {"data.yaml": r'names: ["\UFFFFFFFF"]'}))


@pytest.mark.parametrize("name", ["give\xa0way", "give\nway\0", "give way\ud800"], ids=ascii)
def test_class_names_are_single_lines_of_valid_text(tmp_path, name):
    labels = write_scenes(tmp_path, 1)
    write_coco_labels(tmp_path / "labels.json", labels, lambda document: document["categories"][0].update(name=name))
    assert read_dataset(tmp_path).class_names[-1] == "give way"


@pytest.mark.parametrize("width", [0, None, "n/a", float("nan")])
def test_placeholder_for_a_declared_size_is_ignored(tmp_path, width):
    labels = write_scenes(tmp_path, 1)
    write_coco_labels(tmp_path / "labels.json", labels, lambda document: document["images"][0].update(width=width))
    assert get_label_rows(read_dataset(tmp_path)) == convert_to_lists(labels)


def test_classes_of_several_sources_are_merged_by_name(tmp_path):
    for index, class_names in enumerate(("cat\ndog", "bird\ncat")):
        directory = tmp_path / f"source{index}"
        write_scenes(directory, 1, first_index=index)
        (directory / f"scene{index}.txt").write_text("0 0.2 0.5 0.2 0.2\n1 0.7 0.5 0.2 0.2")
        (directory / "classes.txt").write_text(class_names)
    dataset = read_dataset(tmp_path / "source0", tmp_path / "source1")
    assert dataset.class_names == ("cat", "dog", "bird")
    assert [scene.labels.class_ids.tolist() for scene in dataset.scenes] == [[0, 1], [2, 0]]


def test_classification_dataset_is_not_recognized_as_scenes(shapes):
    assert find_task_for_data([str(shapes)]).name == "signs"
    with pytest.raises(UserError, match="found no images with boxes"):
        read_dataset(shapes)


def test_gtsdb_separates_its_test_split_and_keeps_scenes_without_signs(tmp_path):
    for index in (0, 1, 599, 600):
        draw_background((64, 48), index).save(tmp_path / f"{index:05}.png")
    (tmp_path / "14").mkdir()
    draw_background((20, 20)).save(tmp_path / "14/00000.png")
    (tmp_path / "gt.txt").write_text("#ImgNo#.ppm;#left#\n00000.ppm;4;5;23;24;14\n00600.ppm;1;1;30;30;42\n")
    dataset = read_dataset(tmp_path)
    assert get_label_rows(dataset) == [[[4, 5, 24, 25, 14]], [], []]
    assert dataset.class_names == gtsrb.CLASS_NAMES
    assert "Not used: 1 image" in format_diagnostics(dataset)
    assert get_label_rows(read_dataset(tmp_path, split="test")) == [[[1, 1, 31, 31, 42]]]


def test_unnamed_yolo_classes_are_named_by_number(tmp_path):
    write_yolo_labels(tmp_path, write_scenes(tmp_path, 3))
    dataset = read_dataset(tmp_path)
    assert dataset.class_names == ("0", "1", "2")
    assert "have only numbers" in format_diagnostics(dataset)


@pytest.mark.parametrize(
    "text",
    [
        "0 0.25 0.5 0.25 0.5",
        "0\t0,25\t0,5\t0,25\t0,5",
        "0.0 0.125 0.25 0.375 0.25 0.375 0.75 0.2 0.6",
        "0 0.25 0.5 0.25 0.5\n0 0.25 0.5 0.25 0.5",
        "0 0.25 0.5 0.25 0.5 0.91",
        "0 0.25 0.5 0.25 0.5 0.1 0.1 2 0.9 0.9 0",
    ],
    ids=["box", "decimal commas", "polygon", "repeated line", "confidence", "keypoints with visibility"],
)
def test_yolo_notations_give_the_same_box(tmp_path, text):
    write_scenes(tmp_path, 1)
    (tmp_path / "scene0.txt").write_text(text)
    assert get_label_rows(read_dataset(tmp_path)) == [[[20, 28, 60, 84, 0]]]


@pytest.mark.parametrize(
    ("line", "expected_cause"),
    [
        ("0 40 56 40 56", "has pixels"),
        ("3 0.5 0.5 0.2 0.2", "has the class 3"),
        ("0 0.5 0.5 0.2", "is not a class and then"),
        ("0 0.5 0.5 0 0.2", "a box is 0 by"),
        ("0 1.3 0.5 0.2 0.2", "lies outside"),
    ],
)
def test_scene_with_an_invalid_label_is_excluded_and_not_treated_as_empty(tmp_path, line, expected_cause):
    write_flat_yolo_dataset(tmp_path)
    (tmp_path / "scene4.txt").write_text(line)
    dataset = read_dataset(tmp_path)
    assert len(dataset.scenes) == 11
    assert expected_cause in dataset.invalid_images.causes[str(tmp_path / "scene4.jpg")]


def test_missing_corrupt_duplicate_and_unlabeled_images_are_reported(tmp_path):
    write_flat_yolo_dataset(tmp_path)
    (tmp_path / "scene0.jpg").unlink()
    (tmp_path / "scene1.jpg").write_bytes((tmp_path / "scene1.jpg").read_bytes()[:900])
    shutil.copy(tmp_path / "scene2.jpg", tmp_path / "scene3.jpg")
    (tmp_path / "scene4.txt").unlink()
    dataset = read_dataset(tmp_path)
    assert [cause.split(":")[0] for cause in dataset.invalid_images.causes.values()] == ["missing", "damaged"]
    assert "scene3.jpg repeats" in format_diagnostics(dataset)
    assert "No label file for 1 image" in format_diagnostics(dataset)


def test_conflicting_class_name_files_are_rejected(tmp_path):
    write_flat_yolo_dataset(tmp_path)
    (tmp_path / "data.yaml").write_text("names: {0: cat, 1: dog, 2: fish}")
    with pytest.raises(UserError, match="name the classes differently"):
        read_dataset(tmp_path)


def test_splits_of_a_yolo_config_are_used(tmp_path):
    for index, name in enumerate(("day", "night", "test")):
        labels = write_scenes(tmp_path / name / "images", 3, first_index=3 * index)
        write_yolo_labels(tmp_path / name / "labels", labels)
    write_yolo_config(tmp_path, "train: ../day/images\nval: ../night/images")
    dataset = read_dataset(tmp_path)
    assert dataset.compute_validation_mask(0.1).tolist() == [False] * 3 + [True] * 3
    assert dataset.other_split_sizes == {"test": 3}


def write_two_day_dataset(directory):
    """Writes one scene of the same file name for each day."""
    for seed, day in enumerate(("friday", "monday")):
        write(directory / day / "front", {"images/0.png": seed, "labels/0.txt": "0 0.5 0.5 0.5 0.5"})


@pytest.mark.parametrize(
    "config",
    [
        "train: monday/front/images\nval: friday/front/images",
        "path: ../datasets/signs\ntrain: [monday]\nvalidation: [friday]\ntest:",
        "path: C:\\signs\ntrain: monday\\front\\images\nval: /content/signs/friday/front/images",
        "train: .\nval: &day friday\ntest: *day",
        "train: first.txt\nval: second.txt",
    ],
)
def test_stated_validation_split_is_used(tmp_path, config):
    write_two_day_dataset(tmp_path)
    write(tmp_path, {"first.txt": "./monday/front/images/0.png", "second.txt": "./friday/front/images/0.png"})
    write_yolo_config(tmp_path, config)
    assert read_dataset(tmp_path).in_validation_split.tolist() == [True, False]


def test_autosplit_lists_define_splits(tmp_path):
    write_two_day_dataset(tmp_path)
    for split, day in (("train", "monday"), ("val", "friday")):
        write(tmp_path, {f"autosplit_{split}.txt": f"./{day}/front/images/0.png"})
    assert read_dataset(tmp_path).in_validation_split.tolist() == [True, False]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_path_of_a_config_leads_out_of_its_directory(tmp_path, is_absolute):
    write_two_day_dataset(tmp_path / "signs")
    root = tmp_path / "signs" if is_absolute else "../signs"
    (tmp_path / "configs").mkdir()
    write_yolo_config(tmp_path / "configs", f"path: {root}\ntrain: monday/front/images\nval: friday/front/images")
    dataset = read_dataset(tmp_path / "configs/data.yaml")
    assert dataset.in_validation_split.tolist() == [True, False]
    assert dataset.class_names == CLASS_NAMES


def test_images_outside_the_stated_splits_are_left_out_and_reported(tmp_path):
    write_two_day_dataset(tmp_path)
    write_yolo_config(tmp_path, "path: monday\ntrain: front/images\nval: front/images")
    dataset = read_dataset(tmp_path)
    assert dataset.in_validation_split.tolist() == [False]
    assert [item.files for item in dataset.diagnostics] == [(str(tmp_path / "friday/front/images/0.png"),)]


def test_stated_split_without_images_is_reported(tmp_path):
    write_two_day_dataset(tmp_path)
    write_yolo_config(tmp_path, "train: .\nval: sunday")
    assert "Found no images at sunday" in format_diagnostics(read_dataset(tmp_path))


def write_leaking_dataset(directory, copy_count):
    """Writes 8 training and 3 validation scenes, of which the first `copy_count` are darkened training scenes."""
    write_yolo_labels(directory / "train", write_scenes(directory / "train", 8))
    write_yolo_labels(directory / "valid", write_scenes(directory / "valid", 3, first_index=10))
    for index in range(copy_count):
        write_darker_copy(directory / f"train/scene{index}.jpg", directory / f"valid/scene{10 + index}.jpg")
    return directory


def test_near_duplicate_of_a_training_scene_is_left_out_of_the_validation_split(tmp_path):
    dataset = read_dataset(write_leaking_dataset(tmp_path, copy_count=1))
    assert get_file_names(dataset.select_scenes(dataset.compute_validation_mask(0.1))) == ["scene11.jpg", "scene12.jpg"]
    assert "Near duplicates of training scenes: 1 of" in format_diagnostics(dataset)


def test_validation_split_of_near_duplicates_is_replaced_by_groups(tmp_path):
    mask = read_dataset(write_leaking_dataset(tmp_path, copy_count=3)).compute_validation_mask(0.4)
    assert mask.any()
    assert mask[:3].tolist() == mask[8:].tolist()


def test_roboflow_copy_of_a_training_scene_is_left_out_of_the_validation_split(tmp_path):
    write_leaking_dataset(tmp_path, copy_count=0)
    for path in [*tmp_path.glob("train/scene0.*"), *tmp_path.glob("valid/scene10.*")]:
        path.rename(path.with_stem(f"a_jpg.rf.{len(path.stem)}"))
    assert read_dataset(tmp_path).in_validation_split.sum() == 2


def test_duplicate_across_splits_is_kept_for_training_only(tmp_path):
    # The validation directory sorts first, so that name order alone would keep the wrong copy.
    write_yolo_labels(tmp_path / "a", write_scenes(tmp_path / "a", 2))
    write_yolo_labels(tmp_path / "b", write_scenes(tmp_path / "b", 2, first_index=1))
    write_yolo_config(tmp_path, "val: a\ntrain: b")
    dataset = read_dataset(tmp_path)
    assert [Path(scene.name).name for scene in dataset.scenes] == ["scene0.jpg", "scene1.jpg", "scene2.jpg"]
    assert dataset.in_validation_split.tolist() == [True, False, False]


def test_image_lists_define_splits(tmp_path):
    write_flat_yolo_dataset(tmp_path)
    (tmp_path / "test.txt").write_text("C:\\data\\obj\\scene3.jpg\ndata/obj/scene5.jpg\n")
    dataset = read_dataset(tmp_path, split="test")
    assert [Path(scene.name).name for scene in dataset.scenes] == ["scene3.jpg", "scene5.jpg"]


def test_coco_crowds_are_ignored_and_declared_sizes_are_validated(tmp_path):
    def edit_document(document):
        document["annotations"][0]["iscrowd"] = 1
        document["images"][1] |= {"width": 320, "height": 224}
        document["images"][2] |= {"width": 112, "height": 160}

    labels = write_scenes(tmp_path, 3)
    write_coco_labels(tmp_path / "labels.json", labels, edit_document)
    dataset = read_dataset(tmp_path)
    assert dataset.scenes[0].labels.class_ids[0] == IGNORE_LABEL
    assert (2 * dataset.scenes[1].labels.boxes).tolist() == [list(box[:4]) for box in labels["scene1.jpg"]]
    assert list(dataset.invalid_images.causes.values()) == ["its labels are for 112x160 pixels, but it has 160x112"]


def test_truncated_coco_file_is_rejected_by_name(tmp_path):
    path = tmp_path / "labels.json"
    write_coco_labels(path, write_scenes(tmp_path, 3))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"cannot read .*labels\.json"):
        read_dataset(tmp_path)


def test_boxes_refer_to_the_upright_image(tmp_path):
    labels = write_scenes(tmp_path, 1)
    write_yolo_labels(tmp_path, labels)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(tmp_path / "scene0.jpg").rotate(90, expand=True).save(tmp_path / "scene0.jpg", exif=exif)
    dataset = read_dataset(tmp_path)
    assert get_label_rows(dataset) == convert_to_lists(labels)
    assert dataset.scenes[0].exif_transposed is True


@pytest.mark.parametrize(
    ("directory_name", "scene_count", "expected_reason"),
    [("test", 4, UntrainableReason.NO_TRAINING_SPLIT), ("train", 1, UntrainableReason.NO_VALIDATION_BOXES)],
)
def test_untrainable_dataset_has_a_reason(tmp_path, directory_name, scene_count, expected_reason):
    write_yolo_labels(tmp_path / directory_name, write_scenes(tmp_path / directory_name, scene_count))
    assert read_dataset(tmp_path).find_untrainable_reason() is expected_reason


def test_dataset_with_boxes_only_in_validation_is_untrainable(tmp_path):
    write_yolo_labels(tmp_path / "valid", write_scenes(tmp_path / "valid", 2))
    write_yolo_labels(tmp_path / "train", dict.fromkeys(write_scenes(tmp_path / "train", 2, first_index=2), ()))
    assert read_dataset(tmp_path).find_untrainable_reason() is UntrainableReason.NO_TRAINING_BOXES


def test_consecutive_scenes_and_near_duplicates_are_held_out_together(tmp_path):
    labels = write_scenes(tmp_path, 60)
    for index in range(15):
        write_darker_copy(tmp_path / f"scene{index}.jpg", tmp_path / f"z{index}.jpg")
        labels[f"z{index}.jpg"] = labels[f"scene{index}.jpg"]
    write_yolo_labels(tmp_path, labels)
    mask = read_dataset(tmp_path).compute_validation_mask(0.45)
    assert 0 < mask[:15].sum() < 15
    assert (mask[:15] == mask[60:]).all()
    assert (mask.reshape(-1, 3) == mask[::3, None]).all()


def test_frames_of_one_view_are_trainable_with_a_warning(tmp_path):
    [boxes] = write_scenes(tmp_path, 1).values()
    for index in range(1, 8):
        Image.open(tmp_path / "scene0.jpg").save(tmp_path / f"scene{index}.jpg", quality=80 + index)
    write_yolo_labels(tmp_path, {f"scene{index}.jpg": boxes for index in range(8)})
    dataset = read_dataset(tmp_path)
    assert dataset.has_dominant_group
    assert dataset.find_untrainable_reason() is None
    assert dataset.compute_validation_mask(0.1).sum() == 2
    assert DOMINANT_GROUP_WARNING in format_diagnostics(summarize_dataset(dataset))


@st.composite
def draw_dataset_with_copies(draw):
    """Returns a data set without files, and for each scene the id of the original that it shows."""
    scene_count = draw(st.integers(2, 120))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    original_ids = np.arange(scene_count)
    descriptors = rng.normal(size=(scene_count, 256))
    names = [f"{index}.rf.0.jpg" for index in range(scene_count)]
    copy_indices = rng.permutation(scene_count)[: draw(st.integers(1, scene_count - 1))]
    for index in copy_indices:
        original_id = rng.choice(np.setdiff1d(np.arange(scene_count), copy_indices))
        original_ids[index] = original_id
        # A Roboflow copy is recognized by its name alone, and a near duplicate by its descriptor alone.
        if rng.random() < 0.5:
            names[index] = f"{original_id}.rf.{index + 1:x}.jpg"
        else:
            descriptors[index] = descriptors[original_id] + 0.3 * descriptors[index]
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    scenes = []
    for index, name in enumerate(names):
        labels = Detections.from_rows([(0, 0, 20, 20, 0)] * rng.integers(0, 4))
        scenes.append(Scene(name, name, (100, 100), labels, index, descriptors[index].astype(np.float32)))
    dataset = DetectionDataset(("sign",), scenes, np.zeros(scene_count, bool), "train", InvalidImages(), [], {})
    return dataset, original_ids


@pytest.mark.slow
@given(draw_dataset_with_copies(), st.floats(0.01, 0.5))
def test_splits_share_no_group_or_copy_unless_the_user_is_warned(dataset_and_original_ids, fraction):
    dataset, original_ids = dataset_and_original_ids
    mask = dataset.compute_validation_mask(fraction)
    assert dataset.sign_counts[mask].sum() <= dataset.sign_counts[~mask].sum()
    if dataset.find_untrainable_reason():
        assert not mask.any()
    elif dataset.has_dominant_group:
        assert DOMINANT_GROUP_WARNING in format_diagnostics(summarize_dataset(dataset))
    else:
        assert dataset.sign_counts[mask].any()
        assert set(dataset.group_ids[mask]).isdisjoint(dataset.group_ids[~mask])
        assert set(original_ids[mask]).isdisjoint(original_ids[~mask])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    copies=st.lists(st.tuples(st.integers(0, 11), st.none() | st.floats(0.6, 0.95)), min_size=3, max_size=8),
    fraction=st.floats(0.2, 0.5),
)
def test_exact_and_darkened_copies_of_a_file_never_straddle_the_splits(copies, fraction):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        labels = write_scenes(directory, 12)
        originals = {name: name for name in labels}
        for copy_index, (scene_index, gain) in enumerate(copies):
            name = f"copy{copy_index}.jpg"
            originals[name] = f"scene{scene_index}.jpg"
            if gain is None:
                shutil.copy(directory / originals[name], directory / name)
            else:
                write_darker_copy(directory / originals[name], directory / name, gain)
        write_yolo_labels(directory, {name: labels[original] for name, original in originals.items()})
        dataset = read_dataset(directory)
    mask = dataset.compute_validation_mask(fraction)
    scene_originals = np.array([originals[Path(scene.name).name] for scene in dataset.scenes])
    assert mask.any()
    assert set(scene_originals[mask]).isdisjoint(scene_originals[~mask])
