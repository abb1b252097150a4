"""Checks random sequences of repository operations against a reference model that never reads the file system."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from roadcraft.errors import UserError
from serving import repository
from serving.card import read_card
from tests.support import ROOT

TINY_EXPORT = ROOT / "tests/releases/0.2.0/exports/steering/1"
# Without these long fields, the card is written and parsed faster.
TINY_CARD = msgspec.structs.replace(read_card(TINY_EXPORT), flags=(), layers=(), metrics={}, training_hashes="")
MODEL_FILES = ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]


@dataclass
class ExpectedVersion:
    """A version in the reference model, with its undo history."""

    model_id: str
    undo_history: list[str]  # the IDs that successive rollbacks restore, the next one first
    is_corrupt: bool = False


class RepositoryStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.export_dir = Path(tempfile.mkdtemp(prefix="roadcraft-test-"))
        self.model_directory = self.export_dir / "steering"
        self.expected = {}  # ExpectedVersion by version number, in ascending order
        self.model_count = 0

    def teardown(self):
        shutil.rmtree(self.export_dir)

    def add_expected_version(self, model_id):
        latest_version = max(self.expected, default=0)
        history = []
        if latest := self.expected.get(latest_version):
            history = [latest.model_id, *latest.undo_history]
        if model_id in history:
            history = history[history.index(model_id) + 1 :]
        self.expected[latest_version + 1] = ExpectedVersion(model_id, history)

    def draw_version(self, data):
        return data.draw(st.sampled_from(list(self.expected)))

    @initialize(model_count=st.integers(0, 4))
    def publish_initial_models(self, model_count):
        for _ in range(model_count):
            self.publish_new_model()

    @rule()
    def publish_new_model(self):
        self.model_count += 1
        model_id = f"model{self.model_count}"
        card = msgspec.structs.replace(TINY_CARD, data=(model_id,))
        repository.publish_version(TINY_EXPORT, self.model_directory, card)
        self.add_expected_version(model_id)

    @rule(rollback_count=st.integers(1, 3))
    def roll_back_repeatedly(self, rollback_count):
        for _ in range(rollback_count):
            self.roll_back_to_previous_model()
            self.check_latest_version()

    def roll_back_to_previous_model(self):
        history = self.expected[max(self.expected)].undo_history if self.expected else []
        valid_ids = {version.model_id for version in self.expected.values() if not version.is_corrupt}
        restorable_ids = [model_id for model_id in history if model_id in valid_ids]
        if restorable_ids:
            repository.roll_back_model(self.export_dir, "steering")
            self.add_expected_version(restorable_ids[0])
        else:
            with pytest.raises(UserError):
                repository.roll_back_model(self.export_dir, "steering")

    @precondition(lambda self: self.expected)
    @rule(data=st.data())
    def roll_back_to_version(self, data):
        version = self.draw_version(data)
        if self.expected[version].is_corrupt:
            with pytest.raises(UserError, match="is corrupt"):
                repository.roll_back_model(self.export_dir, f"steering/{version}")
        else:
            repository.roll_back_model(self.export_dir, f"steering/{version}")
            self.add_expected_version(self.expected[version].model_id)

    @precondition(lambda self: self.expected)
    @rule(data=st.data(), filename=st.sampled_from(MODEL_FILES), content=st.sampled_from([None, b"", b"overwritten"]))
    def corrupt_version(self, data, filename, content):
        version = self.draw_version(data)
        path = self.model_directory / str(version) / filename
        if content is None:
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(content)
        self.expected[version].is_corrupt = True

    @precondition(lambda self: self.expected)
    @rule(data=st.data())
    def delete_version(self, data):
        version = self.draw_version(data)
        shutil.rmtree(self.model_directory / str(version))
        del self.expected[version]

    @invariant()
    def check_latest_version(self):
        versions = repository.list_versions(self.model_directory)
        assert list(versions) == list(self.expected)
        if not versions:
            return
        expected = self.expected[max(versions)]
        if expected.is_corrupt:
            with pytest.raises(UserError, match="is corrupt"):
                repository.resolve_export(str(self.model_directory))
        else:
            assert read_card(repository.resolve_export(str(self.model_directory))).data == (expected.model_id,)

    @rule()
    def check_listing(self):
        infos = repository.inspect_versions(self.export_dir)
        assert [info.version for info in infos] == list(self.expected)
        for info in infos:
            expected = self.expected[info.version]
            assert info.card.data == (expected.model_id,)
            assert (info.corruption is not None) == expected.is_corrupt
            assert info.is_current == (info.version == max(self.expected) and not expected.is_corrupt)


@pytest.mark.slow
def test_repository_matches_the_reference_model(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # It would take most of the test's time.
    run_state_machine_as_test(RepositoryStateMachine, settings=settings(max_examples=50, stateful_step_count=20))
