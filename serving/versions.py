"""Lists the exported versions with their data and metrics, publishes a finished run, or rolls a model back.

A rollback publishes a copy of the earlier version under the next number. TF Serving and the local server
both serve the highest number, and nothing is deleted.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roadcraft.cli import escape_line, run_command, wrap_text
from roadcraft.errors import UserError
from roadcraft.flags import option
from serving import repository
from serving.card import read_card, serialize_card
from serving.repository import VersionInfo


@dataclass(frozen=True)
class VersionsConfig:
    """The flags of `python -m serving.versions`."""

    export_dir: str = option("exports", "The directory that the servers load models from.")
    publish: str = option("", "A finished run's directory, or an export, to publish regardless of its verdict.")
    rollback: str = option("", "MODEL to restore the previously served version, or MODEL/VERSION to restore that one.")
    json: bool = option(False, "List the versions as JSON, with their complete model cards.")

    def __post_init__(self) -> None:
        if self.publish and self.rollback:
            raise UserError(f"give --publish or --rollback, not both; got {self.publish!r} and {self.rollback!r}")


def main(config: VersionsConfig) -> None:
    """Publishes a run or rolls a model back if `config` requests it, and otherwise lists the versions."""
    export_dir = Path(config.export_dir).expanduser()
    if config.publish:
        export = repository.publish_run(export_dir, Path(config.publish).expanduser())
        print(wrap_text(f"Published {export}. Its verdict: {read_card(export).verdict}"))
        if hint := repository.format_rollback_hint(export):
            print(hint)
    elif config.rollback:
        restored_version, export = repository.roll_back_model(export_dir, config.rollback)
        print(f"Version {restored_version} is live again, as {export}.")
    else:
        _print_versions(export_dir, config.json)


def _print_versions(export_dir: Path, as_json: bool) -> None:
    infos = repository.inspect_versions(export_dir)
    if not infos:
        raise UserError(f"{export_dir} holds no exported model")
    if as_json:
        print(json.dumps([_serialize_version(info) for info in infos], indent=2))
    else:
        for info in infos:
            print(_format_version(info, export_dir))


def _serialize_version(info: VersionInfo) -> dict[str, Any]:
    card = serialize_card(info.card) if info.card else {"verdict": info.card_error}
    # The released "damage" key is an empty string for a valid version.
    return card | {
        "model": info.model_name,
        "version": info.version,
        "live": info.is_current,
        "damage": info.corruption or "",
    }


def _format_version(info: VersionInfo, export_dir: Path) -> str:
    heading = f"{info.model_name}/{info.version}"
    if info.is_current:
        heading += " (live)"
    elif info.corruption:
        heading += " (corrupt)"

    fields = {"Corruption": info.corruption}
    if card := info.card:
        if card.restored_from is not None:
            heading += f", a copy of {card.restored_from}"
        fields |= {"Trained": card.created, "Data": ", ".join(card.data), **card.summary, "Verdict": card.verdict}
    else:
        fields["Verdict"] = info.card_error

    lines = [f"{label}: {value}" for label, value in fields.items() if value]
    if info.corruption and info.is_latest:
        command = repository.format_rollback_command(export_dir, info.model_name)
        lines.append(
            f"Servers load only this version, so one that starts now has no {info.model_name} model. "
            f"To roll back: `{command}`."
        )
    return "\n".join([escape_line(heading), *(wrap_text(line, "  ", "    ") for line in lines)])


if __name__ == "__main__":
    run_command(main, VersionsConfig())
