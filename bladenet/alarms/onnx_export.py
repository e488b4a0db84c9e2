"""Exports the network and its threshold as an ONNX graph, for machines without torch."""

import logging
import warnings

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from bladenet.alarms.detector import Detector
from bladenet.errors import BladenetError
from bladenet.extras import require_extra
from bladenet.models.sensor.card import encode_card

with require_extra("onnx"):
    import onnxruntime
    import onnxscript  # noqa: F401  # torch's exporter needs it, and would not name the extra.

TOLERANCE = 1e-4
CHECK_WINDOW_COUNT = 256


class _ProbabilityModel(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.network, self._threshold = detector.network, detector.card.threshold

    def forward(self, windows: Tensor) -> Tensor:
        logits: Tensor = self.network(windows)
        return (logits[:, 1] - logits[:, 0] - self._threshold).sigmoid()


def export_onnx(detector: Detector) -> tuple[bytes, float]:
    """Return the ONNX file of `detector`, and its largest error on random windows."""
    card, model = detector.card, _ProbabilityModel(detector).eval()
    shape = CHECK_WINDOW_COUNT, card.window, card.inputs
    windows = np.random.default_rng(0).standard_normal(shape, np.float32)
    # The exporter reports on torch's own internals, such as the absence of torchvision.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (torch.from_numpy(windows[:2]),),
            input_names=["windows"],
            output_names=["probability"],
            dynamic_shapes=({0: "rows"},),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props["digest"] = detector.digest
    public_card = encode_card(card)
    del public_card["private"]
    program.model.metadata_props["card"] = msgspec.json.encode(public_card).decode()
    content: bytes = program.model_proto.SerializeToString()
    (onnx_output,) = onnxruntime.InferenceSession(content).run(None, {"windows": windows})
    with torch.inference_mode():
        difference = float(np.abs(onnx_output - model(torch.from_numpy(windows)).numpy()).max())
    if not difference <= TOLERANCE:
        raise BladenetError(f"ONNX Runtime and torch differ by {difference:.2g} in a probability")
    return content, difference
