from types import SimpleNamespace

from pipeline.data.duplicates import (
    compute_training_hashes,
    find_duplicates,
    has_training_overlap,
    merge_training_hashes,
)

GTSRB_TRAINING_IMAGE_COUNT = 39_209


def make_contents(indices):
    return [f"image {index}".encode() for index in indices]


def test_overlap_is_detected_for_any_subset_of_gtsrb_sized_training_set():
    training_images = make_contents(range(GTSRB_TRAINING_IMAGE_COUNT))
    card = SimpleNamespace(training_hashes=compute_training_hashes(training_images))
    assert len(card.training_hashes.split()) == GTSRB_TRAINING_IMAGE_COUNT
    for start in range(0, GTSRB_TRAINING_IMAGE_COUNT, 4000):
        assert has_training_overlap(card, training_images[start : start + 20])
    assert not has_training_overlap(card, make_contents(range(-1000, 0)))


def test_hash_format_matches_cards_of_release_0_2_0(tmp_path):
    path = tmp_path / "image.jpg"
    path.write_bytes(b"123456789")
    stored_hash = "cbf439260009"
    assert compute_training_hashes([b"123456789"]) == stored_hash
    assert has_training_overlap(SimpleNamespace(training_hashes=stored_hash), [str(path)])


def test_card_without_hashes_has_no_overlap():
    assert not has_training_overlap(SimpleNamespace(training_hashes=""), [b"image"])


def test_merged_hashes_are_the_union():
    first = compute_training_hashes(make_contents(range(3)))
    second = compute_training_hashes(make_contents(range(2, 5)))
    assert merge_training_hashes(first, "", second) == compute_training_hashes(make_contents(range(5)))


def test_find_duplicates_maps_to_first_occurrence_and_skips_none():
    assert find_duplicates(["a", None, "b", "a", None, "a"]) == {3: 0, 5: 0}
