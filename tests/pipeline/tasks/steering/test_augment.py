"""The sign and the size of each label correction, on images whose geometry is known."""

from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from model.sampling import make_grid
from pipeline.augment import RANDOM_VALUES_PER_EXAMPLE, Batch, RandomSampler
from pipeline.tasks.steering.augment import sample_with_mask, warp_frames
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, Rig
from pipeline.tasks.steering.sampling import PATH_STEP_COUNT
from pipeline.tasks.steering.task import SteeringTask
from tests.support import make_blank_recipe, make_recipe, make_recording, make_steering_dataset

BATCH_SIZE = 64
CROP_ROWS = (64, 136)
# Rows of the crop.
NEAR_ROW = 60
FAR_ROW = 8
POSE_FLAGS = [{"offset": 0.5}, {"yaw": 0.1}, {"bend": 0.02}]


class WarpedLine(NamedTuple):
    """For each example: the line's pixels to the right of the center in two rows, and the targets."""

    near: np.ndarray
    far: np.ndarray
    steering: np.ndarray
    path: np.ndarray


def warp_line(column=160, steering=0.0, camera_offset=0.0, rig=SIMULATOR_RIG, **flag_values):
    """Augments a batch of frames that have a white vertical line at `column`."""
    frames = np.zeros((BATCH_SIZE, 72, 320, 3), np.uint8)
    frames[:, :, column - 2 : column + 2] = 255
    values = {"steering": steering, "camera_offset": camera_offset, "extra_offset_variance": 0}
    labels = {name: tf.fill([BATCH_SIZE], float(value)) for name, value in values.items()}
    batch = Batch(tf.constant(frames), labels | {"path": tf.zeros((BATCH_SIZE, PATH_STEP_COUNT))})
    sampler = RandomSampler(tf.random.stateless_uniform([BATCH_SIZE, RANDOM_VALUES_PER_EXAMPLE], [1, 2]))
    recipe = make_blank_recipe(side_correction=0.2, yaw_correction=1, **flag_values)
    poses = recipe.task_config.poses.scale_to_rig(rig)
    images, targets = warp_frames(batch, sampler, recipe.geometric, poses, rig, CROP_ROWS)

    def locate_line(row):
        # The threshold removes the dark fill of pixels that the camera did not see.
        weights = np.maximum(images.numpy()[:, row, :, 0] - 0.1 * images.numpy().max(), 0)
        with np.errstate(invalid="ignore"):  # A line outside the view has the position NaN.
            return (weights * (np.arange(320) + 0.5)).sum(axis=1) / weights.sum(axis=1) - 160

    return WarpedLine(locate_line(NEAR_ROW), locate_line(FAR_ROW), targets["steering"].numpy(), targets["path"].numpy())


def test_blank_recipe_changes_neither_image_nor_label():
    line = warp_line(steering=0.3)
    assert np.abs([line.near, line.far]).max() < 0.01
    assert line.steering == pytest.approx(0.3)


@pytest.mark.parametrize("flag_values", [*POSE_FLAGS, {"shift_x": 0.1}], ids=str)
def test_label_steers_toward_the_displaced_road(flag_values):
    line = warp_line(**flag_values)
    assert np.corrcoef(line.near + line.far, line.steering)[0, 1] > 0.99
    assert np.abs(line.near + line.far).max() > 20


@pytest.mark.parametrize("flag_values", POSE_FLAGS, ids=str)
def test_path_target_moves_to_the_same_side_as_the_steering(flag_values):
    line = warp_line(flip=True, **flag_values)
    assert np.corrcoef(line.steering, line.path.sum(axis=1))[0, 1] > 0.99


def test_offset_moves_the_near_road():
    line = warp_line(offset=0.5)
    assert np.abs(line.near).mean() > 4 * np.abs(line.far).mean()
    # At one side camera's offset, the ground shifts by 0.63 pixels per row below the horizon.
    side_camera_shift = 0.63 * (CROP_ROWS[0] + NEAR_ROW - 60)
    assert line.steering == pytest.approx(0.2 * line.near / side_camera_shift, abs=0.01)


def test_curvature_moves_the_far_road():
    line = warp_line(bend=0.02)
    assert np.abs(line.far).mean() > 4 * np.abs(line.near).mean()


@pytest.mark.parametrize("trim", [0, 0.1])
def test_flip_mirrors_the_label_about_the_trim(trim):
    line = warp_line(column=200, steering=0.3, flip=True, rig=Rig(steering_trim=trim))
    assert set(np.round(line.near)) == {-40, 40}
    assert line.steering == pytest.approx(trim + 0.3 * line.near / 40, abs=1e-3)


@pytest.mark.parametrize("flag_values", POSE_FLAGS, ids=str)
def test_rigs_with_equivalent_frames_get_equal_labels(flag_values):
    """A longer lens at a lower height, on a car with a longer wheelbase, gives the same frames."""
    equivalent_rig = Rig(focal_length=138.6 * 1.5, camera_height=1.3 / 1.5, wheelbase=2.7 * 1.5)
    expected = warp_line(**flag_values)
    line = warp_line(rig=equivalent_rig, **flag_values)
    assert line.near + line.far == pytest.approx(expected.near + expected.far, rel=0.1, abs=1)
    assert line.steering == pytest.approx(expected.steering, abs=1e-3)


def test_doubling_full_lock_halves_the_correction():
    expected = warp_line(yaw=0.1, offset=0.5).steering / 2
    assert warp_line(yaw=0.1, offset=0.5, rig=Rig(full_lock=50)).steering == pytest.approx(expected)


def test_widening_scales_the_label():
    line = warp_line(column=200, steering=0.3, widening=0.3)
    assert line.steering == pytest.approx(0.3 * line.near / 40, abs=0.005)
    assert np.ptp(line.steering) > 0.1


def test_rotation_tilts_the_image_and_keeps_the_label():
    line = warp_line(steering=0.3, rotation=10)
    assert np.abs(line.near).max() > 5
    assert line.steering == pytest.approx(0.3)


@pytest.mark.parametrize(("filename", "expected_steering"), [("l0.jpg", 0.3), ("r0.jpg", -0.1)])
def test_side_camera_label_steers_toward_the_center(monkeypatch, filename, expected_steering):
    # Both functions read the image files, which this recording does not have.
    monkeypatch.setattr("pipeline.tasks.steering.task.compute_training_hashes", lambda images: "")
    monkeypatch.setattr("pipeline.tasks.steering.dataset.find_incidents", lambda recording: [])
    examples = SteeringTask(make_steering_dataset(make_recording(np.full(100, 0.1))), make_recipe()).examples
    [index] = np.flatnonzero(examples.images == filename)
    labels = {name: examples.labels[name][index] for name in ("steering", "camera_offset")}
    assert warp_line(**labels).steering == pytest.approx(expected_steering, abs=0.005)


def test_mask_does_not_show_the_direction_of_a_shift():
    frames = tf.random.stateless_uniform([1, 8, 40, 3], [1, 2], maxval=255)
    x, y = make_grid((8, 40))
    mean_color = frames.numpy().mean(axis=(1, 2))
    left_mask, right_mask = (
        np.isclose(sample_with_mask(frames, x + shift, y + 0 * x), mean_color).all(axis=-1) for shift in (-0.2, 0.2)
    )
    assert left_mask.mean() == pytest.approx(0.2)
    np.testing.assert_array_equal(left_mask, right_mask)


@pytest.fixture
def paired_task(monkeypatch):
    monkeypatch.setattr("pipeline.tasks.steering.task.compute_training_hashes", lambda images: "")
    monkeypatch.setattr("pipeline.tasks.steering.dataset.find_incidents", lambda recording: [])
    recipe = make_recipe(pair_weight=2, throttle_weight=0, path_weight=0)
    return SteeringTask(make_steering_dataset(make_recording(np.full(100, 0.1))), recipe)


def test_partners_are_the_other_cameras_of_the_same_row(paired_task):
    examples = paired_task.examples
    [index] = np.flatnonzero(examples.images == "l7.jpg")
    assert sorted(examples.images[examples.partner_indices[index]]) == ["c7.jpg", "r7.jpg"]


def test_pair_loss_ignores_an_error_that_both_cameras_share(paired_task):
    # The pairs are examples 0 and 2, and 1 and 3. The last example has no partner.
    errors = np.array([0.5, 0.1, 0.5, -0.1, 0.3], np.float32)
    loss = paired_task.compute_loss({"steering": tf.zeros(5)}, {"prediction": tf.constant(errors[:, None])})
    assert loss.numpy() - errors**2 == pytest.approx([0, 0.08, 0, 0.08, 0], abs=1e-6)
