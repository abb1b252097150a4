"""Keeps the versions that the export directory and the model config call for loaded."""

import gc
import logging
import time
from pathlib import Path

from serving import repository
from serving.server.model_config import ModelConfigs
from serving.server.scheduler import Servable, load_servable

logger = logging.getLogger(__name__)

# A model's name and a version number.
ServableId = tuple[str, int]

_RETRY_INTERVAL_SECONDS = 5


class ModelWatcher:
    """Keeps the versions in `export_dir` that `model_configs` selects loaded: by default, the highest of each model.

    Like TF Serving, it tries no other version. If no selected version of a model loads, it keeps the loaded ones.

    Attributes:
        servables: The loaded versions. It is replaced and never modified, so other threads may iterate over it.
        load_errors: The cause of each failure to load a selected version. It is replaced likewise.
    """

    def __init__(self, export_dir: Path, model_configs: ModelConfigs | None = None) -> None:
        self._export_dir = export_dir
        self.model_configs = model_configs or ModelConfigs()
        self.servables: dict[ServableId, Servable] = {}
        self.load_errors: dict[ServableId, str] = {}
        self._retry_times: dict[ServableId, float] = {}

    def get_servables(self, model_name: str) -> dict[int, Servable]:
        """Returns the model's loaded versions, by version number."""
        return {version: servable for (name, version), servable in self.servables.items() if name == model_name}

    def sync_models(self) -> None:
        """Loads new versions, and unloads replaced versions and deleted models.

        A version is loaded and warmed up before it replaces the previous one, so no request waits or fails.
        """
        try:
            models = repository.list_models(self._export_dir)
        except FileNotFoundError:
            return  # A directory was deleted during the listing. The next call lists the remaining ones.
        selected_ids = {
            (name, version)
            for name, versions in models.items()
            for version in self.model_configs.select_versions(name, versions)
        }
        self.load_errors = {key: cause for key, cause in self.load_errors.items() if key in selected_ids}
        for name, version in sorted(selected_ids - self.servables.keys()):
            self._load_version(name, version, models[name][version])

        # A deleted model is unloaded, because its versions restart at 1 and would be mistaken for the loaded ones.
        unreplaced_names = models.keys() - {name for name, _ in selected_ids & self.servables.keys()}
        kept_ids = [key for key in self.servables if key in selected_ids or key[0] in unreplaced_names]
        if len(kept_ids) < len(self.servables):
            self.servables = {key: self.servables[key] for key in kept_ids}
            # A replaced graph has reference cycles, and would otherwise stay in memory over many replacements.
            gc.collect()

    def _load_version(self, name: str, version: int, export: Path) -> None:
        key = (name, version)
        if key in self.load_errors and time.monotonic() < self._retry_times[key]:
            return
        try:
            servable = load_servable(name, version, export)
        except Exception as error:  # No failure in one export may stop the other models from being served.
            cause = repository.find_export_corruption(export) or str(error).strip().partition("\n")[0]
            if key not in self.load_errors:
                self._log_load_error(name, export, cause)
            self.load_errors = self.load_errors | {key: cause}
            self._retry_times[key] = time.monotonic() + _RETRY_INTERVAL_SECONDS
            return
        self.load_errors = {other_key: cause for other_key, cause in self.load_errors.items() if other_key != key}
        self.servables = self.servables | {key: servable}
        logger.info("Serving %s version %d", name, version)

    def _log_load_error(self, name: str, export: Path, cause: str) -> None:
        versions = self.get_servables(name)
        consequence = f"Keeping version {max(versions)}" if versions else f"No {name} model is served"
        command = repository.format_rollback_command(self._export_dir, name)
        logger.warning("Cannot load %s: %s. %s; to roll back: `%s`.", export, cause, consequence, command)
