"""Synthetic scenes, and writers of their labels in each supported format.

`labels` maps an image's file name to its boxes, each (left, top, right, bottom, class id) in pixels.
"""

import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image, ImageDraw

from tests.support import MARKUP, draw_no_entry_sign

# A default YAML loader would parse the last name as False.
CLASS_NAMES = ("ball", MARKUP, "no")
SCENE_SIZE = (160, 112)
_CLASS_COLORS = ("red", "yellow", "blue")


def draw_background(size, seed=0):
    """Returns an image of smooth, unsaturated patches that depend on `seed`."""
    patches = np.random.default_rng(seed).integers(70, 170, (7, 9, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


def street(size, *boxes):
    """Returns a background with a no-entry sign in each of the square `boxes`."""
    image = draw_background(size)
    for left, top, right, _ in boxes:
        side = right - left
        mask = Image.new("L", (400, 400))
        ImageDraw.Draw(mask).ellipse((0, 0, 399, 399), 255)
        sign = draw_no_entry_sign(400).crop((40, 40, 360, 360)).resize((side, side), Image.Resampling.LANCZOS)
        image.paste(sign, (left, top), mask.resize((side, side), Image.Resampling.LANCZOS))
    return image


def write_scenes(directory, count, first_index=0):
    """Writes `count` images that have one shape in each half, and returns their labels."""
    directory.mkdir(parents=True, exist_ok=True)
    width, height = SCENE_SIZE
    labels = {}
    for index in range(first_index, first_index + count):
        rng = np.random.default_rng(index)
        image = draw_background(SCENE_SIZE, index)
        draw = ImageDraw.Draw(image)
        boxes = []
        for half in range(2):
            class_id = (index + half) % len(CLASS_NAMES)
            side = int(rng.integers(20, 44))
            left = int(rng.integers(2, width // 2 - side - 2)) + half * width // 2
            top = int(rng.integers(2, height - side - 2))
            draw_shape = draw.rectangle if class_id else draw.ellipse
            draw_shape((left, top, left + side - 1, top + side - 1), _CLASS_COLORS[class_id])
            boxes.append((left, top, left + side, top + side, class_id))
        image.save(directory / f"scene{index}.jpg", quality=95)
        labels[f"scene{index}.jpg"] = boxes
    return labels


def write_gtsdb_labels(directory, labels):
    """Writes gt.txt and classes.txt."""
    lines = [
        f"{name};{left};{top};{right - 1};{bottom - 1};{class_id}\n"
        for name, boxes in labels.items()
        for left, top, right, bottom, class_id in boxes
    ]
    (directory / "gt.txt").write_text("".join(lines))
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES))


def write_yolo_labels(directory, labels):
    """Writes one text file for each image, without class names."""
    directory.mkdir(parents=True, exist_ok=True)
    width, height = SCENE_SIZE
    for name, boxes in labels.items():
        lines = []
        for left, top, right, bottom, class_id in boxes:
            center = f"{(left + right) / 2 / width} {(top + bottom) / 2 / height}"
            lines.append(f"{class_id} {center} {(right - left) / width} {(bottom - top) / height}\n")
        (directory / name).with_suffix(".txt").write_text("".join(lines))


def write_yolo_config(directory, extra_lines=""):
    """Writes a data.yaml with `extra_lines` and the class names."""
    (directory / "data.yaml").write_text(f"{extra_lines}\nnames: [ball, '{MARKUP}', no]\n")


def write_voc_labels(directory, labels):
    """Writes one XML file for each image."""
    directory.mkdir(parents=True, exist_ok=True)
    width, height = SCENE_SIZE
    for name, boxes in labels.items():
        objects = "".join(
            f"<object><name>{escape(CLASS_NAMES[class_id])}</name><difficult>0</difficult><bndbox><xmin>{left}</xmin>"
            f"<ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
            for left, top, right, bottom, class_id in boxes
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        document = f"<annotation><filename>{name}</filename>{size}{objects}</annotation>"
        (directory / name).with_suffix(".xml").write_text(document, "utf-8")


def write_coco_labels(path, labels, edit_document=lambda document: None):
    """Writes a COCO file whose category ids are neither consecutive nor sorted."""
    width, height = SCENE_SIZE
    document = {
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height}
            for image_id, name in enumerate(labels)
        ],
        "annotations": [
            {"image_id": image_id, "category_id": 5 * class_id + 1, "bbox": [left, top, right - left, bottom - top]}
            for image_id, boxes in enumerate(labels.values())
            for left, top, right, bottom, class_id in boxes
        ],
        "categories": [{"id": 5 * class_id + 1, "name": name} for class_id, name in enumerate(CLASS_NAMES)][::-1],
    }
    edit_document(document)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
