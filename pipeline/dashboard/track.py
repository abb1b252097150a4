"""Runs the built-in track as a simulator, in `python -m pipeline.drive --endless`."""

import asyncio
import random
from typing import Any

from pipeline.dashboard.services import Service, format_exit
from pipeline.tasks.steering.sim.circuit import FIRST_TEST_SEED
from pipeline.tasks.steering.sim.track import DEFAULT_CIRCUIT_COUNT
from roadcraft.concurrency import ServiceProcess
from roadcraft.errors import UserError


class BuiltinTrack:
    """At most one circuit, connected to `bridge`."""

    def __init__(self, bridge: Service) -> None:
        self._bridge = bridge
        self._lock = asyncio.Lock()
        self._child: ServiceProcess | None = None
        self._circuit: dict[str, Any] = {}

    async def start(self, is_hard: bool) -> None:
        """Replaces the current circuit with a random one."""
        if not self._bridge.is_listening:
            raise UserError(self._bridge.error or "the bridge is still starting; try again in a moment")
        # Generated laps have the lowest seeds, and a correction on an evaluation's circuit would leak into training.
        seed = random.randrange(DEFAULT_CIRCUIT_COUNT, FIRST_TEST_SEED)
        async with self._lock:
            await self._stop_child()
            flags = (f"--port={self._bridge.port}", f"--circuit={seed}", "--hard" if is_hard else "--nohard")
            self._child = ServiceProcess("pipeline.drive", "--endless", *flags)
            self._circuit = {"circuit": seed, "is_hard": is_hard}

    async def stop(self) -> None:
        async with self._lock:
            await self._stop_child()

    def to_json(self) -> dict[str, Any]:
        child = self._child
        if child and child.process.poll() is not None:
            return {"is_running": False, "error": format_exit("the built-in track", child)}
        return {"is_running": child is not None, "error": None, **self._circuit}

    async def _stop_child(self) -> None:
        if child := self._child:
            self._child = None
            await asyncio.shield(asyncio.to_thread(child.stop))
