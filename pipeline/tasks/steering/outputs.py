"""The columns of a steering network's prediction, and the named outputs that an export computes from them."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from model.saved_model import Tensors
from pipeline.tasks.steering.sampling import PATH_STEP_COUNT, SLOWDOWN_RANGE, compute_curve_sharpness
from serving.card import SteeringCard

# The units of the path's columns: meters to the right for its start, and radians for each step's heading.
PATH_UNITS = (4.0, *[1.0] * PATH_STEP_COUNT)


class SteeringHead(NamedTuple):
    """The outputs beyond the steering that a network has. The fields are those of `SteeringCard`."""

    throttle_range: tuple[float, float, float] | None = None
    path_step_meters: float | None = None
    curve_slowdown: tuple[float, float] | None = None

    @classmethod
    def from_card(cls, card: SteeringCard) -> "SteeringHead":
        return cls(card.throttle_range, card.path_step_meters, card.curve_slowdown)

    @property
    def columns(self) -> dict[str, range]:
        """The prediction's columns, by output name."""
        columns = {"steering": range(1)}
        if self.throttle_range:
            columns["throttle"] = range(1, 2)
        if self.path_step_meters:
            columns["path"] = range(len(columns), len(columns) + len(PATH_UNITS))
        return columns

    @property
    def column_count(self) -> int:
        return sum(map(len, self.columns.values()))

    def split_prediction(self, prediction: tf.Tensor) -> Tensors:
        return {name: prediction[:, columns.start : columns.stop] for name, columns in self.columns.items()}

    def normalize_throttle(self, throttle: Any) -> Any:
        """Returns the throttle column's target, which is within -1 to 1 however little the driver varied it."""
        assert self.throttle_range
        low, mean, high = self.throttle_range
        return (throttle - mean) / max(high - low, 1e-3)

    def compute_outputs(self, prediction: tf.Tensor) -> Tensors:
        """Returns "steering" and "throttle", [n], and "path", [n, points, 2] in meters right of and ahead of the car.

        It uses only `keras.ops`, so that a .keras file can contain it.
        """
        columns = self.split_prediction(prediction)
        outputs = {"steering": ops.clip(columns["steering"][:, 0], -1, 1)}
        if self.throttle_range:
            low, mean, high = self.throttle_range
            outputs["throttle"] = ops.clip(mean + (high - low) * columns["throttle"][:, 0], low, high)
        if self.path_step_meters:
            start, headings = ops.split(columns["path"] * np.array(PATH_UNITS, np.float32), [1], axis=1)
            right = ops.concatenate([start, self.path_step_meters * ops.sin(headings)], axis=1)
            ahead = ops.concatenate([0 * start, self.path_step_meters * ops.cos(headings)], axis=1)
            outputs["path"] = ops.cumsum(ops.stack([right, ahead], axis=2), axis=1)
            if self.curve_slowdown:
                fraction, full_sharpness = self.curve_slowdown
                factor = 1 - fraction * ops.minimum(compute_curve_sharpness(headings) / full_sharpness, 1)
                # If the driver slowed too, the two reductions would add up to a throttle that can stall the car.
                min_throttle = min(low, mean * (1 - SLOWDOWN_RANGE[0]))
                outputs["throttle"] = ops.maximum(factor * outputs["throttle"], min_throttle)
        return outputs
