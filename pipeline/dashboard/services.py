"""Starts and supervises the model server and the bridge, or attaches to those that are already listening."""

import asyncio
import enum
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pipeline.dashboard.guards import LOOPBACK_ADDRESS
from roadcraft.concurrency import ServiceProcess
from roadcraft.errors import UserError

_POLL_SECONDS = 0.25
_RESTART_DELAY_SECONDS = 1
_MAX_RESTART_DELAY_SECONDS = 60


class ServiceState(enum.StrEnum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    ATTACHED = enum.auto()  # Another program started it, and the dashboard never stops it.
    FAILED = enum.auto()  # It is restarted after a delay.


class Service:
    """`python -m MODULE` on a loopback port, which messages call `name`.

    Attributes:
        port: The port. If it was 0, it is the selected one once the service has listened.
        error: The cause of the FAILED state.
    """

    def __init__(self, name: str, module: str, port: int) -> None:
        self._name = name
        self._module = module
        self.port = port
        self.state = ServiceState.STARTING
        self.error: str | None = None

    @property
    def is_listening(self) -> bool:
        return self.state in (ServiceState.RUNNING, ServiceState.ATTACHED)

    @property
    def address(self) -> str:
        return f"{LOOPBACK_ADDRESS}:{self.port}"

    async def wait_for_port(self) -> None:
        """Returns once `port` is known."""
        while not self.port:
            await asyncio.sleep(_POLL_SECONDS)

    async def supervise_process(self, flags: Sequence[str]) -> None:
        """Attaches to a listener on `port`, or else keeps a process with `flags` running until it is cancelled."""
        if self.port and await _is_listening(self.port):
            self.state = ServiceState.ATTACHED
            return
        restart_delay = _RESTART_DELAY_SECONDS
        while True:
            child = ServiceProcess(self._module, f"--port={self.port}", *flags)
            try:
                with suppress(UserError):  # It has exited, or hangs.
                    self.port = await asyncio.to_thread(getattr, child, "port")
                    self.state = ServiceState.RUNNING
                    self.error = None
                    restart_delay = _RESTART_DELAY_SECONDS
                    while child.process.poll() is None:
                        await asyncio.sleep(_POLL_SECONDS)
            finally:
                await asyncio.shield(asyncio.to_thread(child.stop))
            self.state = ServiceState.FAILED
            self.error = format_exit(self._name, child)
            await asyncio.sleep(restart_delay)
            restart_delay = min(2 * restart_delay, _MAX_RESTART_DELAY_SECONDS)

    def to_json(self) -> dict[str, Any]:
        return {"state": self.state, "port": self.port, "error": self.error}


def format_exit(name: str, child: ServiceProcess) -> str:
    """Returns why `child`, which is called `name` and has exited, ended."""
    exit_code = child.process.returncode
    if exit_code < 0:
        return f"{name} was ended by signal {-exit_code}"
    cause = f": {child.output[-1].removeprefix('error: ')}" if exit_code and child.output else ""
    return f"{name} ended with exit code {exit_code}{cause}"


async def _is_listening(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(LOOPBACK_ADDRESS, port)
    except OSError:
        return False
    writer.close()
    return True
