"""Downloads the public data sets."""

import logging
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from pipeline.data.sources import extract_archive
from roadcraft.errors import UserError

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**16
_TIMEOUT_SECONDS = 20


class PublicDataset(NamedTuple):
    """The download location of a public data set, the recipe that trains on it, and its attribution."""

    base_url: str
    checksums: dict[str, str | None]  # By archive name; None where no checksum is known.
    flagfile: str
    credit: str


DATASETS = {
    "udacity": PublicDataset(
        "https://d17h27t6h515a5.cloudfront.net/topher/2016/December/584f6edd_data",
        {"data.zip": None},
        "steer.flags",
        "The sample recording is Udacity's.",
    ),
    "gtsrb": PublicDataset(
        "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370",
        {
            "GTSRB_Final_Training_Images.zip": "md5:f33fd80ac59bff73c82d25ab499e03a3",
            "GTSRB_Final_Test_Images.zip": "md5:c7e4e6327067d32654124b0fe9e82185",
            "GTSRB_Final_Test_GT.zip": "md5:fe31e9c9270bbcd7b84b7f21a9d9d9e5",
        },
        "signs.flags",
        "GTSRB was collected and labelled by Stallkamp, Schlipsing, Salmen and Igel (2011).",
    ),
    "gtsdb": PublicDataset(
        "https://sid.erda.dk/public/archives/ff17dc924eba88d5d01a807357d6614c",
        {"FullIJCNN2013.zip": None},
        "scenes.flags",
        "GTSDB was collected and labelled by Houben, Stallkamp, Salmen, Schlipsing and Igel (2013).",
    ),
}


def download_dataset(dataset: PublicDataset, output_directory: Path) -> None:
    """Downloads and extracts `dataset`. `output_directory` is created only after every archive is extracted.

    Raises:
        UserError: If a download fails, or an archive has the wrong checksum or cannot be extracted.
    """
    # Completed archives are kept until the end, so that a retry does not download them again.
    download_directory = output_directory.with_name(f".{output_directory.name}-download")
    staging_directory = download_directory / "unpacked"
    shutil.rmtree(staging_directory, ignore_errors=True)
    for name, checksum in dataset.checksums.items():
        archive = _download_archive(f"{dataset.base_url}/{name}", checksum, download_directory / name)
        try:
            extract_archive(archive, staging_directory)
        except UserError:
            archive.unlink()
            raise
    staging_directory.rename(output_directory)
    shutil.rmtree(download_directory)


def _download_archive(url: str, checksum: str | None, path: Path) -> Path:
    import pooch

    pooch.get_logger().setLevel("ERROR")
    logger.info("Fetching %s", url)
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), chunk_size=_CHUNK_BYTES, timeout=_TIMEOUT_SECONDS
    )
    try:
        return Path(pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader))
    except ValueError:
        raise UserError(f"{url} did not match its checksum and was discarded; try again") from None
    except OSError as error:
        cause = type(error).__name__ if "Connection" in repr(error) else error
        raise UserError(
            f"could not download {url} ({cause}). If this machine is offline, "
            "download it elsewhere and pass the zip file as --data"
        ) from None
