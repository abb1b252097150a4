"""The report's preview of each augmentation in a recipe, rendered by the code that training runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from model.preprocessing import Preprocessing
from pipeline.augment import RANDOM_VALUES_PER_EXAMPLE, Batch, augment_on_host, make_device_augmentation
from pipeline.recipe import AugmentationParameter, Recipe
from pipeline.report.page import Figure, Section, make_figure
from pipeline.training.task import PreviewConfig, Task
from roadcraft.flags import list_flags, replace_flags
from roadcraft.images import read_image_bytes

# It replaces every uniform random value, and gives a visible change that is not the extreme.
_FIXED_RANDOM_VALUE = 0.2
_HOST_SEED = (1, 2)
_MAX_CANDIDATES = 16


def build_augmentation_section(task: Task[Any]) -> Section:
    """Returns a section with one example unchanged, and then with each enabled augmentation applied alone."""
    preview = task.get_preview()
    candidates = preview.candidates[:: 1 + len(preview.candidates) // _MAX_CANDIDATES]
    batches = (_load_example(task, index, preview.size) for index in candidates)
    # The candidate with the highest contrast, because no change is visible in a nearly black image.
    original = max(batches, key=lambda batch: float(np.std(batch.images)))

    disabled_values, preview_values = _collect_augmentation_flags(task.recipe)
    figures = [_render_figure(task, preview, original, "Original", disabled_values)]
    for name, value in preview_values.items():
        figures.append(_render_figure(task, preview, original, f"--{name}", disabled_values | {name: value}))
    return Section(
        "Augmentation",
        "Each augmentation alone, with the label that it produces. Training combines them at random.",
        figures=figures,
        layout=preview.layout,
    )


def _load_example(task: Task[Any], index: int, size: tuple[int, int]) -> Batch:
    examples = task.examples
    encoded = read_image_bytes(examples.images[index]) if examples.is_on_disk else examples.images[index]
    image = Preprocessing(size, task.crop).decode_and_resize(tf.constant(encoded))
    labels = {name: tf.constant([values[index]], tf.float32) for name, values in examples.labels.items()}
    return Batch(image[None], labels)


def _collect_augmentation_flags(recipe: Recipe[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns, by flag name, the values that disable all augmentations, and those that preview each enabled one."""
    disabled_values = {}
    preview_values = {}
    for stage in recipe.get_epoch_recipes():
        for flag in list_flags(stage):
            parameter = flag.field.metadata.get("augmentation")
            if parameter is None:
                continue
            disabled_values[flag.name] = flag.field.default
            if flag.value:
                preview_values[flag.name] = 1.0 if parameter is AugmentationParameter.PROBABILITY else flag.value
    return disabled_values, preview_values


def _render_figure(
    task: Task[Any], preview: PreviewConfig, original: Batch, title: str, flag_values: Mapping[str, Any]
) -> Figure:
    recipe = replace_flags(task.recipe, **flag_values)
    augment = make_device_augmentation(
        lambda batch, sampler: task.warp_batch(batch, sampler, recipe), recipe.photometric
    )
    batch = augment_on_host(original, recipe.photometric, tf.constant(_HOST_SEED))
    images, targets = augment(batch, tf.fill([1, RANDOM_VALUES_PER_EXAMPLE], _FIXED_RANDOM_VALUE))
    caption = preview.format_caption({name: values[0].numpy() for name, values in targets.items()})
    bgr_image = images[0].numpy().astype(np.uint8)[..., ::-1]
    return make_figure(bgr_image, f"{title}: {caption}")
