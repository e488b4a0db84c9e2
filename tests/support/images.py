"""Small image sets, written in each format."""

import io
import json

import numpy as np
from PIL import Image

from bladenet.settings import parse_settings

WIDTH, HEIGHT = 80, 40
CLASSES = ("tower", "nest")
# By image: its classes and boxes, in pixels.
BOXES = {
    "a": [("tower", (8, 4, 40, 20)), ("nest", (48, 10, 72, 30))],
    "b": [("nest", (0, 0, 80, 40))],
    "c": [],
}


def make_settings(task, data=None, images=None, **others):
    return parse_settings({"task": task, "data": data, "images": images or {}, **others})


def make_noise_image(seed, size=(WIDTH, HEIGHT), colour=(128, 128, 128)):
    grain = np.random.default_rng(seed).integers(-40, 40, (size[1], size[0], 3))
    return Image.fromarray((grain + colour).clip(0, 255).astype(np.uint8))


def save_image(image, path, orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[274] = orientation
    image.save(path, **options)
    return path


def encode_png(image):
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_images(directory, names):
    for name in names:
        save_image(
            make_noise_image([*f"{directory.parent.name}/{directory.name}/{name}".encode()]),
            directory / f"{name}.png",
        )


def format_yolo_labels(boxes):
    return "".join(
        f"{CLASSES.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for name, (x0, y0, x1, y1) in boxes
    )


def write_yolo_dataset(
    root, boxes=BOXES, description="train: images\nval: images\nnames: [tower, nest]"
):
    write_images(root / "images", boxes)
    for name, image_boxes in boxes.items():
        write_file(root / "labels" / f"{name}.txt", format_yolo_labels(image_boxes))
    if description:
        write_file(root / "data.yaml", description)
    return root


def format_voc_annotation(boxes, size=(WIDTH, HEIGHT), filename="stale.jpg"):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in boxes
    )
    frame = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>{filename}</filename>{frame}{objects}</annotation>"


def write_voc_dataset(root, boxes=BOXES):
    write_images(root / "JPEGImages", boxes)
    for name, image_boxes in boxes.items():
        write_file(root / "Annotations" / f"{name}.xml", format_voc_annotation(image_boxes))
    return root


def build_coco_document(boxes=BOXES):
    return {
        "images": [
            {"id": n, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT}
            for n, name in enumerate(boxes)
        ],
        "categories": [{"id": 7 * n + 1, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": [
            {
                "image_id": n,
                "category_id": 7 * CLASSES.index(name) + 1,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
            }
            for n, image_boxes in enumerate(boxes.values())
            for name, (x0, y0, x1, y1) in image_boxes
        ],
    }


def write_coco_dataset(root, boxes=BOXES):
    write_images(root / "images", boxes)
    write_file(root / "annotations" / "instances.json", json.dumps(build_coco_document(boxes)))
    return root


def write_colour_dataset(root, images_per_class=12, names=("red", "green", "blue"), seed=0):
    """A class per colour, which any classifier learns in a few steps."""
    for channel, name in enumerate(names):
        for number in range(images_per_class):
            colour = [200 if index == channel else 60 for index in range(3)]
            save_image(
                make_noise_image([seed, channel, number], (24, 20), colour),
                root / name / f"{number}.png",
            )
    return root
