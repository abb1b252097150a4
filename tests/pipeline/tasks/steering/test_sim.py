"""View synthesis, the replay, road edge measurement, the speed sweep and the built-in track."""

import math

import numpy as np
import pytest

from benchmarks.controls import RoadlessSegment, drive_as_recorded
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.models import SteeringExport, make_policy
from pipeline.tasks.steering.sim.circuit import Circuit, generate_test_circuits
from pipeline.tasks.steering.sim.closed_loop import check_synthetic_views, list_test_speeds, run_speed_sweep
from pipeline.tasks.steering.sim.environment import Action, RolloutStep, run_rollout, steer_straight
from pipeline.tasks.steering.sim.render import Renderer
from pipeline.tasks.steering.sim.replay import ReplayEnvironment, find_replay_segments
from pipeline.tasks.steering.sim.road_edges import FALLBACK_MARGIN, RoadEdges, measure_road_edges
from pipeline.tasks.steering.sim.track import FRAME_SECONDS, Lap, compute_expert_steering, compute_safe_speed
from tests.support import make_recording

RIG = Rig()
ROAD_REGION = np.s_[85:130, 70:250]
SPEED_MPH = 30
STEP_METERS = SPEED_MPH * METERS_PER_SECOND_PER_MPH * FRAME_SECONDS


class SpeedLimitedEnvironment:
    """An episode of one step, which is a departure above `max_speed`."""

    def __init__(self, speed, max_speed, seconds):
        self.speed = speed
        self.is_finished = False
        self.render_view = None
        self._step = RolloutStep(seconds, 0, 1, 0, 0, speed, speed > max_speed, "location")

    def apply_action(self, action):
        self.is_finished = True
        return self._step


@pytest.fixture(scope="module")
def real_recording(shared):
    return read_recordings([str(shared / "udacity-sample")])


def compute_road_difference(first_frame, second_frame):
    return np.abs(first_frame[ROAD_REGION].astype(float) - second_frame[ROAD_REGION]).mean()


def make_straight_replay(row_count, left=2.0, right=2.0):
    """Returns a replay of a straight road whose edges are `left` and `right` meters from the driver."""
    [segment] = find_replay_segments(make_recording(np.zeros(row_count), speed=SPEED_MPH))
    segment.edges = RoadEdges(np.full(row_count, left), np.full(row_count, right), np.ones(row_count, bool))
    return ReplayEnvironment(segment, SPEED_MPH)


def measure_edges_on_circuit(circuit, has_road=True):
    """Returns the edges that are measured from a weaving driver's frames, and that driver's true offsets."""
    lap = Lap(circuit, RIG, 0.3, SPEED_MPH)
    renderer = Renderer(circuit, RIG, has_road)
    frames = []
    headings = []
    offsets = []
    while not lap.is_finished:
        frames.append(renderer.render_view(lap.position, lap.heading))
        headings.append(lap.heading)
        offsets.append(lap.offset)
        lap.apply_action(Action(compute_expert_steering(RIG, lap.lane_pose, 1.5 * math.sin(lap.meters / 20))))
    edges = measure_road_edges(frames.__getitem__, STEP_METERS * np.arange(len(frames)), np.array(headings), RIG)
    return edges, np.array(offsets)


@pytest.mark.slow
@pytest.mark.parametrize("camera", [1, 2])
def test_synthetic_view_matches_the_real_side_camera_best_at_its_offset(real_recording, camera):
    offset_factors = np.array([1, 0.85, 1.15, 0, -1])
    errors = np.zeros(len(offset_factors))
    for row in range(0, len(real_recording), 20):
        center_frame = real_recording.read_frame(row)
        side_frame = real_recording.read_frame(row, camera)
        views = [RIG.synthesize_view(center_frame, offset, 0) for offset in RIG.camera_offsets[camera] * offset_factors]
        errors += [compute_road_difference(view, side_frame) for view in views]
    assert errors.argmin() == 0
    assert errors[0] < 0.7 * errors[3]


def test_synthetic_view_matches_a_render_from_the_same_pose():
    circuit = Circuit(2)
    renderer = Renderer(circuit, RIG)
    original = renderer.render_view(circuit.points[0], circuit.headings[0])
    expected = renderer.render_view(circuit.points[0] + 0.4 * circuit.normals[0], circuit.headings[0] + 0.08)
    view = RIG.synthesize_view(original, 0.4, 0.08)
    assert compute_road_difference(view, expected) < 0.25 * compute_road_difference(original, expected)


@pytest.mark.parametrize(("offset", "yaw"), [(0, 0.2), (1.5, 0), (-1, -0.1)])
def test_synthetic_view_has_no_seam_and_keeps_the_bonnet(offset, yaw):
    frame = np.broadcast_to(np.linspace(50, 250, RIG.width).astype(np.uint8)[:, None], (*RIG.frame_size, 3)).copy()
    view = RIG.synthesize_view(frame, offset, yaw)
    assert np.abs(np.diff(view.astype(int), axis=1)).max() <= 2
    assert np.array_equal(view[RIG.bonnet_row :], frame[RIG.bonnet_row :])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_measured_road_edges_match_the_true_ones(seed):
    circuit = Circuit(seed)
    edges, offsets = measure_edges_on_circuit(circuit)
    assert edges.is_measured.mean() > 0.8
    # The drawn boundaries range from a marking 0.5 m inside the edge to a shoulder 1.2 m outside it.
    for errors in (edges.left - (circuit.half_width + offsets), edges.right - (circuit.half_width - offsets)):
        assert np.quantile(np.abs(errors[edges.is_measured]), 0.9) < 0.7
    center_errors = (edges.left - edges.right) / 2 - offsets
    assert np.abs(center_errors[edges.is_measured]).mean() < 0.2


@pytest.mark.slow
def test_bare_ground_has_no_measured_edges_and_gets_the_fallback_margin():
    edges, _ = measure_edges_on_circuit(Circuit(1), has_road=False)
    assert edges.is_measured.mean() < 0.2
    assert np.median([edges.left, edges.right]) >= FALLBACK_MARGIN * RIG.camera_height - 1e-6


def measure_edges_of_straight_road(line_offsets, dashed_offset, driver_offsets=(0,) * 60, shadow_meters=(0, 0)):
    """Returns the edges of a straight road with solid lines and a dashed one. Offsets are meters to the right."""
    columns, rows = np.meshgrid(np.arange(RIG.width) + 0.5, np.arange(RIG.height) + 0.5)
    right, down, ahead = RIG.unproject_pixel(columns, rows)
    scale = RIG.camera_height / np.maximum(down, 1e-3)
    distances = STEP_METERS * np.arange(len(driver_offsets))

    def render_frame(index):
        ground_offsets = right * scale + driver_offsets[index]
        meters = ahead * scale + distances[index]
        is_painted = (np.abs(ground_offsets - dashed_offset) < 0.1) & (meters % 9 < 3)
        for offset in line_offsets:
            is_painted |= np.abs(ground_offsets - offset) < 0.1
        is_beside_shadow = (meters > shadow_meters[0]) & (meters < shadow_meters[1])
        is_painted &= ~is_beside_shadow | (ground_offsets > 0)  # The left line is hidden there.
        is_shaded = is_beside_shadow & (ground_offsets > -1)
        brightness = np.where(is_painted, 230, 90) * np.where(is_shaded, 0.35, 1)
        return np.dstack([brightness] * 3).astype(np.uint8)

    return measure_road_edges(render_frame, distances, np.zeros(len(distances)), RIG)


def test_dashed_line_is_no_edge():
    edges = measure_edges_of_straight_road(line_offsets=(-4.5, 1.8), dashed_offset=-1.4)
    assert np.median(edges.left) == pytest.approx(4.5, abs=0.3)
    assert np.median(edges.right) == pytest.approx(1.8, abs=0.3)


def test_margin_opposite_a_measured_edge_extends_over_clear_ground():
    edges = measure_edges_of_straight_road(line_offsets=(1.8,), dashed_offset=-1.4)
    assert edges.is_measured.mean() < 0.1
    assert np.median(edges.left) > 1.5 * FALLBACK_MARGIN * RIG.camera_height


def test_shadow_along_the_road_is_no_edge():
    edges = measure_edges_of_straight_road(
        (-4, 4), dashed_offset=0, driver_offsets=np.zeros(160), shadow_meters=(100, 150)
    )
    assert edges.left.min() > 3.7


def test_shoulder_that_the_driver_veers_onto_is_not_the_road():
    # The road is 8 m wide, and the driver ends in the middle of a 2.4 m shoulder on its right.
    driver_offsets = np.interp(np.arange(160), [110, 130], [0, 5.2])
    edges = measure_edges_of_straight_road((-4, 4, 6.4), dashed_offset=0, driver_offsets=driver_offsets)
    assert np.median(edges.left[:80]) == pytest.approx(4, abs=0.3)
    assert edges.left[135:].min() > 5.2


@pytest.mark.parametrize(("steering", "edge_distance"), [(0.1, 2), (-0.1, 5)])
def test_replay_follows_the_bicycle_model_until_the_car_crosses_an_edge(steering, edge_distance):
    steps = run_rollout([make_straight_replay(100, left=5, right=2)], lambda _: [Action(steering)]).steps
    index = next(index for index, step in enumerate(steps) if step.is_departure)
    radius = 2.7 / math.tan(math.radians(2.5))
    assert (index + 1) * STEP_METERS == pytest.approx(math.sqrt(2 * edge_distance * radius), abs=STEP_METERS)
    assert steps[index].clearance < 0
    # The car is put back on the driver's path, which is 1.5 m to the right of the road's center.
    assert steps[index + 1].offset == pytest.approx(1.5, abs=0.1)


def test_replay_delays_commands():
    environment = make_straight_replay(10)
    environment.apply_action(Action(0))
    offsets = [environment.apply_action(Action(0.5)).offset for _ in range(3)]
    assert offsets[0] == pytest.approx(0, abs=1e-6)
    assert offsets[2] > 0.1


def test_replay_skips_a_nearly_stationary_car():
    assert find_replay_segments(make_recording(np.zeros(100), speed=3)) == []


def test_replay_splits_a_long_drive_into_equal_segments():
    assert [len(segment.rows) for segment in find_replay_segments(make_recording(np.zeros(750)))] == [250] * 3


def test_nan_steering_is_a_departure_at_every_step():
    metrics = run_rollout([make_straight_replay(11)], lambda _: [Action(math.nan)]).to_json()
    assert metrics["interventions"] == 10
    assert metrics["steering_change_per_second"] == 0


@pytest.mark.slow
def test_replay_of_a_real_recording_separates_driving_from_the_controls(real_recording, steering_model):
    segments = find_replay_segments(real_recording)
    model_policy = make_policy(SteeringExport(steering_model))

    def make_environments(speed=SPEED_MPH):
        return [ReplayEnvironment(segment, speed) for segment in segments]

    straight_count = len(run_rollout(make_environments(), steer_straight).departures)
    assert straight_count >= 10
    # Open-loop steering cannot correct for the command delay, which is shorter than a step at this speed.
    assert len(drive_as_recorded(make_environments(speed=3)).departures) == 0
    assert len(run_rollout(make_environments(), model_policy).departures) <= 2
    roadless_environments = [ReplayEnvironment(RoadlessSegment(segment), SPEED_MPH) for segment in segments]
    assert len(run_rollout(roadless_environments, model_policy).departures) >= 0.75 * straight_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steering", "expected_ratio", "is_expected_faithful"),
    [
        pytest.param([0.1, -0.1, 0.1, -0.1], 1, True, id="equal response"),
        pytest.param([0.02, -0.02, 0.2, -0.2], 5.5, False, id="stronger on synthetic views"),
        pytest.param([0.2, -0.2, -0.1, 0.1], 0.25, False, id="weaker on synthetic views"),
        pytest.param([0, 0, 0.2, -0.2], None, False, id="no real response"),
    ],
)
def test_view_check_compares_synthetic_and_real_responses(laps, steering, expected_ratio, is_expected_faithful):
    """`steering` is for the real left and right views, and then the synthetic left and right views."""
    segments = find_replay_segments(read_recordings([str(laps)]))
    check = check_synthetic_views(segments, lambda views: np.resize(steering, len(views)))
    assert check.ratio == pytest.approx(expected_ratio)
    assert check.is_faithful is is_expected_faithful


def test_view_check_needs_side_cameras():
    segments = find_replay_segments(make_recording(np.zeros(100), sides=False))
    assert check_synthetic_views(segments, lambda views: np.zeros(len(views))) is None


@pytest.mark.parametrize(
    ("first_speed", "max_clean_speed", "seconds", "expected_speed"),
    [
        pytest.param(30, 22, 600, 20, id="fastest clean speed"),
        pytest.param(22, 22, 600, 22, id="first speed"),
        pytest.param(30, 9, 600, 9, id="stock script's speed"),
        pytest.param(30, 9, 1, 9, id="stock script's speed after a high departure rate"),
        pytest.param(7, 7, 600, 7, id="slower recording"),
    ],
)
def test_speed_sweep_returns_the_first_clean_speed(first_speed, max_clean_speed, seconds, expected_speed):
    def make_environments(speed):
        return [SpeedLimitedEnvironment(speed, max_clean_speed, seconds)]

    result = run_speed_sweep(make_environments, steer_straight, list_test_speeds(first_speed), RIG)
    assert result.is_clean
    assert result.speed == expected_speed


def test_speed_sweep_that_is_never_clean_ends_at_9_mph():
    speeds = list_test_speeds(30)
    result = run_speed_sweep(lambda speed: [SpeedLimitedEnvironment(speed, 8, 600)], steer_straight, speeds, RIG)
    assert not result.is_clean
    assert result.speed == 9


@pytest.mark.slow
def test_expert_follows_every_circuit_and_steering_straight_does_not():
    circuits = generate_test_circuits(5)
    assert drive_as_recorded([Lap(circuit, RIG) for circuit in circuits]).cross_track_error < 0.15
    for circuit in circuits:
        assert run_rollout([Lap(circuit, RIG)], steer_straight).departures


@pytest.mark.slow
def test_circuits_are_deterministic_and_differ_by_seed():
    frame, repeated_frame, other_frame = (Lap(Circuit(seed), RIG).render_view() for seed in (5, 5, 6))
    assert np.array_equal(frame, repeated_frame)
    assert compute_road_difference(frame, other_frame) > 5


def test_circuits_curve_in_both_directions():
    for circuit in generate_test_circuits(5):
        assert circuit.curvatures.min() < -0.005
        assert circuit.curvatures.max() > 0.005


def test_policy_observes_the_speed_and_controls_the_throttle():
    def hold_10_mph(observations):
        return [Action(0, throttle=float(observation.speed < 10)) for observation in observations]

    rollout = run_rollout([Lap(Circuit(0), RIG, lap_count=0.1, speed=0)], hold_10_mph)
    assert rollout.steps[-1].speed == pytest.approx(10, abs=1.5)


@pytest.mark.slow
def test_hard_circuit_cannot_be_driven_at_top_speed():
    circuit = Circuit(0, is_hard=True)
    safe_speed = compute_safe_speed(circuit, circuit.curvatures)
    assert drive_as_recorded([Lap(circuit, RIG, speed=30)]).departures
    assert not drive_as_recorded([Lap(circuit, RIG, speed=safe_speed)]).departures


def test_skyline_moves_on_hills_and_is_the_horizon_on_a_flat_circuit():
    def compute_skyline_rows(circuit, rig):
        renderer = Renderer(circuit, rig)
        poses = zip(circuit.points[::40], circuit.headings[::40], strict=True)
        return [rig.height - len(renderer.compute_ground_distances(*pose)) for pose in poses]

    assert np.ptp(compute_skyline_rows(Circuit(0, is_hard=True), RIG)) > 12
    assert set(compute_skyline_rows(Circuit(0), Rig(160, 120, 120, focal_length=90, horizon_row=50))) == {50}


@pytest.mark.parametrize("throttle", [-0.2, -1])
def test_brake_saturates_at_the_simulator_deceleration(throttle):
    step = Lap(Circuit(0), RIG).apply_action(Action(0, throttle), seconds=0.5)
    assert step.speed == pytest.approx(30 - 15.5 / 2)


def test_negative_throttle_reverses_a_slow_car():
    assert Lap(Circuit(0), RIG, speed=3).apply_action(Action(0, throttle=-1), seconds=1).speed < 0
