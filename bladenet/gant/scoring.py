"""After the last block, the peers reveal their entries. A run and its audit both score here."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import numpy as np
import torch

from bladenet.bootstrap.federation_setup import FederationSetup
from bladenet.consensus.ledger import LedgerState
from bladenet.consensus.messages import Message, Update
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.errors import BadInput
from bladenet.gant.entries import NO_REVEAL, GantDirectory, sign_reveal
from bladenet.incentives.parameters import PPM
from bladenet.models.classification.task import LabelledImages
from bladenet.models.gant.evaluator import GantEvaluator
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address
from bladenet.settings import parse_settings
from bladenet.storage.files import write_tensors
from bladenet.storage.scoresheet import SCORES_FILE, MemberScore, Scoresheet

# These variables restrict the instruction set that torch's libraries use.
ROUNDING_VARIABLES = (
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
)


class GantScorer:
    """Scores the entries in `gant_directory` from inputs that `ledger` determines.

    It raises `BadInput` for files that do not match the genesis.
    """

    def __init__(
        self, gant_directory: GantDirectory, ledger: LedgerState, initial: Tensors, joint: Tensors
    ) -> None:
        entry_set = gant_directory.read_entries(ledger.genesis.entries)
        self._gant_directory = gant_directory
        self._ledger = ledger
        self._initial = initial
        self._joint = joint
        self._settings = parse_settings({"gant": entry_set.settings}).gant
        self.classes, self._samples = entry_set.card.classes, gant_directory.read_samples(entry_set)
        self.evaluator = GantEvaluator(entry_set.card, self._settings)
        self.entries = {entry.peer: entry for entry in entry_set.entries}
        if not self.entries or self.entries.keys() - ledger.genesis.by_address.keys():
            raise BadInput(
                f"the entries in {gant_directory.path} are not those of the run's members"
            )

    def derive_seed(self, *purpose: int) -> int:
        """Derive a seed from the last block and `purpose`, so it is unknown at commitment time."""
        # JSON numbers are exact below 2**53.
        return derive_random_number(self._ledger.head, "gant", *purpose) % 2**53

    def generate_test_set(self, random_state: int) -> LabelledImages:
        """Generate the test set for the seed `random_state`."""
        return self.evaluator.generate_test_set(self._samples, self._joint, random_state)

    def verify_reveal(self, peer: Address, reveal: Message[Update] | None) -> Tensors | str:
        """Return the committed model of `peer`, or why `reveal` is missing or invalid."""
        if reveal is None or (update := self._gant_directory.read_update(peer)) is None:
            return NO_REVEAL
        return self.entries[peer].verify_reveal(self._ledger.domain, reveal, update, self._initial)

    def score_models(
        self, models: Mapping[Address, Tensors | str], test_set: LabelledImages
    ) -> list[int]:
        """Return the score in ppm of each of `models` on `test_set`; 0 for an invalid reveal."""
        return [
            0
            if isinstance(model, str)
            else round(
                PPM * self.evaluator.score_model(model, test_set, self.entries[peer].declared)
            )
            for peer, model in models.items()
        ]

    def build_scoresheet(
        self,
        order: Sequence[Address],
        reveals: Mapping[Address, Message[Update] | None],
        flaws: Mapping[Address, str],
        scores: Mapping[Address, int],
        test_set: LabelledImages,
    ) -> Scoresheet:
        """Return the scoresheet, with the members in `order`, and flag flawed or low scores."""
        ledger = self._ledger
        flag_threshold = self._settings.flag_below * sum(scores.values()) / len(self.entries)
        member_scores = tuple(
            MemberScore(
                peer,
                ledger.genesis.by_address[peer].name,
                self.entries[peer].data if peer in self.entries else None,
                reveals.get(peer),
                flaws.get(peer),
                scores.get(peer, 0),
                flagged=peer in flaws or (peer in scores and scores[peer] < flag_threshold),
            )
            for peer in order
        )
        counts = np.bincount(test_set.labels, minlength=len(self.classes)).tolist()
        return Scoresheet(
            ledger.domain,
            ledger.head,
            ledger.model,
            self.derive_seed(),
            describe_platform(),
            len(self._samples),
            to_tensors(test_set).digest,
            dict(zip(self.classes, counts, strict=True)),
            member_scores,
        )


def score_run(
    setup: FederationSetup, ledger: LedgerState, joint: Tensors, gant_directory: GantDirectory
) -> None:
    """Reveal and score all entries, and write the test set and scores to `gant_directory`."""
    scorer = GantScorer(gant_directory, ledger, setup.model, joint)
    reveals = {
        key.address: sign_reveal(key, ledger.domain, update, scorer.entries[key.address].data)
        for key in setup.keys
        if key.address in scorer.entries
        and (update := gant_directory.read_update(key.address)) is not None
    }
    models = {peer: scorer.verify_reveal(peer, reveals.get(peer)) for peer in scorer.entries}
    test_set = scorer.generate_test_set(scorer.derive_seed())
    scores = dict(zip(models, scorer.score_models(models, test_set), strict=True))
    order = [key.address for key in setup.keys]
    sheet = scorer.build_scoresheet(order, reveals, collect_flaws(models), scores, test_set)
    write_tensors(gant_directory.test_set_path, to_tensors(test_set))
    sheet.sign_with(setup.keys).write(gant_directory.path / SCORES_FILE)


def collect_flaws(models: Mapping[Address, Tensors | str]) -> dict[Address, str]:
    """Return the entries of `models` that hold an error message in place of a model."""
    return {peer: model for peer, model in models.items() if isinstance(model, str)}


def to_tensors(test_set: LabelledImages) -> Tensors:
    """Return the pixels and labels of `test_set` as `Tensors`."""
    return Tensors({"pixels": test_set.pixels, "labels": test_set.labels})


def describe_platform() -> dict[str, str]:
    """Return the library versions, CPU features and variables that affect rounding."""
    cpu = torch.cpu.get_capabilities()
    return {
        **{name: version(name) for name in ("bladenet", "torch", "numpy")},
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}",
        "kernels": torch.backends.cpu.get_cpu_capability(),
        "cpu": " ".join(
            key if value is True else f"{key}={value}"
            for key, value in sorted(cpu.items())
            if value and not key.startswith("num_")
        ),
        **{name: os.environ[name] for name in ROUNDING_VARIABLES if name in os.environ},
    }
