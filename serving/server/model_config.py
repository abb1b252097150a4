"""Reads the version policies and version labels of TF Serving's model config file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from roadcraft.errors import UserError
from roadcraft.filesystem import decode_text


class ModelConfigs:
    """The settings of each model in the file `path`. Any other model has the defaults: its latest version, no labels.

    Raises:
        UserError: If the file is not a ModelServerConfig in protobuf's text format, or if it labels a version that its
            policy excludes.
    """

    def __init__(self, path: Path | None = None) -> None:
        server_config = model_server_config_pb2.ModelServerConfig()
        if path is not None:
            try:
                text_format.Parse(decode_text(path.read_bytes()), server_config)
            except text_format.ParseError as error:
                raise UserError(f"{path} is not a model config file: {error}") from None
        self._configs = {config.name: config for config in server_config.model_config_list.config}
        for name, config in self._configs.items():
            policy = config.model_version_policy
            for label, version in config.version_labels.items():
                if policy.HasField("specific") and version not in policy.specific.versions:
                    raise UserError(
                        f"{path}: the label {label!r} of {name} refers to version {version}, but model_version_policy "
                        f"has only {list(policy.specific.versions)}"
                    )

    def select_versions(self, model_name: str, versions: Collection[int]) -> list[int]:
        """Returns those of the model's `versions` that its policy serves."""
        policy = self._get_config(model_name).model_version_policy
        if policy.HasField("all"):
            return list(versions)
        if policy.HasField("specific"):
            return [version for version in versions if version in policy.specific.versions]
        return sorted(versions)[-max(1, policy.latest.num_versions) :]

    def get_labeled_version(self, model_name: str, label: str) -> int | None:
        """Returns the version that has `label`, if any."""
        return self._get_config(model_name).version_labels.get(label)

    def _get_config(self, model_name: str) -> Any:
        return self._configs.get(model_name) or model_server_config_pb2.ModelConfig()
