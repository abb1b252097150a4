"""Round trips of the rig's projection, steering model and serialization."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tasks.steering.calibration.rig import Rig


@pytest.mark.parametrize("barrel", [0.0, 0.1, 0.4])
@given(
    focal_length=st.floats(110, 340),
    horizon_row=st.floats(20, 110),
    column=st.floats(0, 320),
    row=st.floats(0, 160),
)
def test_pixel_to_ray_to_pixel_round_trip(barrel, focal_length, horizon_row, column, row):
    rig = Rig(focal_length=focal_length, horizon_row=horizon_row, barrel=barrel)
    assert rig.project_ray(*rig.unproject_pixel(column, row)) == pytest.approx((column, row), abs=1e-6)


@given(wheelbase=st.floats(0.1, 5), full_lock=st.floats(1, 55), trim=st.floats(-0.5, 0.5), steering=st.floats(-1, 1))
def test_steering_to_curvature_to_steering_round_trip(wheelbase, full_lock, trim, steering):
    rig = Rig(wheelbase=wheelbase, full_lock=full_lock, steering_trim=trim)
    assert rig.compute_steering(np, rig.compute_curvature(steering)) == pytest.approx(steering, abs=1e-9)


def test_rig_to_json_to_rig_round_trip():
    rig = Rig(horizon_row=70.5, barrel=0.25, nominal_speed=13)
    assert Rig.from_json(rig.to_json()) == rig
