"""Re-projects frames to poses that the driver never had, and labels them with the steering that corrects the pose."""

import tensorflow as tf

from model.sampling import make_grid, sample_bilinear
from pipeline.augment import AffineTransform, Batch, RandomSampler
from pipeline.recipe import GeometricConfig
from pipeline.tasks.steering.calibration.rig import Pose, Rig
from pipeline.tasks.steering.config import PoseConfig
from pipeline.tasks.steering.sampling import PATH_STEP_COUNT, PATH_STEP_METERS


def warp_frames(
    batch: Batch,
    sampler: RandomSampler,
    geometric: GeometricConfig,
    poses: PoseConfig,
    rig: Rig,
    crop_rows: tuple[int, int],
) -> Batch:
    """Returns the warped images and the targets of the loss.

    Args:
        batch: The images are `crop_rows` of the rig's frames, at any scale. The labels, each [n], are "steering", less
            the trim; "camera_offset", in meters to the right; "extra_offset_variance", in square meters, which
            replaces side cameras that a row lacks; and optionally "throttle" and "path", [n, steps] of headings.
        sampler: The source of the random poses.
        geometric: The flips and the affine transforms in the image plane.
        poses: The synthetic poses and the correction gains, already scaled to `rig`.
        rig: The camera and the vehicle.
        crop_rows: The first and the end row.

    Returns:
        A batch whose labels are "steering", and "throttle" and "path" if `batch` has them. The "path" target starts
        with the meters from the car right to the path's start.
    """
    labels = {name: values[:, None, None] for name, values in batch.labels.items() if name != "path"}
    flip_sign = tf.where(sampler.bernoulli(0.5 * geometric.flip), -1.0, 1.0)
    transform = AffineTransform.sample(sampler, geometric)
    offset_std = tf.sqrt(poses.offset**2 + labels["extra_offset_variance"]) if poses.offset else 0.0
    pose = Pose(
        offset=sampler.normal(offset_std),
        yaw=sampler.normal(poses.yaw),
        curvature=sampler.normal(poses.curvature),
        lateral_scale=sampler.log_uniform(poses.widening),
    )
    images = _resample_frames(batch.images, flip_sign, transform, pose, rig, crop_rows)

    # An image that shifts right is a camera that turns left.
    yaw = pose.yaw - transform.x * (rig.width / 2) / rig.focal_length
    offset = labels["camera_offset"] * pose.lateral_scale + pose.offset
    stiffening = 1 + poses.side_stiffening * tf.abs(offset) * Rig.camera_height / rig.camera_height
    steering = (
        labels["steering"] * pose.lateral_scale
        + (rig.compute_steering(tf, pose.curvature) - rig.steering_trim)
        - poses.side_correction / rig.camera_spacing * offset * stiffening
        - poses.yaw_correction * yaw
    )
    targets = {"steering": tf.clip_by_value(flip_sign * steering + rig.steering_trim, -1, 1)[:, 0, 0]}
    if "throttle" in batch.labels:
        targets["throttle"] = batch.labels["throttle"]
    if "path" in batch.labels:
        step_middles = (tf.range(PATH_STEP_COUNT, dtype=tf.float32) + 0.5) * PATH_STEP_METERS
        distances = tf.minimum(step_middles * rig.profile.longitudinal_scale, rig.max_curvature_distance)
        recorded = batch.labels["path"][:, None]
        headings = tf.atan2(pose.lateral_scale * tf.sin(recorded), tf.cos(recorded)) + pose.curvature * distances - yaw
        targets["path"] = (flip_sign * tf.concat([-offset, headings], axis=-1))[:, 0]
    return Batch(images, targets)


def _resample_frames(
    frames: tf.Tensor,
    flip_sign: tf.Tensor,
    transform: AffineTransform,
    pose: Pose,
    rig: Rig,
    crop_rows: tuple[int, int],
) -> tf.Tensor:
    """Traces each output pixel back through all the transforms, so that an image is resampled only once."""
    top, bottom = crop_rows
    half_width = rig.width / 2
    half_height = rig.height / 2
    # x and y run from -1 to 1 across the crop, and frame_y across the whole frame.
    x, y = make_grid(frames.shape[1:3])
    x *= flip_sign
    frame_y = (top + (y + 1) / 2 * (bottom - top)) / half_height - 1
    view_x, view_y = transform.to_source_coordinates(x, frame_y, rig.width / rig.height)
    column, row = rig.find_source_pixel(tf, (view_x + 1) * half_width, (view_y + 1) * half_height, pose)
    source_x = column / half_width - 1
    source_y = (row - top) / (bottom - top) * 2 - 1
    return sample_with_mask(frames, source_x, source_y)


def sample_with_mask(frames: tf.Tensor, source_x: tf.Tensor, source_y: tf.Tensor) -> tf.Tensor:
    """Samples `frames` at coordinates from -1 to 1, and gives the pixels that the camera did not see the mean color.

    The unseen region lies on the side to which the camera moved, so a network could read its label there. Masking the
    region's mirror image too hides that direction.
    """
    is_unseen = tf.abs(source_x) > 1
    is_unseen |= is_unseen[:, :, ::-1]
    mean_colors = tf.reduce_mean(tf.cast(frames, tf.float32), axis=[1, 2], keepdims=True)
    return tf.where(is_unseen[..., None], mean_colors, sample_bilinear(frames, source_x, source_y))
