"""Runs in MetaDrive's virtual environment and serves the requests of `simulator.py`, which documents the protocol.

It uses MetaDrive's engine, road blocks and vehicle without the Gym environment, which renders and runs sensors on every
step. In MetaDrive's lane coordinates, y and headings are positive to the right. In Panda3D's scene and for the wheel
angle, they are positive to the left.
"""

import bisect
import io
import json
import math
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from metadrive.component.lane.circular_lane import CircularLane
from metadrive.component.pgblock.curve import Curve
from metadrive.component.pgblock.first_block import FirstPGBlock
from metadrive.component.road_network.node_road_network import NodeRoadNetwork
from metadrive.component.vehicle.vehicle_type import StaticDefaultVehicle
from metadrive.constants import BKG_COLOR, CamMask
from metadrive.engine.core.physics_world import PhysicsWorld
from metadrive.engine.engine_utils import initialize_engine
from metadrive.envs.metadrive_env import MetaDriveEnv
from metadrive.utils.space import Parameter
from panda3d.core import AntialiasAttrib, FrameBufferProperties, NodePath, Texture, Vec3, loadPrcFileData
from PIL import Image

RESPONSE_FILE_DESCRIPTOR = 3
TICK_SECONDS = 0.01
METADRIVE_DEFAULT_TICK_SECONDS = 0.02
METERS_PER_SECOND_PER_MPH = 0.44704
LANE_WIDTH_METERS = 4.5
FIRST_BLOCK_METERS = 50
MIN_ROAD_METERS = 600
START_METERS = 5
CURVATURE_LOOKAHEAD_METERS = 2
CRUISE_GAIN = 10  # throttle per m/s below the target speed
SUSPENSION_SETTLING_TICKS = 200
JPEG_QUALITY = 75


def generate_curves(seed: int) -> Iterator[dict[str, float]]:
    """Yields the parameters of curve blocks, each an arc followed by a straight, within MetaDrive's default ranges."""
    rng = random.Random(str(seed))  # An integer seed would lose its sign.
    heading_degrees = 0.0
    while True:
        turn_degrees = rng.choice((-1, 1)) * rng.uniform(45, 135)
        # A road whose heading stays within 90 degrees cannot cross itself, which avoids MetaDrive's slow search.
        if abs(heading_degrees + turn_degrees) <= 90:
            heading_degrees += turn_degrees
            yield {
                Parameter.dir: int(turn_degrees > 0),
                Parameter.angle: abs(turn_degrees),
                Parameter.radius: rng.uniform(25, 60),
                Parameter.length: rng.uniform(40, 80),
            }


class GeneratedRoad:
    """The scenery of one seeded road, and its right lane as a chain of straights and arcs. Distances are in meters."""

    def __init__(self, seed: int, scene: NodePath) -> None:
        self.seed = seed
        np.random.seed(seed % 2**32)  # MetaDrive randomizes the heights of the road surface and the curbs.
        # In the car's physics world, the curb would deflect the car before its center had left the lane.
        self._physics_world = PhysicsWorld()
        network = NodeRoadNetwork()
        first_block = FirstPGBlock(network, LANE_WIDTH_METERS, 1, scene, self._physics_world, FIRST_BLOCK_METERS, True)
        self._blocks = [first_block]
        for curve_parameters in generate_curves(seed):
            block = Curve(len(self._blocks), self._blocks[-1].get_socket(0), network, 0, True)
            block.construct_from_config(curve_parameters, scene, self._physics_world)
            self._blocks.append(block)
            self._lanes = _list_lanes(network)
            self._lane_starts = np.cumsum([-START_METERS, *(lane.length for lane in self._lanes[:-1])]).tolist()
            # The last straight is rendered but not driven, so that the camera never sees the end of the road.
            self.length = self._lane_starts[-1]
            if self.length >= MIN_ROAD_METERS:
                break

    def destroy_blocks(self) -> None:
        """Removes the road from the scene."""
        for block in self._blocks:
            block.detach_from_world(self._physics_world)
            block.destroy()

    def project_point(self, point: tuple[float, float], approximate_distance: float) -> tuple[float, float]:
        """Returns the distance along the road and the lateral offset of `point`, near `approximate_distance`."""
        lane_index = self._find_lane_index(approximate_distance)
        distance_in_lane, offset = self._lanes[lane_index].local_coordinates(point)
        return self._lane_starts[lane_index] + distance_in_lane, offset

    def get_pose(self, distance: float) -> tuple[float, float, float]:
        """Returns the x, y and heading in radians of the lane center at `distance` along the road."""
        lane_index = self._find_lane_index(distance)
        lane = self._lanes[lane_index]
        distance_in_lane = distance - self._lane_starts[lane_index]
        x, y = lane.position(distance_in_lane, 0)
        return x, y, lane.heading_theta_at(distance_in_lane)

    def get_curvature(self, distance: float) -> float:
        """Returns the signed curvature in 1/meters at `distance` along the road."""
        lane = self._lanes[self._find_lane_index(distance)]
        return lane.direction / lane.radius if isinstance(lane, CircularLane) else 0.0

    def _find_lane_index(self, distance: float) -> int:
        return max(bisect.bisect(self._lane_starts, distance) - 1, 0)


def _list_lanes(network: NodeRoadNetwork) -> list[Any]:
    lanes = []
    node = FirstPGBlock.NODE_1
    while node in network.graph:
        # Each node has exactly one successor, which one lane leads to.
        [(node, [lane])] = network.graph[node].items()
        lanes.append(lane)
    return lanes


class HeadlessVehicle(StaticDefaultVehicle):
    """MetaDrive's default vehicle, without a visual model or sensors."""

    render = False

    def _add_modules_for_vehicle(self) -> None:
        pass

    def apply_controls(self, wheel_degrees: float, throttle: float) -> None:
        """Sets the wheel angle, positive to the right, and the throttle in [-1, 1] for the next tick."""
        self._set_action((-wheel_degrees / self.max_steering, throttle))
        # Bullet applies the brake as an impulse per tick, so shorter ticks would make it stronger.
        for wheel in self.wheels:
            wheel.setBrake(wheel.getBrake() * TICK_SECONDS / METADRIVE_DEFAULT_TICK_SECONDS)


class Simulation:
    """The engine, the car and the current road. Each public method handles one request and returns its response."""

    def __init__(self) -> None:
        config = MetaDriveEnv(
            {
                "image_observation": True,
                "multi_thread_render": False,  # It would deliver each image one frame late.
                "disable_model_compression": True,
                "global_light": False,
                "show_skybox": False,
                "show_interface": False,
                "show_fps": False,
            }
        ).config
        loadPrcFileData("", "framebuffer-multisample 0\nmultisamples 0\nmodel-cache-dir\nsync-video 0")
        self._engine = initialize_engine(config)
        self._engine.render.setShaderOff(1)
        self._engine.render.setAntialias(AntialiasAttrib.MNone, 1)
        self._engine.world_light.direction_np.node().setShadowCaster(False)
        self._engine.world_light.step((0, 0))
        for window in self._engine.graphicsEngine.getWindows():
            window.setActive(False)
        self._loaded_road: GeneratedRoad | None = None
        self._car = HeadlessVehicle(config["vehicle_config"], random_seed=0)
        self._car.dynamic_nodes.attach_to_physics_world(self._engine.physics_world.dynamic_world)
        # The suspension settles once, so that the car can later be placed anywhere without bouncing.
        self._car.origin.setZ(self._car.HEIGHT / 2)
        for _ in range(SUSPENSION_SETTLING_TICKS):
            self._step_physics()
        self._resting_height = self._car.origin.getZ()
        self._resting_pitch = self._car.origin.getP()
        self._distance = 0.0  # meters along the road
        self._cruise_speed = 0.0  # m/s

    @property
    def _road(self) -> GeneratedRoad:
        assert self._loaded_road is not None, "no road is loaded; call reset() first"
        return self._loaded_road

    def mount_camera(
        self, width: int, height: int, focal_length: float, horizon_row: float, camera_height: float
    ) -> bytes:
        """Creates the offscreen camera from the fields of `simulator.CameraConfig`. The response is empty."""
        self._frame_texture = Texture()
        properties = FrameBufferProperties()
        properties.setRgbaBits(8, 8, 8, 8)
        properties.setDepthBits(24)
        buffer = self._engine.win.makeTextureBuffer(
            "camera", int(width), int(height), self._frame_texture, True, properties
        )
        buffer.setClearColor((*BKG_COLOR, 1))
        self._camera = self._engine.makeCamera(buffer, mask=CamMask.RgbCam)
        self._camera_mount = self._engine.render.attachNewNode("mount")
        self._camera.reparentTo(self._camera_mount)
        self._camera.setZ(camera_height)
        self._camera.setP(math.degrees(math.atan2(horizon_row - height / 2, focal_length)))
        lens = self._camera.node().getLens()
        lens.setFilmSize(width, height)
        lens.setFocalLength(focal_length)
        lens.setNearFar(min(camera_height / 2, 0.5), 20000)
        return b""

    def reset(self, road_seed: int, speed_mph: float) -> bytes:
        """Places the car at the start of the road generated from `road_seed`, and returns its state as JSON."""
        if self._loaded_road is None or self._loaded_road.seed != road_seed:
            if self._loaded_road is not None:
                self._loaded_road.destroy_blocks()
            self._loaded_road = GeneratedRoad(road_seed, self._engine.worldNP)
            for texture in self._engine.render.findAllTextures():
                texture.setAnisotropicDegree(1)
        self._distance = 0.0
        self._cruise_speed = speed_mph * METERS_PER_SECOND_PER_MPH
        self._recenter_car(self._cruise_speed)
        return self._serialize_state(has_departed=False)

    def render_frame(self, lateral_offset: float) -> bytes:
        """Returns a JPEG from a camera that is `lateral_offset` meters right of the car's centerline."""
        car_node = self._car.origin
        self._camera_mount.setPosHpr(car_node.getX(), car_node.getY(), 0, car_node.getH(), 0, 0)
        self._camera.setX(lateral_offset)
        self._engine.graphicsEngine.renderFrame()
        size = (self._frame_texture.getXSize(), self._frame_texture.getYSize())
        # Panda3D stores pixels in BGR order, starting with the bottom row.
        image = Image.frombytes("RGB", size, bytes(self._frame_texture.getRamImage()), "raw", "BGRX", 0, -1)
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=JPEG_QUALITY)
        return encoded.getvalue()

    def step(self, wheel_degrees: float, throttle: float | None, tick_count: int) -> bytes:
        """Simulates `tick_count` ticks and returns the state as JSON. A `throttle` of None holds the cruise speed."""
        has_departed = False
        for _ in range(tick_count):
            cruise_throttle = min(max(CRUISE_GAIN * (self._cruise_speed - self._get_speed()), -1), 1)
            self._car.apply_controls(wheel_degrees, cruise_throttle if throttle is None else throttle)
            self._step_physics()
            self._distance, offset = self._locate_car()
            has_departed |= abs(offset) > LANE_WIDTH_METERS / 2
        if has_departed:
            self._recenter_car(self._get_speed())
        return self._serialize_state(has_departed)

    def _step_physics(self) -> None:
        # With substeps, which MetaDrive uses by default, Bullet reports the pose of the previous tick.
        self._engine.physics_world.dynamic_world.doPhysics(TICK_SECONDS, 0)

    def _get_speed(self) -> float:
        return self._car.body.getLinearVelocity().getXy().length()

    def _locate_car(self) -> tuple[float, float]:
        return self._road.project_point((self._car.origin.getX(), -self._car.origin.getY()), self._distance)

    def _recenter_car(self, speed: float) -> None:
        x, y, heading = self._road.get_pose(self._distance)
        self._car.origin.setPosHpr(x, -y, self._resting_height, -math.degrees(heading) - 90, self._resting_pitch, 0)
        self._car.body.setLinearVelocity(Vec3(math.cos(heading), -math.sin(heading), 0) * speed)
        self._car.body.setAngularVelocity(Vec3(0, 0, -speed * self._road.get_curvature(self._distance)))

    def _serialize_state(self, has_departed: bool) -> bytes:
        distance, offset = self._locate_car()
        _, _, lane_heading = self._road.get_pose(distance)
        state = {
            "offset": float(offset),
            "yaw": math.remainder(self._car.heading_theta - lane_heading, math.tau),
            "curvature": float(self._road.get_curvature(distance + CURVATURE_LOOKAHEAD_METERS)),
            "speed": self._get_speed() / METERS_PER_SECOND_PER_MPH,
            "distance": float(distance),
            "has_departed": bool(has_departed),
            "is_finished": bool(distance >= self._road.length),
        }
        return json.dumps(state).encode()


def main() -> None:
    simulation = Simulation()
    with os.fdopen(RESPONSE_FILE_DESCRIPTOR, "wb") as response_pipe:
        for line in sys.stdin:
            method_name, *arguments = json.loads(line)
            response = getattr(simulation, method_name)(*arguments)
            response_pipe.write(b"%d\n%b" % (len(response), response))
            response_pipe.flush()
    os._exit(0)  # There is no state to save, and destroying the scene is slow.


if __name__ == "__main__":
    main()
