"""Opens a page on which you can watch the car, take over, retrain, and manage recordings and models.

It starts the local server and the bridge, or attaches to those that already listen on their ports.
"""

import asyncio
import threading
import webbrowser
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.dashboard.app import Dashboard, Ports
from pipeline.dashboard.catalog import list_children
from pipeline.dashboard.model_listing import find_live_version
from pipeline.dashboard.workspace import Workspace
from pipeline.data.sources import resolve_existing_path
from roadcraft.cli import run_command
from roadcraft.errors import UserError
from roadcraft.flags import format_arguments, option
from roadcraft.signals import StopRequest, defer_stop_signals
from serving import repository

# Where `pipeline.fetch` writes by default.
_DEFAULT_DATA_DIRECTORY = Path("data")
_STOP_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class DashboardConfig:
    """The flags of `python -m pipeline.dashboard`."""

    port: int = option(8400, "The page's port on 127.0.0.1; 0 selects a free one.", high=65535)
    bridge_port: int = option(4567, "The bridge's port; 0 starts one on a free port.", high=65535)
    server_port: int = option(8500, "The model server's gRPC port; 0 starts one on a free port.", high=65535)
    run_dir: str = option("runs", "The parent of each run's directory.")
    export_dir: str = option("exports", "The model repository.")
    record_dir: str = option("recordings", "The directory of recordings. Takeovers are saved in its corrections/.")
    data: tuple[str, ...] = option((), "Further recordings and datasets to list. Default: everything in data/.")
    browser: bool = option(True, "Open the page in the default browser.")
    model_name: str = option("", "As for the bridge: the model to drive with.")
    simulator: Literal["udacity", "donkey"] = option("udacity", "As for the bridge: the simulator to drive.")
    simulator_address: str = option("", "As for the bridge: HOST:PORT of the Donkey simulator.")
    scene: str = option("", "As for the bridge: the scene that the Donkey simulator loads.")

    def __post_init__(self) -> None:
        if (self.simulator_address or self.scene) and self.simulator != "donkey":
            raise UserError(f"--simulator_address and --scene need --simulator=donkey; got {self.simulator}")
        ports = [port for port in (self.port, self.bridge_port, self.server_port) if port]
        if len(set(ports)) < len(ports):
            raise UserError(f"--port, --bridge_port and --server_port must differ; got {ports}")


def main(config: DashboardConfig) -> None:
    """Serves the page until a stop signal arrives."""
    workspace = _create_workspace(config)
    bridge_flags = format_arguments(
        model_name=config.model_name or None,
        simulator=config.simulator,
        scene=config.scene or None,
        simulator_address=config.simulator_address or None,
    )
    dashboard = Dashboard(workspace, Ports(config.port, config.bridge_port, config.server_port), bridge_flags)
    # The warm-up has the frames of Udacity's simulator.
    base_export = (
        find_live_version(workspace, config.model_name or "steering") if config.simulator == "udacity" else None
    )
    with defer_stop_signals() as stop_request:
        asyncio.run(_serve_until_stopped(dashboard, base_export, stop_request, config.browser))


def _create_workspace(config: DashboardConfig) -> Workspace:
    directories = {name: Path(getattr(config, name)).expanduser() for name in ("run_dir", "export_dir", "record_dir")}
    for name, directory in directories.items():
        if directory.exists() and not directory.is_dir():
            raise UserError(f"--{name} must be a directory; got the file {directory}")
    data_paths = list(map(resolve_existing_path, config.data)) or list_children(_DEFAULT_DATA_DIRECTORY)
    if not directories["export_dir"].exists():
        repository.create_repository(directories["export_dir"])
    return Workspace(directories["run_dir"], directories["export_dir"], directories["record_dir"], tuple(data_paths))


async def _serve_until_stopped(
    dashboard: Dashboard, base_export: Path | None, stop_request: StopRequest, opens_browser: bool
) -> None:
    async with dashboard.serve() as url:
        dashboard.job_queue.warm_up_worker(base_export)
        print(f"Listening on {url}\nOpen that address in a browser. Press Ctrl-C to stop.", flush=True)
        if opens_browser:
            # Some browsers' commands return only when their window is closed.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        while not stop_request.is_requested:
            await asyncio.sleep(_STOP_POLL_SECONDS)


if __name__ == "__main__":
    run_command(main, DashboardConfig())
