"""Which versions the trainer's weights descend from. A resume may roll others back, whose tokens must not train."""

import secrets
from pathlib import Path

import msgspec

from instar.records import run_files

_MAX_ENTRIES = 64  # in each list. To forget a version only costs the tokens that it sampled.


class Lineage(msgspec.Struct):
    """A run's identity and its surviving versions. The run's folder keeps it from one trainer to the next.

    Attributes:
        run_id: Keeps this run's journals apart from those of an earlier run with the same name on the bus.
        spans: The first and last of each stretch of versions that has led to the current weights.
        fingerprint: Of the last published weights.
        equal_versions: The versions with those very weights. A resume publishes them again, under a new number.
    """

    run_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    spans: list[tuple[int, int]] = []
    fingerprint: int = 0
    equal_versions: list[int] = []

    @classmethod
    def load(cls, folder: Path, restored_version: int) -> "Lineage":
        """Returns the folder's lineage up to the restored checkpoint's version, or else a new one."""
        try:
            lineage = msgspec.json.decode((folder / run_files.LINEAGE).read_bytes(), type=cls)
        except (FileNotFoundError, msgspec.DecodeError):
            return cls()
        kept = [(first, last) for first, last in lineage.spans if first <= restored_version]
        lineage.spans = [(first, min(last, restored_version)) for first, last in kept]
        return lineage

    def add(self, version: int, fingerprint: int, folder: Path) -> None:
        """Notes and saves a version that is about to be pushed."""
        earlier = self.equal_versions if fingerprint == self.fingerprint else []
        self.equal_versions = [*earlier, version][-_MAX_ENTRIES:]
        self.fingerprint = fingerprint
        for equal in self.equal_versions:
            if not self.spans or equal > self.spans[-1][1] + 1:
                self.spans.append((equal, equal))
            elif equal > self.spans[-1][1]:
                self.spans[-1] = (self.spans[-1][0], equal)
        self.spans = self.spans[-_MAX_ENTRIES:]
        self._save(folder)

    def abandon_journals(self, folder: Path) -> None:
        """Gives the run's later tasks other journals, so that none takes up what has been sampled so far."""
        self.run_id = Lineage().run_id
        self._save(folder)

    def replayable(self, max_lag: int, on_policy: bool) -> list[tuple[int, int]]:
        """Returns the spans of versions whose replies a new task may take from a journal.

        A span is left out if even its last version is too old to train.
        """
        if not self.spans:
            return []
        _, version = self.spans[-1]
        spans = [(equal, equal) for equal in self.equal_versions] if on_policy else self.spans
        return [(first, last) for first, last in spans if version - last <= max_lag]

    def _save(self, folder: Path) -> None:
        run_files.replace_file(folder / run_files.LINEAGE, msgspec.json.encode(self))
