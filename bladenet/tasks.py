"""The table of built-in tasks. Loading, defaults, validation and the commands follow from it.

`--help` reads it, so it names a task's modules and imports none of them.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

# "turbine" is SCADA records with known channels and units, and "series" any sensor table.
# "class_images" have one class each, and "box_images" have bounding boxes.
DataKind = Literal["turbine", "series", "class_images", "box_images"]


@dataclass(frozen=True)
class TaskSpec:
    """Describes a task to the code that must not import it.

    `loader` names a `models.loading.TaskLoader`, as `module` or `module:object`.
    `data_kind` selects the reader and `data check`; it is None if the task reads its own data.
    A sensor kind also selects alarms, `evaluate` and `export`, which need the sensor model.
    `predictor` names a `models.loading.Predictor`, for `bladenet predict` on any other model.
    `defaults` override those in `Settings`, which are tuned for sensor tasks.
    """

    loader: str
    data_kind: DataKind | None = None
    predictor: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def has_sensor_data(self) -> bool:
        """Whether the data are sensor records of either kind."""
        return self.data_kind in ("turbine", "series")

    @property
    def has_turbine_data(self) -> bool:
        """Whether the data are SCADA records of wind turbines."""
        return self.data_kind == "turbine"

    @property
    def has_images(self) -> bool:
        """Whether the data are images of either kind."""
        return self.data_kind in ("class_images", "box_images")

    @property
    def has_boxes(self) -> bool:
        """Whether the data are images with bounding boxes."""
        return self.data_kind == "box_images"


DEFAULT_TASK = "icing"
TASKS = {
    "icing": TaskSpec("bladenet.models.sensor.loading", "turbine"),
    "series": TaskSpec("bladenet.models.sensor.loading", "series"),
    "detect": TaskSpec(
        "bladenet.models.detection.loading",
        "box_images",
        "bladenet.models.detection.prediction:detect_objects",
        # Margins and gains are in units of log(1 + the loss per object).
        {
            "rounds": 30,
            "steps": 20,
            "batch_size": 6,
            "learning_rate": 0.005,
            "validation_rows": 24,
            "threshold": 30,  # On a few images, one missed rare object costs several mAP points.
            "loss_margin": 0.3,
            "veto_margin": 0.2,
            "prune_below": -0.04,
            "full_reward_gain": 0.04,
        },
    ),
    "classify": TaskSpec(
        "bladenet.models.classification.loading",
        "class_images",
        "bladenet.models.classification.prediction:classify_images",
        {
            "steps": 100,
            "batch_size": 32,
            "learning_rate": 0.003,
            "validation_rows": 512,
            # Wider than for sensors: the model overfits a validator with few images or classes,
            # and any honest update raises that validator's loss.
            "threshold": 30,
            "loss_margin": 1,
            "veto_margin": 0.3,
            "prune_below": -0.05,
        },
    ),
}
CUSTOM_TASK = TaskSpec(
    "bladenet.models.custom.loading",
    defaults={
        "batch_size": 32,
        "learning_rate": 0.003,
        "validation_rows": 512,
        "round_seconds": 600,
    },
)


def get_task_spec(name: object) -> TaskSpec:
    """Return the entry of `TASKS` called `name`, or `CUSTOM_TASK` for any other value."""
    return TASKS.get(str(name), CUSTOM_TASK)
