"""Fetches the backbone's weights. Their digest is pinned, so all peers get equal features."""

import hashlib
import os
from functools import cache
from pathlib import Path

import safetensors.torch
import torch

from bladenet.data.images.files import read_bytes
from bladenet.errors import BadInput
from bladenet.extras import require_extra
from bladenet.models.detection.backbone import Backbone
from bladenet.settings import expand_home

REPOSITORY = "timm/mobilenetv3_large_100.ra_in1k"
REVISION = "96f46a1c52932f27492dff66c72378eb99b443a7"
WEIGHTS_FILE = "model.safetensors"
SHA256 = "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85"
MAX_BYTES = 2**25
# Not a setting, because all members share the settings and this path is local.
BACKBONE_ENV_VAR = "BLADENET_BACKBONE"


@cache
def load_backbone(device: torch.device) -> Backbone:
    """Return the pretrained backbone on `device`, cached per device."""
    return Backbone(safetensors.torch.load(read_backbone_weights()), device)


@cache
def read_backbone_weights() -> bytes:
    """Return the weights file, from `BACKBONE_ENV_VAR` or a download, checked against `SHA256`."""
    override_path = os.environ.get(BACKBONE_ENV_VAR)
    path = expand_home(override_path) if override_path else _download_weights()
    file = path / WEIGHTS_FILE if path.is_dir() else path
    content = read_bytes(file, MAX_BYTES)
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise BadInput(f"{file} is not the backbone {REPOSITORY}, whose SHA-256 is {SHA256}")
    return content


def _download_weights() -> Path:
    with require_extra("images"):
        from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, WEIGHTS_FILE, revision=REVISION))
    except Exception as error:  # The hub's client also raises its HTTP library's errors.
        raise BadInput(
            f"cannot download the backbone {REPOSITORY} from Hugging Face "
            f"({type(error).__name__}); fetch its {WEIGHTS_FILE} on another machine, "
            f"and set {BACKBONE_ENV_VAR} "
            "to the directory that holds it"
        ) from error
