"""Small drawn scenes for detectors, and settings under which one learns them in seconds."""

import numpy as np
import pytest
from PIL import ImageDraw

from bladenet.errors import BadInput
from bladenet.models.detection.pretrained import read_backbone_weights
from tests.support.images import make_noise_image, save_image, write_file

SIZE = (96, 64)
CLASSES = ("bar", "spot")
TINY_SETTINGS = {
    "task": "detect",
    "detect": {"width": 96, "height": 64, "filters": 16},
    "steps": 8,
    "batch_size": 4,
    "learning_rate": 0.01,
    "validation_rows": 6,
}


def require_backbone():
    try:
        read_backbone_weights()
    except BadInput as error:
        pytest.skip(str(error))


def draw_scene(seed):
    """A wide bar in one half and a small spot in the other, and their boxes."""
    rng = np.random.default_rng(seed)
    image = make_noise_image(seed, SIZE, rng.integers(90, 150, 3))
    draw, tops = ImageDraw.Draw(image), rng.permutation([0, 32]) + rng.integers(2, 12, 2)
    left, middle = rng.integers(2, 40), rng.integers(2, 74)
    bar = (left, tops[0], left + rng.integers(40, 54), tops[0] + 18)
    spot = (middle, tops[1], middle + 18, tops[1] + 18)
    draw.rectangle(bar, "red")
    draw.ellipse(spot, "blue")
    return image, [bar, spot]


def write_scene_dataset(root, count=50):
    for number in range(count):
        image, boxes = draw_scene(number)
        save_image(image, root / "images" / f"{number}.png")
        corners = np.reshape(boxes, (-1, 2, 2)) / SIZE
        rows = np.hstack([corners.mean(1), np.ptp(corners, axis=1)]).tolist()
        lines = (" ".join(map(str, [label, *row])) for label, row in enumerate(rows))
        write_file(root / "labels" / f"{number}.txt", "\n".join(lines))
    write_file(root / "data.yaml", f"train: images\nval: images\nnames: [{', '.join(CLASSES)}]")
    return root
