"""Assembles the web application, and runs it with the processes that it needs."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from aiohttp import web

from pipeline.dashboard import guards
from pipeline.dashboard.drive_relay import DriveRelay
from pipeline.dashboard.job_queue import JobQueue
from pipeline.dashboard.model_routes import ModelRoutes
from pipeline.dashboard.recording_routes import RecordingRoutes
from pipeline.dashboard.services import Service
from pipeline.dashboard.track import BuiltinTrack
from pipeline.dashboard.worker import Priority, Worker
from pipeline.dashboard.workspace import NotFoundError, Workspace
from roadcraft.errors import UserError
from roadcraft.images import MAX_FILE_BYTES
from serving import repository

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# The mimetypes module is not used, because a Windows registry may map .js to text/plain.
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Several threads wait for a worker or a service for minutes at a time.
_THREAD_COUNT = 32
_SHUTDOWN_TIMEOUT_SECONDS = 0.5


class _TrackRequest(msgspec.Struct, forbid_unknown_fields=True):
    is_hard: bool = False


@dataclass(frozen=True)
class Ports:
    """The loopback ports of the page, the bridge and the model server. 0 selects a free one."""

    page: int
    bridge: int
    server: int


class Dashboard:
    """The page's server and its child processes.

    Args:
        workspace: The directories that it may use.
        ports: Its own port, and those at which it attaches to a service or starts one.
        bridge_flags: Further flags of the bridge, if it starts one.
        is_low_priority: Whether jobs yield the CPU to every ordinary process.
    """

    def __init__(
        self, workspace: Workspace, ports: Ports, bridge_flags: Sequence[str] = (), is_low_priority: bool = True
    ) -> None:
        self._workspace = workspace
        self._port = ports.page
        self._bridge_flags = bridge_flags
        self._server = Service("the model server", "serving.local", ports.server)
        self._bridge = Service("the bridge", "bridge", ports.bridge)
        self._reader = Worker(Priority.LOW if is_low_priority else Priority.NORMAL)
        self._track = BuiltinTrack(self._bridge)
        self._relay = DriveRelay(self._bridge, workspace.export_directory)
        self.job_queue = JobQueue(Worker(Priority.IDLE if is_low_priority else Priority.NORMAL))

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Yields the page's URL once it listens. The services start in the background.

        Raises:
            UserError: If the page's port is in use.
        """
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREAD_COUNT))
        # A request that the page abandons, such as the analysis of a long recording, is cancelled.
        runner = web.AppRunner(
            self._create_app(), access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, guards.LOOPBACK_ADDRESS, self._port).start()
        except OSError as error:
            await runner.cleanup()
            raise UserError(f"cannot listen on --port={self._port} ({error.strerror}); give another") from None
        # These run in reverse: the page can start nothing more, and then the bridge brakes the car.
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.job_queue.close)
            stack.push_async_callback(self._reader.stop)
            stack.push_async_callback(self._track.stop)
            for supervisor in (self._supervise_server(), self._supervise_bridge()):
                stack.push_async_callback(_cancel_task, asyncio.create_task(supervisor))
            stack.push_async_callback(runner.cleanup)
            stack.push_async_callback(self._relay.close_sockets)
            yield f"http://{guards.LOOPBACK_ADDRESS}:{runner.addresses[0][1]}/"

    async def _supervise_server(self) -> None:
        await self._server.supervise_process([f"--export_dir={self._workspace.export_directory.absolute()}"])

    async def _supervise_bridge(self) -> None:
        await self._server.wait_for_port()
        corrections_flag = f"--corrections_dir={self._workspace.corrections_directory.absolute()}"
        await self._bridge.supervise_process(
            [f"--server={self._server.address}", corrections_flag, *self._bridge_flags]
        )

    def _create_app(self) -> web.Application:
        middlewares = [guards.reject_other_sites, guards.convert_errors]
        app = web.Application(middlewares=middlewares, client_max_size=MAX_FILE_BYTES)
        app.on_response_prepare.append(guards.add_security_headers)
        app.add_routes(
            [
                web.get("/", _get_static_file),
                web.get("/static/{name}", _get_static_file),
                web.get("/api/status", self._get_status),
                web.get("/api/drive", self._relay.serve_page),
                web.post("/api/track/start", self._start_track),
                web.post("/api/track/stop", self._stop_track),
                *RecordingRoutes(self._workspace, self._reader, self.job_queue).list_routes(),
                *ModelRoutes(self._workspace, self._reader, self.job_queue, self._server).list_routes(),
            ]
        )
        return app

    async def _get_status(self, _request: web.Request) -> web.Response:
        models = await asyncio.to_thread(repository.list_models, self._workspace.export_directory)
        return web.json_response(
            {
                "services": {"server": self._server.to_json(), "bridge": self._bridge.to_json()},
                "track": self._track.to_json(),
                "model_names": list(models),
                "jobs": [job.to_json() for job in self.job_queue.list_jobs()],
                "is_worker_warm": self.job_queue.is_warm,
            }
        )

    async def _start_track(self, request: web.Request) -> web.Response:
        await self._track.start((await guards.parse_request(request, _TrackRequest)).is_hard)
        return web.json_response(self._track.to_json())

    async def _stop_track(self, _request: web.Request) -> web.Response:
        await self._track.stop()
        return web.json_response(self._track.to_json())


async def _get_static_file(request: web.Request) -> web.Response:
    name = request.match_info.get("name", "index.html")
    for path in _STATIC_DIRECTORY.iterdir():
        if path.name == name and path.suffix in _CONTENT_TYPES:
            return web.Response(body=path.read_bytes(), content_type=_CONTENT_TYPES[path.suffix], charset="utf-8")
    raise NotFoundError(f"the page has no file {name!r}")


async def _cancel_task(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
