"""Directories are taken for sign classes only if nothing shows that their images have other labels."""

import json

import pytest

from pipeline.tasks import jobs
from pipeline.tasks.registry import find_task_for_data
from pipeline.tasks.scenes.data.dataset import read_scenes
from roadcraft.errors import UserError
from tests.pipeline.data.trees import classes, count_classes, format_warnings, make_image, read_test_signs, write

IMAGES = {
    f"{directory}/{directory}{index}.png": 10 * len(directory) + index
    for directory in ("day", "night")
    for index in range(2)
}


def make_sidecars(suffix, content):
    return {path.replace(".png", suffix): content for path in IMAGES}


def make_rows(template):
    return "".join(template.replace("PATH", path) + "\n" for path in IMAGES)


UNSUPPORTED_LABELS = {
    "LabelMe JSON": {"day/day0.json": json.dumps({"shapes": [{"label": "stop", "points": []}]})},
    "CVAT XML": {"annotations.xml": '<annotations><image name="day/day0.png"><box xtl="1"/></image></annotations>'},
    "Create ML": {"labels.json": json.dumps([{"image": "day0.png", "annotations": [{"coordinates": {"x": 1}}]}])},
    "Supervisely": {"ann/day0.png.json": json.dumps({"objects": [{"classTitle": "stop"}]})},
    "KITTI": make_sidecars(".txt", "Car" + " 0" * 14),
    "OpenBot": {"day/sensor_data/ctrlLog.txt": "timestamp[ns],leftCtrl,rightCtrl\n1,2,3\n"},
    "xmin, ymin, xmax and ymax": {
        "_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n" + make_rows("PATH,32,16,stop,1,1,5,5")
    },
    "'bbox_x'": {"boxes.csv": "image,label,bbox_x,bbox_y,bbox_width,bbox_height\n" + make_rows("PATH,stop,1,1,5,5")},
    "first row is 'day/day0.png', '32'": {"boxes.csv": make_rows("PATH,32,16,stop,1,1,5,5")},
    "one .mat file for each image": make_sidecars(".mat", b"MATLAB"),
    "an unknown type of JSONL": {"metadata.jsonl": make_rows('{"file_name": "PATH", "objects": [1]}')},
}
READERS = {
    "describe": lambda path: jobs.describe(jobs.DescribeConfig(data=(str(path),), report=False)),
    "signs": read_test_signs,
    "scenes": lambda path: read_scenes([str(path)], ["train"]),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("format_name", UNSUPPORTED_LABELS)
def test_unsupported_labels_are_rejected_by_format(tmp_path, format_name, reader):
    with pytest.raises(UserError, match=f"their format is .*{format_name}"):
        READERS[reader](write(tmp_path, IMAGES | UNSUPPORTED_LABELS[format_name]))


@pytest.mark.parametrize(
    ("format_name", "labels"),
    [
        ("Pascal VOC", make_sidecars(".xml", "<annotation><object><bndbox>")),
        ("YOLO", make_sidecars(".txt", "0 0.5 0.5 0.2 0.2")),
    ],
)
def test_scene_labels_are_rejected_by_the_sign_reader(tmp_path, format_name, labels):
    with pytest.raises(UserError, match=f"{format_name}.*--task=scenes"):
        read_test_signs(write(tmp_path, IMAGES | labels))


@pytest.mark.parametrize(
    "contents",
    [
        {"README.txt": "day/day0.png is blurred", "dataset-metadata.json": '{"title": "signs"}'},
        {"files.txt": make_rows("PATH")},
        {"day/day0.txt": "taken from the car"},
        {"history.txt": "1 0.9 0.5 0.8 0.6"},
        {"gt.txt": "day0.png;1;1;9;9;0\nday1.png;1;1;9;9;0\n", "day0.png": 1, "day1.png": 2},
    ],
    ids=["documentation", "list of paths", "single note", "training log", "boxes of other images"],
)
def test_unrelated_files_do_not_prevent_class_directories(tmp_path, contents):
    assert count_classes(read_test_signs(write(tmp_path, IMAGES | contents))) == {"day": 2, "night": 2}


def test_table_whose_boxes_fill_the_images_labels_cropped_signs(tmp_path):
    table = "filename,width,height,class,xmin,ymin,xmax,ymax\n" + make_rows("PATH,32,16,stop,2,2,30,14")
    assert count_classes(read_test_signs(write(tmp_path, IMAGES | {"labels.csv": table}))) == {"stop": 4}


@pytest.mark.parametrize("directories", [("lap1", "lap 2"), ("20240506_101500", "2024-05-07"), ("rgb", "masks")])
def test_recording_sessions_are_not_classes(tmp_path, directories):
    with pytest.raises(UserError, match="are not classes"):
        read_test_signs(write(tmp_path, classes(*directories)))


@pytest.mark.parametrize(("size", "is_reported"), [((320, 160), True), ((224, 224), False)])
def test_class_directories_of_whole_frames_are_reported(tmp_path, size, is_reported):
    dataset = read_test_signs(write(tmp_path, {path: make_image(seed, size) for path, seed in IMAGES.items()}))
    assert ("like whole frames" in format_warnings(dataset)) is is_reported


def test_images_without_labels_belong_to_no_task(tmp_path):
    with pytest.raises(UserError, match=r"found no labels in .* 2 images"):
        find_task_for_data([str(write(tmp_path, {"a.png": 0, "b.png": 1}))])
