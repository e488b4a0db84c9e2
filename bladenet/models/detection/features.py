"""On-disk cache of the backbone's features, computed on first use.

Processes share one file without a lock. A row is valid if its checksum matches, and any process
that finds it missing or torn writes the same bytes there.
"""

import hashlib
import math
import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bladenet.data.images.decoding import MAX_FILE_BYTES
from bladenet.data.images.files import read_bytes
from bladenet.data.images.samples import Sample
from bladenet.errors import BadInput, BladenetError
from bladenet.models.detection.backbone import CHANNELS_BY_STRIDE
from bladenet.models.detection.boxes import Boxes
from bladenet.models.detection.canvas import Canvas
from bladenet.models.detection.pretrained import SHA256, load_backbone
from bladenet.models.threads import use_single_thread
from bladenet.settings import expand_home

FORMAT_VERSION = 1
CACHE_ENV_VAR = "BLADENET_FEATURES"  # A directory that caches the features across runs.
CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class ImageView:
    """One image, as it is or `mirrored`."""

    sample: Sample
    mirrored: bool = False

    @property
    def key(self) -> bytes:
        """The cache key: the image's digest and the mirror flag."""
        return self.sample.digest + bytes([self.mirrored])

    def get_ground_truth(self, canvas: Canvas) -> Boxes:
        """Return the annotated boxes, in the pixels of `canvas`."""
        corners = torch.tensor(self.sample.boxes).reshape(-1, 4)
        if self.mirrored:
            corners[:, [0, 2]] = 1 - corners[:, [2, 0]]
        size = torch.tensor(canvas.fit_size(self.sample.width, self.sample.height))
        return Boxes(corners * size.repeat(2), torch.tensor(self.sample.labels))


class FeatureCache:
    """Caches the features of `views` on `canvas`, with a fixed-size row per view."""

    def __init__(self, views: Iterable[ImageView], canvas: Canvas) -> None:
        self._canvas = canvas
        self._shapes = [
            (canvas.height // s, canvas.width // s, depth)
            for s, depth in CHANNELS_BY_STRIDE.items()
        ]
        self._views = dict(sorted({view.key: view for view in views}.items()))
        self._row_indices = {key: row_index for row_index, key in enumerate(self._views)}
        self._in_memory_rows: dict[bytes, NDArray[np.int8]] = {}
        cache_key = f"{FORMAT_VERSION} {SHA256} {canvas}".encode() + b"".join(self._views)
        self._file = _open_cache_file(
            os.environ.get(CACHE_ENV_VAR), hashlib.sha256(cache_key).hexdigest()[:32]
        )

    def __getstate__(self) -> dict[str, Any]:
        """Include every row, since another host has neither the images nor the cache file."""
        rows = {key: self._get_row(view, torch.device("cpu")) for key, view in self._views.items()}
        return vars(self) | {"_in_memory_rows": rows, "_file": None}

    def get_features(self, views: Sequence[ImageView], device: torch.device) -> list[Tensor]:
        """Return the batched feature maps of `views` on `device`, one tensor per stride."""
        rows = torch.from_numpy(np.stack([self._get_row(view, device) for view in views])).to(
            device
        )
        parts = rows.split([math.prod(shape) for shape in self._shapes], 1)  # type: ignore[no-untyped-call]
        return [part.reshape(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _get_row(self, view: ImageView, device: torch.device) -> NDArray[np.int8]:
        if self._in_memory_rows:
            return self._in_memory_rows[view.key]
        size = sum(map(math.prod, self._shapes))
        start = self._row_indices[view.key] * (size + CHECKSUM_BYTES)
        stored = os.pread(self._file.fileno(), size + CHECKSUM_BYTES, start)
        row = np.frombuffer(stored, np.int8)[:size]
        if stored[size:] != _calculate_checksum(row):
            row = self._compute_row(view, device)
            try:
                os.pwrite(self._file.fileno(), row.tobytes() + _calculate_checksum(row), start)
            except OSError as error:
                raise BladenetError(
                    f"cannot store the images' features: {error.strerror}; they take "
                    f"{size * len(self._views) >> 20} MiB in the directory "
                    f"that {CACHE_ENV_VAR} or else "
                    "TMPDIR names"
                ) from error
        return row

    @use_single_thread()
    def _compute_row(self, view: ImageView, device: torch.device) -> NDArray[np.int8]:
        sample, source = view.sample, view.sample.source
        content = read_bytes(source, MAX_FILE_BYTES) if isinstance(source, Path) else source
        if hashlib.sha256(content).digest() != sample.digest:
            raise BadInput(f"{sample.name} has changed since the images were read")
        size = self._canvas.fit_size(sample.width, sample.height)
        pixels = self._canvas.render_image(content, size, view.mirrored)
        levels = load_backbone(device).extract_features(pixels.to(device))
        return torch.cat([level.flatten() for level in levels]).numpy(force=True)


def _calculate_checksum(row: NDArray[np.int8]) -> bytes:
    return zlib.crc32(row.data).to_bytes(CHECKSUM_BYTES)


@lru_cache(maxsize=1)
def _open_cache_file(directory: str | None, name: str) -> IO[bytes]:
    """Open the cache file. Tasks on the same images share it, whatever their partition."""
    try:
        if not directory:
            return tempfile.TemporaryFile()  # It has no name, so not even a crash leaves it behind.
        path = expand_home(directory) / f"{name}.features"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        return path.open("r+b")
    except OSError as error:
        location = directory or "the temporary directory"
        raise BadInput(f"cannot keep features in {location}: {error.strerror}") from error
