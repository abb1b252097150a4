"""Detects byte-identical images: within a data set, and between evaluation data and a model's training set."""

import functools
import hashlib
import zlib
from collections.abc import Hashable, Iterable, Mapping

from pipeline.data.diagnostics import Diagnostic, format_truncated_list
from roadcraft.images import read_image_bytes
from serving.card import ModelCard


def compute_digest(content: bytes) -> bytes:
    """Returns a hash that byte-identical images share."""
    return hashlib.sha1(content, usedforsecurity=False).digest()


def find_duplicates(keys: Iterable[Hashable | None]) -> dict[int, int]:
    """Maps the index of each repeated key to the index of its first occurrence. None is never a duplicate."""
    first_indices: dict[Hashable, int] = {}
    originals = {index: first_indices.setdefault(key, index) for index, key in enumerate(keys) if key is not None}
    return {index: original for index, original in originals.items() if index != original}


def report_duplicates(originals: Mapping[str, str], advice: str) -> list[Diagnostic]:
    """Returns the diagnostic, if any, for `originals`, which maps each duplicate's name to its original's."""
    if not originals:
        return []
    pairs = (f"{duplicate} repeats {original}" for duplicate, original in originals.items())
    examples = format_truncated_list(pairs, "; ", max_count=3)
    return [Diagnostic(f"Duplicate images: {len(originals):,} ({examples}).", advice, tuple(originals))]


def compute_training_hashes(images: Iterable[str | bytes]) -> str:
    """Returns the value of `ModelCard.training_hashes` for `images`, each a path or a file's content."""
    return " ".join(sorted(set(map(_compute_card_hash, images))))


def merge_training_hashes(*training_hashes: str) -> str:
    """Returns the union of several values of `ModelCard.training_hashes`, in the same format."""
    return " ".join(sorted({image_hash for hashes in training_hashes for image_hash in hashes.split()}))


def has_training_overlap(card: ModelCard, images: Iterable[str | bytes]) -> bool:
    """Returns whether any of `images`, each a path or a file's content, is among the training images of `card`.

    A card of release 0.1.0 stores no hashes and always gives False. A card of release 0.2.0 stores only a sample.
    """
    training_hashes = _parse_training_hashes(card.training_hashes)
    return bool(training_hashes) and not training_hashes.isdisjoint(map(_compute_card_hash, images))


@functools.lru_cache(1)
def _parse_training_hashes(training_hashes: str) -> frozenset[str]:
    return frozenset(training_hashes.split())


def _compute_card_hash(image: str | bytes) -> str:
    """Returns 12 hex digits: the CRC-32, then the low 16 bits of the length, which make collisions negligible."""
    content = read_image_bytes(image) if isinstance(image, str) else image
    return f"{zlib.crc32(content):08x}{len(content) % 2**16:04x}"
