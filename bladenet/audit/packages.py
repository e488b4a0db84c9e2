"""Checks model packages: their weights, their digests and who signed their cards."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bladenet.audit.findings import Finding
from bladenet.audit.report import AuditReport
from bladenet.errors import BadInput, UnsupportedFormatVersionError
from bladenet.primitives.types import Address, Digest
from bladenet.storage.json_signing import hash_json, recover_document_signer
from bladenet.storage.model_directory import (
    CARD_FILE,
    PACKAGE_DIGEST,
    PRIVATE,
    PRIVATE_DIGEST,
    WEIGHTS_FILE,
    get_exported_settings,
    get_private_path,
    get_public_settings,
    read_model,
    read_weights,
)

type Card = dict[str, Any]


def has_package(directory: Path) -> bool:
    """Whether a model was written to `directory`, even if some of its files are now missing."""
    paths = (get_private_path(directory), directory / WEIGHTS_FILE, directory / CARD_FILE)
    return any(path.exists() for path in paths)


def read_package(report: AuditReport, directory: Path, peer: Address | None = None) -> Card | None:
    """Return the public card in `directory`, or None after adding a finding about `peer`."""
    try:
        _, card = read_model(directory)
    except UnsupportedFormatVersionError:
        raise
    except BadInput as error:
        report.findings.append(Finding(None, peer, "DamagedModel", str(error)))
        return None
    return {key: value for key, value in card.items() if key != PRIVATE}


def check_weights(
    report: AuditReport, path: Path, expected: Digest | None, peer: Address | None
) -> None:
    """Check that the weights at `path` have the digest `expected`, which `peer` was granted."""
    try:
        digest = read_weights(path).digest
    except UnsupportedFormatVersionError:
        raise
    except BadInput as error:
        report.findings.append(Finding(None, peer, "UnreadableResult", str(error)))
        return
    model = f"the model of block {report.height}"
    if peer:
        model = f"the model that {report.names.get(peer)} has earned"
    if digest == expected:
        report.checked.append(f"that {path} is {model}")
    else:
        detail = f"{path} has digest 0x{digest.hex()}, so it is not {model}"
        report.findings.append(Finding(report.height, peer, "WrongModel", detail))


def check_signature(
    report: AuditReport, path: Path, card: Card, signers: Collection[Address]
) -> None:
    """Check that one of `signers` signed `card`, the card of the package at `path`."""
    keys = ", ".join(get_public_settings(card))
    if card["format"] == 1 and not report.requires_signed_cards:
        report.trusted.append(
            f"{path / CARD_FILE}, which has format 1 and so no digest or signature: {keys}"
        )
        return
    content = {key: value for key, value in card.items() if key != PACKAGE_DIGEST}
    signer = recover_document_signer(content, report.domain) if report.domain else None
    if signer is None or signer not in signers:
        detail = (
            f"{path / CARD_FILE} has no valid signature of a member; it was changed or replaced"
        )
        report.findings.append(Finding(None, None, "WrongCard", detail))
        return
    name = report.names.get(signer, f"0x{signer.hex()}")
    report.checked.append(f"that {path / CARD_FILE} is unchanged since {name} signed it")
    trusted = f"that the signer of a card chose its values correctly, which needs the data: {keys}"
    if trusted not in report.trusted:
        report.trusted.append(trusted)


def check_received_model(report: AuditReport, path: Path) -> None:
    """Check `path`, a package or a weights file from elsewhere, against the audit in `report`."""
    if not path.is_file() and not has_package(path):
        raise BadInput(f"{path} is neither a model directory nor a weights file")
    check_weights(report, path, report.model, None)
    if path.is_file():
        report.trusted.append(f"any card for {path}; name the model's directory to check that too")
    elif (card := read_package(report, path)) is None:
        return
    elif any(_is_copy(card, original) for original in report.cards):
        report.checked.append(f"that {path / CARD_FILE} is the card of the audited directory")
    elif report.has_all_cards:
        detail = f"{path / CARD_FILE} differs from the card that the run wrote"
        report.findings.append(Finding(None, None, "WrongCard", detail))
    else:
        check_signature(report, path, card, report.earned.keys() | report.names.keys())


def _is_copy(card: Mapping[str, Any], original: Mapping[str, Any]) -> bool:
    """The copy of a format 1 card may be the package that `export_package` makes of it."""
    if original["format"] == 1 and card["format"] > 1 and PRIVATE_DIGEST not in card:
        return hash_json(get_public_settings(card)) == hash_json(get_exported_settings(original))
    return card == original
