"""Serves the export directory over TF Serving's gRPC and REST APIs, for machines without Docker or its image."""

import gc
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from roadcraft.cli import run_command
from roadcraft.errors import UserError
from roadcraft.flags import option
from roadcraft.signals import defer_stop_signals
from roadcraft.tensorflow_setup import import_tensorflow

_POLL_INTERVAL_SECONDS = 0.5
# A steering request takes the GIL several times, and by default would wait 5 ms for a busy thread each time.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0002


@dataclass(frozen=True)
class LocalServerConfig:
    """The flags of `python -m serving.local`."""

    export_dir: str = option("exports", "The directory of models to serve, laid out as MODEL/VERSION.")
    host: str = option("127.0.0.1", "The address to listen on. The APIs have no authentication.")
    port: int = option(8500, "The gRPC port; 0 selects a free one.", high=65535)
    rest_api_port: int | None = option(
        None, "The port of the REST API and the Prometheus metrics, usually 8501; 0 selects a free one.", high=65535
    )
    model_config_file: str = option(
        "", "A TF Serving model config, whose model_version_policy and version_labels apply to --export_dir's models."
    )


def main(config: LocalServerConfig) -> None:
    """Serves the models until a stop signal arrives."""
    export_dir = Path(config.export_dir).expanduser()
    if not export_dir.is_dir():
        raise UserError(f"{export_dir} is not a directory; train a model first, or give --export_dir")
    # Each session gets its own thread pool, so that a steering request never queues behind a scene's ops.
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "true"
    import_tensorflow(has_small_ops=True)
    from serving.server.core import ServerCore
    from serving.server.grpc_api import GrpcServer
    from serving.server.model_config import ModelConfigs
    from serving.server.watcher import ModelWatcher

    config_path = Path(config.model_config_file).expanduser() if config.model_config_file else None
    watcher = ModelWatcher(export_dir, ModelConfigs(config_path))
    core = ServerCore(watcher)
    grpc_server = GrpcServer(core, config.host, config.port)
    rest_server = None
    if config.rest_api_port is not None:
        from serving.server.rest_api import RestServer

        rest_server = RestServer(core, config.host, config.rest_api_port)
    # A garbage collection pass over TensorFlow's objects would delay a request by more than one frame interval.
    gc.freeze()
    watcher.sync_models()
    if not (watcher.servables or watcher.load_errors):
        print(f"No model in {export_dir} yet; one is served as soon as it appears.")

    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    with defer_stop_signals() as stop, grpc_server, rest_server or nullcontext():
        if rest_server:
            print(f"REST API and metrics at http://{config.host}:{rest_server.port}")
        print(f"Listening on {config.host}:{grpc_server.port}", flush=True)
        time.sleep(_POLL_INTERVAL_SECONDS)
        while not stop.is_requested:
            watcher.sync_models()
            time.sleep(_POLL_INTERVAL_SECONDS)


if __name__ == "__main__":
    run_command(main, LocalServerConfig())
