"""Sign augmentation: crops like those of users' images, synthetic outliers, and backgrounds with no sign."""

import math

import numpy as np
import tensorflow as tf

from model.sampling import make_grid, sample_bilinear
from pipeline.augment import AffineTransform, Batch, RandomSampler
from pipeline.recipe import GeometricConfig
from pipeline.synthetic.signs import OOD_LABEL, VIEWS_PER_DESIGN, SyntheticSigns
from pipeline.tasks.signs.config import SignAugmentationConfig

NO_CLASS = -1
NO_PAIR = -1

_MIN_REFRAME_SCALE = 0.42
_MAX_REFRAME_SCALE = 1.45
_REFRAME_ASPECT_JITTER = 0.25
_SIGN_SIZE_FRACTION = 0.85  # A sign's size relative to its source image.
_MIN_REFRAME_SHIFT = 0.04
_BACKGROUND_BRIGHTNESS = 110  # A background is unscaled around an image with this mean pixel value.
_FADE_START = 0.95  # In source coordinates, where the image's edges are at -1 and 1.
_MAX_FADE_SLOPE = 5


def insert_synthetic_signs(batch: Batch, sampler: RandomSampler, fraction: float, synthetic: SyntheticSigns) -> Batch:
    """Replaces the middle `fraction` of `batch` with synthetic signs, in pairs of two views of one design.

    The ends of the batch are kept, because those are the examples that host-side augmentation has changed.

    Returns:
        The batch with the additional label "pair": the index of an out-of-distribution sign's pair, or else NO_PAIR.
    """
    batch_size = batch.images.shape[0]
    design_count = synthetic.class_ids.shape[0]
    count = round(fraction * batch_size)
    start = (batch_size - count) // 2
    offsets = np.arange(count, dtype=np.int32)
    first_image_index = tf.cast(sampler.uniform(0, design_count * VIEWS_PER_DESIGN)[0, 0, 0], tf.int32)
    design_indices = (first_image_index // VIEWS_PER_DESIGN + offsets // 2) % design_count
    view_indices = (first_image_index + offsets) % VIEWS_PER_DESIGN
    class_ids = tf.gather(synthetic.class_ids, design_indices)

    def replace_middle(original: tf.Tensor, middle: tf.Tensor) -> tf.Tensor:
        return tf.concat([original[:start], tf.cast(middle, original.dtype), original[start + count :]], axis=0)

    labels = {"pair": tf.fill([batch_size], float(NO_PAIR)), **batch.labels}
    synthetic_labels = {
        "class_id": class_ids,
        "mirrored_class_id": tf.fill([count], float(NO_CLASS)),
        "upright_only": tf.zeros([count]),
        # Otherwise the tint would tell real signs from outliers.
        "may_be_amber": tf.cast(class_ids == OOD_LABEL, tf.float32),
        "pair": tf.where(class_ids == OOD_LABEL, offsets // 2, NO_PAIR),
    }
    synthetic_images = tf.gather_nd(synthetic.images, tf.stack([design_indices, view_indices], axis=1))
    return Batch(
        replace_middle(batch.images, synthetic_images),
        {name: replace_middle(labels[name], middle) for name, middle in synthetic_labels.items()},
    )


def warp_signs(
    batch: Batch,
    sampler: RandomSampler,
    geometric: GeometricConfig,
    config: SignAugmentationConfig,
    backgrounds: tf.Tensor,
) -> Batch:
    """Applies a random affine transform to each image, and computes the training targets.

    Args:
        batch: Images with these labels, each [n]: "class_id"; "mirrored_class_id", which is NO_CLASS if the mirror
            image is not a valid sign; "upright_only", 1 if a quarter turn makes the sign invalid and 0 otherwise; and
            "may_be_amber", 1 if the sign has the same class with an amber face.
        sampler: The source of per-example random values.
        geometric: The shared geometric augmentations.
        config: The sign-specific augmentations.
        backgrounds: uint8 images with no sign, [count, height, width, 3].

    Returns:
        The warped images with the input's labels and two targets. "class_id", [n], is NO_CLASS where a background
        replaced the sign and OOD_LABEL where the sign was given a quarter turn. "window", [n, 4], is the position of
        the source image in the output: its center's x and y, and its log width and height.
    """
    class_ids = batch.labels["class_id"][:, None, None]
    mirrored_class_ids = batch.labels["mirrored_class_id"][:, None, None]
    is_mirrored = sampler.bernoulli(0.5 * geometric.flip) & (mirrored_class_ids != NO_CLASS)
    class_ids = tf.where(is_mirrored, mirrored_class_ids, class_ids)
    transform = AffineTransform.sample(sampler, geometric)
    if config.reframe_probability:
        transform = _reframe_transform(transform, sampler, config.reframe_probability)
    if config.quarter_turn_probability:
        is_upright_only = batch.labels["upright_only"][:, None, None] > 0
        is_rotated = sampler.bernoulli(config.quarter_turn_probability) & is_upright_only
        quarter_turns = tf.where(is_rotated, tf.floor(sampler.uniform(1, 4)), 0.0)
        transform = transform._replace(rotation=transform.rotation + quarter_turns * (math.pi / 2))
        class_ids = tf.where(is_rotated, float(OOD_LABEL), class_ids)
    x, y = transform.to_source_coordinates(*make_grid(batch.images.shape[1:3]))
    images = sample_bilinear(batch.images, tf.where(is_mirrored, -x, x), y)

    if config.amber_probability:
        is_amber = sampler.bernoulli(config.amber_probability) & (batch.labels["may_be_amber"][:, None, None] > 0)
        coverage = tf.where(is_amber, tf.clip_by_value(2 * (1.2 - x * x - y * y), 0, 1), 0.0)
        absorption = tf.stack([sampler.uniform(-0.2, 0), sampler.uniform(0.05, 0.45), sampler.uniform(0.5, 0.95)], -1)
        images *= 1 - coverage[..., None] * absorption

    if config.reframe_probability or config.background_probability:
        background_indices = tf.cast(sampler.uniform(0, backgrounds.shape[0] - 1)[:, 0, 0], tf.int32)
        background = tf.cast(tf.gather(backgrounds, background_indices), tf.float32)
        # A hard edge would reveal the sign's position to the network, so the background takes the image's brightness
        # and fades in around it.
        gain = tf.reduce_mean(tf.cast(batch.images, tf.float32), [1, 2, 3], keepdims=True) / _BACKGROUND_BRIGHTNESS
        opacity = (tf.maximum(tf.abs(x), tf.abs(y)) - _FADE_START) * sampler.uniform(0, _MAX_FADE_SLOPE)
        is_background = sampler.bernoulli(config.background_probability)
        opacity = tf.where(is_background, 1.0, tf.clip_by_value(opacity, 0, 1))
        images += (background * gain - images) * opacity[..., None]
        class_ids = tf.where(is_background, float(NO_CLASS), class_ids)

    window = tf.concat([transform.x, transform.y, tf.math.log(transform.width), tf.math.log(transform.height)], axis=1)
    return Batch(images, batch.labels | {"class_id": class_ids[:, 0, 0], "window": window[:, :, 0]})


def _reframe_transform(transform: AffineTransform, sampler: RandomSampler, probability: float) -> AffineTransform:
    """With `probability`, resamples each example's scale, aspect ratio and position from much wider ranges."""
    is_reframed = sampler.bernoulli(probability)
    scale = tf.exp(sampler.uniform(math.log(_MIN_REFRAME_SCALE), math.log(_MAX_REFRAME_SCALE)))
    aspect = sampler.log_uniform(_REFRAME_ASPECT_JITTER)
    width = tf.minimum(scale * aspect, _MAX_REFRAME_SCALE)
    height = tf.minimum(scale / aspect, _MAX_REFRAME_SCALE)
    # Any position that keeps the sign within the frame.
    x = sampler.symmetric(1) * tf.maximum(1 - _SIGN_SIZE_FRACTION * width, _MIN_REFRAME_SHIFT)
    y = sampler.symmetric(1) * tf.maximum(1 - _SIGN_SIZE_FRACTION * height, _MIN_REFRAME_SHIFT)
    return transform._replace(
        x=tf.where(is_reframed, x, transform.x),
        y=tf.where(is_reframed, y, transform.y),
        width=tf.where(is_reframed, width, transform.width),
        height=tf.where(is_reframed, height, transform.height),
    )
