"""The tf.data pipelines for training and validation, and the cache of decoded images that feeds them."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.preprocessing import Preprocessing
from pipeline.augment import RANDOM_VALUES_PER_EXAMPLE, Batch, augment_on_host, make_device_augmentation
from pipeline.recipe import Recipe
from pipeline.training.task import Examples, Task
from pipeline.training.xla_cache import compile_with_xla
from roadcraft.concurrency import CPU_COUNT

_CACHE_FILL_CHUNK_SIZE = 512
_EVAL_BATCH_SIZE = 256
_PREFETCHED_BATCHES = 4
# The intermediate tensors of a batch that is being augmented take about as much memory as this many batches.
_AUGMENTATION_BATCHES_PER_CORE = 4
_FLOAT32_RGB_PIXEL_BYTES = 3 * 4
# The memory of TensorFlow, the network and the report, without any images.
_BASELINE_MEMORY_BYTES = 1.7e9

# The input functions have no Python control flow on tensors, and AutoGraph takes seconds to establish that.
do_not_convert = tf.autograph.experimental.do_not_convert


def disable_autotune(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` without autotuning: closing an iterator waits up to a minute for the autotuner to wake."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class ImageCache:
    """Decoded images by index. A background thread fills the cache, and uncached images are decoded on demand.

    Args:
        sources: Each image's path or encoded bytes.
        load_image: Converts one of `sources` to a uint8 image of a fixed shape.
        max_bytes: The memory limit of the cache, which holds the first images and at least one.
    """

    def __init__(
        self, sources: NDArray[np.object_], load_image: Callable[[tf.Tensor], tf.Tensor], max_bytes: float
    ) -> None:
        self._sources = sources
        self._load_image = tf.function(load_image, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))
        self.image_shape = tuple(self._load_image.structured_outputs.shape)
        self.image_count = len(sources)
        self.capacity = max(1, min(self.image_count, int(max_bytes // math.prod(self.image_shape))))
        with tf.device("CPU"):
            self._images = tf.Variable(tf.zeros((self.capacity, *self.image_shape), tf.uint8), trainable=False)
            self._filled_count = tf.Variable(0, dtype=tf.int64, trainable=False)
        index_spec = tf.TensorSpec([None], tf.int64)
        self._gather_batch = tf.function(self.gather_images, input_signature=[index_spec], autograph=False)
        # Tracing and compiling leave a core idle, and so do the steps of a small network.
        self.fill_thread = threading.Thread(target=self._fill_cache)
        self.fill_thread.start()

    def gather_images(self, indices: tf.Tensor) -> tf.Tensor:
        """Returns the images at `indices` as uint8: [len(indices), height, width, 3]."""
        is_uncached = tf.cast(indices, tf.int64) >= self._filled_count
        images = tf.cond(
            tf.reduce_any(is_uncached),
            lambda: self._gather_and_decode(indices, tf.cast(is_uncached, tf.int32)),
            lambda: tf.gather(self._images, indices),
        )
        return tf.ensure_shape(images, (indices.shape[0], *self.image_shape))

    def iterate_batches(self, indices: NDArray[Any]) -> Iterator[tf.Tensor]:
        """Yields the images at `indices` in order, in batches of uint8."""
        for start in range(0, len(indices), _EVAL_BATCH_SIZE):
            with tf.device("CPU"):
                images = self._gather_batch(indices[start : start + _EVAL_BATCH_SIZE].astype(np.int64))
            yield images

    def _fill_cache(self) -> None:
        # An image that fails here fails again when it is gathered, where the error can be reported.
        with tf.device("CPU"), contextlib.suppress(tf.errors.OpError):
            dataset = (
                tf.data.Dataset.range(self.capacity)
                .batch(_CACHE_FILL_CHUNK_SIZE)
                .map(do_not_convert(self._gather_sources))
                .unbatch()
                .map(do_not_convert(lambda source: self._load_image(source)), num_parallel_calls=4 * CPU_COUNT)
                .enumerate()
                .batch(_CACHE_FILL_CHUNK_SIZE)
            )
            for indices, images in disable_autotune(dataset):
                tf.raw_ops.ResourceScatterUpdate(resource=self._images.handle, indices=indices, updates=images)
                self._filled_count.assign_add(len(indices), read_value=False)
                if not threading.main_thread().is_alive():
                    return

    def _gather_sources(self, indices: tf.Tensor) -> tf.Tensor:
        # Fetched from Python, because a tensor of all sources would be a second copy of every file held in memory.
        return tf.ensure_shape(tf.numpy_function(self._sources.take, [indices], tf.string, stateful=False), [None])

    def _gather_and_decode(self, indices: tf.Tensor, is_uncached: tf.Tensor) -> tf.Tensor:
        cached_indices, uncached_indices = tf.dynamic_partition(indices, is_uncached, 2)
        decoded_images = tf.map_fn(
            self._load_image,
            self._gather_sources(uncached_indices),
            fn_output_signature=tf.TensorSpec(self.image_shape, tf.uint8),
            parallel_iterations=16,
        )
        original_order = tf.math.invert_permutation(tf.argsort(is_uncached, stable=True))
        images = tf.concat([tf.gather(self._images, cached_indices), decoded_images], axis=0)
        return tf.gather(images, original_order)


def open_image_cache(examples: Examples, preprocessing: Preprocessing, recipe: Recipe[Any]) -> ImageCache:
    """Returns a cache of the examples' cropped and resized images that fits in what remains of --memory_gb."""
    read_source = tf.io.read_file if examples.is_on_disk else tf.identity
    batches_in_flight = _PREFETCHED_BATCHES + _AUGMENTATION_BATCHES_PER_CORE * CPU_COUNT
    batch_bytes = recipe.optimization.batch_size * math.prod(preprocessing.size) * _FLOAT32_RGB_PIXEL_BYTES
    source_bytes = sum(map(len, examples.images))
    return ImageCache(
        examples.images,
        lambda source: preprocessing.decode_and_resize(read_source(source)),
        max_bytes=recipe.run.memory_gb * 1e9 - _BASELINE_MEMORY_BYTES - source_bytes - batches_in_flight * batch_bytes,
    )


def count_samples_per_epoch(examples: Examples, recipe: Recipe[Any]) -> int:
    image_count = int(np.count_nonzero(examples.weights))
    return recipe.sampling.samples_per_epoch or max(image_count, recipe.sampling.min_samples_per_epoch)


def compute_steps_per_epoch(examples: Examples, recipe: Recipe[Any]) -> int:
    """Returns the number of global batches in an epoch, which is at least 1."""
    return max(1, round(count_samples_per_epoch(examples, recipe) / recipe.optimization.batch_size))


def make_train_dataset(
    image_cache: ImageCache,
    examples: Examples,
    recipe: Recipe[Any],
    first_epoch: int = 0,
    context: tf.distribute.InputContext | None = None,
    transform: Callable[[Batch, tf.Tensor], Any] = lambda batch, random_values: (batch, random_values),
) -> tf.data.Dataset:
    """Returns an infinite dataset of per-replica batches, determined by --seed and the epoch.

    Args:
        image_cache: The decoded images of `examples`.
        examples: The labels and the sampling weights.
        recipe: The current stage's recipe.
        first_epoch: The zero-based epoch at which the dataset starts.
        context: This worker's shard. No two workers get the same batch.
        transform: Maps a batch after host augmentation, and its uniform random values of shape
            [batch, RANDOM_VALUES_PER_EXAMPLE], to an element of the dataset.
    """
    context = context or tf.distribute.InputContext()
    batch_size = context.get_per_replica_batch_size(recipe.optimization.batch_size)
    batch_count = compute_steps_per_epoch(examples, recipe) * context.num_replicas_in_sync
    sample_count = batch_count * batch_size
    cumulative_weights = tf.constant(np.cumsum(examples.weights) / examples.weights.sum())
    max_index = int(np.flatnonzero(examples.weights)[-1])
    labels = {name: tf.constant(values, tf.float32) for name, values in examples.labels.items()}
    partner_indices = None if examples.partner_indices is None else tf.constant(examples.partner_indices)

    @do_not_convert
    def sample_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        seeds = tf.random.split(tf.stack([tf.constant(recipe.run.seed, tf.int64), epoch]), batch_count + 2)
        # Systematic sampling gives each image its expected count to within one; independent draws would not.
        offset = tf.random.stateless_uniform([], seeds[0], dtype=tf.float64)
        quantiles = (tf.range(sample_count, dtype=tf.float64) + offset) / sample_count
        indices = tf.searchsorted(cumulative_weights, quantiles, side="right", out_type=tf.int64)
        indices = tf.minimum(indices, max_index)
        indices = tf.gather(indices, tf.argsort(tf.random.stateless_uniform([sample_count], seeds[1])))
        return tf.data.Dataset.from_tensor_slices((tf.reshape(indices, [batch_count, batch_size]), seeds[2:]))

    @do_not_convert
    def load_batch(indices: tf.Tensor, seed: tf.Tensor) -> Any:
        random_values = tf.random.stateless_uniform([batch_size, RANDOM_VALUES_PER_EXAMPLE], seed)
        if partner_indices is not None:
            indices, random_values = _pair_examples(indices, random_values, partner_indices)
        images = image_cache.gather_images(indices)
        batch = Batch(images, {name: tf.gather(values, indices) for name, values in labels.items()})
        return transform(augment_on_host(batch, recipe.photometric, seed + 1), random_values)

    # Shuffling and sharding move only indices; pixels are read last, one batch at a time.
    return disable_autotune(
        tf.data.Dataset.counter(first_epoch)
        .flat_map(sample_epoch)
        .shard(context.num_input_pipelines, context.input_pipeline_id)
        .map(load_batch, num_parallel_calls=CPU_COUNT)
        .prefetch(_PREFETCHED_BATCHES)
    )


def _pair_examples(
    indices: tf.Tensor, random_values: tf.Tensor, partner_indices: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Replaces a batch's second half by partners of its first half. The last example of an odd batch stays unpaired."""
    pair_count = indices.shape[0] // 2
    first_indices = indices[:pair_count]
    first_values = random_values[:pair_count]
    choices = tf.cast(random_values[pair_count : 2 * pair_count, 0] * partner_indices.shape[1], tf.int32)
    partners = tf.gather(tf.gather(partner_indices, first_indices), choices, batch_dims=1)
    return (
        tf.concat([first_indices, partners, indices[2 * pair_count :]], axis=0),
        tf.concat([first_values, first_values, random_values[2 * pair_count :]], axis=0),
    )


def make_batch_transform(
    task: Task[Any], stage: Recipe[Any], preprocessing: Preprocessing
) -> Callable[[Batch, tf.Tensor], Batch]:
    """Returns a function from a batch and its random values to the network's inputs and the loss's targets.

    The function augments with XLA and then normalizes, on the device that trains.
    """
    augment = make_device_augmentation(
        lambda batch, sampler: task.warp_batch(batch, sampler, stage),
        stage.photometric,
        compile_function=compile_with_xla,
    )

    def transform_batch(batch: Batch, random_values: tf.Tensor) -> Batch:
        images, targets = augment(batch, random_values)
        return Batch(preprocessing.normalize(images), targets)

    return tf.function(transform_batch, autograph=False)
