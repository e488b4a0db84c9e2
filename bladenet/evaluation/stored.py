"""The fields of `bladenet evaluate`'s output file that the report reads."""

from msgspec import Struct

from bladenet.storage.files import VersionedDocument

FORMAT_VERSION = 1
EVALUATION_FILE = "evaluation.json"


class OverallMetrics(Struct):
    """One model's metrics, pooled over all turbines."""

    mcc: float | None = None
    events: int = 0
    events_caught: int = 0
    false_alarms: int = 0


class WinCount(Struct):
    """The federated model has the higher MCC `on` this many turbines, out `of` those compared."""

    on: int
    of: int


class Evaluation(VersionedDocument):
    """The stored evaluation of the model `model_digest`, by model name."""

    model_digest: str
    overall: dict[str, OverallMetrics]
    federated_beats: dict[str, WinCount]
