"""Downloads a public data set: python -m pipeline.fetch udacity, gtsrb or gtsdb."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.data.download import DATASETS, download_dataset
from roadcraft.cli import format_command, run_command
from roadcraft.errors import UserError
from roadcraft.flags import option, positional


@dataclass(frozen=True)
class FetchConfig:
    """The flags of `python -m pipeline.fetch`."""

    data_dir: str = option("data", "The parent directory. Each data set is extracted to a subdirectory of its name.")
    mirror: str = option("", "An alternative base URL that serves the same archives.")
    names: tuple[str, ...] = positional()


def main(config: FetchConfig) -> None:
    """Downloads each data set in `config.names`, unless it exists, and prints the command that trains on it."""
    if not config.names or not set(config.names) <= set(DATASETS):
        received = ", ".join(map(repr, config.names)) or "none"
        raise UserError(f"expected a data set name ({' or '.join(DATASETS)}); got {received}")
    for name in config.names:
        dataset = DATASETS[name]
        output_directory = Path(config.data_dir).expanduser() / name
        if output_directory.exists() and any(output_directory.iterdir()):
            print(f"{output_directory} already exists.")
        else:
            base_url = config.mirror.rstrip("/") or dataset.base_url
            download_dataset(dataset._replace(base_url=base_url), output_directory)
        train_command = format_command("pipeline.train", f"--flagfile={dataset.flagfile}", f"--data={output_directory}")
        print(f"{dataset.credit}\nNext: {train_command}")


if __name__ == "__main__":
    run_command(main, FetchConfig())
