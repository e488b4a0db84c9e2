"""Training and scoring jobs of GANT's experiments, with results cached on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bladenet.bootstrap.standalone import train_standalone_models
from bladenet.consensus.aggregation import calculate_update
from bladenet.consensus.role_assignment import derive_random_number
from bladenet.data.images.dataset import hash_samples, split_train_test
from bladenet.data.images.loading import read_image_dataset
from bladenet.errors import BadInput
from bladenet.experiments.papers.gant.baselines import Baselines, average_models
from bladenet.experiments.papers.gant.scenarios import ExperimentScale, GantScenario, NodeGroup
from bladenet.experiments.result_cache import calculate_cache_key
from bladenet.gant.entries import GantEntry, count_labels, sample_rows, sign_reveal
from bladenet.models.classification.task import ClassificationTask, LabelledImages
from bladenet.models.gant import formulas
from bladenet.models.gant.evaluator import GantEvaluator, resize_images
from bladenet.models.task import Lesson, create_serial_mapper
from bladenet.primitives.signing import Domain, SigningKey, hash_words
from bladenet.primitives.tensors import Tensors
from bladenet.settings import Settings
from bladenet.storage.files import read_tensors, write_tensors
from bladenet.strategies.vectors import stack_updates, unflatten_vector

DEFAULT_NODE_COUNT = 60
GROUP_COUNT = 3
COPIER_NOISE = 1e-3  # So that its model is no byte-for-byte copy.

Arrays = Mapping[str, Any]
JobMethod = Literal[
    "train_node_models",
    "train_joint_model",
    "score_with_baselines",
    "score_on_generated_images",
    "score_on_real_images",
]


@dataclass(frozen=True)
class Variant:
    """How the test set is built. With `samples` None, each node gives `gant.samples`."""

    samples: int | None = None
    guided: bool = True
    published: bool = False


@dataclass(frozen=True)
class GantJob:
    """One call of the `GantJobRunner` method named `method`, for one seed."""

    method: JobMethod
    seed: int
    subject: NodeGroup | GantScenario
    variant: Variant | None = None


class GantJobRunner:
    """Loads the images, runs jobs, and caches their results in `cache_directory`."""

    def __init__(self, settings: Settings, scale: ExperimentScale, cache_directory: Path) -> None:
        if settings.data is None:
            raise BadInput("GANT's experiments need classified images; give CIFAR-10 as --data")
        self.node_count = settings.peers or DEFAULT_NODE_COUNT
        if self.node_count % GROUP_COUNT:
            raise BadInput(
                f"peers = {self.node_count}: it must divide into {GROUP_COUNT} equal groups"
            )
        images = read_image_dataset(settings.data, settings)
        division = split_train_test(images, settings)
        required_count = max(*scale.sizes, scale.images)
        if len(division.training) < required_count or len(images.classes) < 2 or not division.test:
            raise BadInput(
                f"{settings.data} has {len(division.training)} training images of "
                f"{len(images.classes)} class(es); this needs {required_count} of two or more, and "
                "a test"
            )
        self.settings, self.scale, self.classes = settings, scale, images.classes
        self._training = LabelledImages.from_samples(division.training)
        self._test = LabelledImages.from_samples(division.test)
        self._cache_directory = cache_directory
        self._cache_key_inputs = [
            asdict(scale),
            settings.model_dump(mode="json", exclude={"data", "test", "processes", "gant"}),
            settings.gant.turns,
            hash_samples([*division.training, *division.test]).hex(),
        ]

    def get_result_path(self, job: GantJob) -> Path:
        """Return the cache file of `job`."""
        scoring = self.settings.gant.model_dump(mode="json") if job.variant else None
        key = calculate_cache_key(self._cache_key_inputs, asdict(job), scoring)
        return self._cache_directory / f"{key}.safetensors"

    def read_result(self, job: GantJob) -> Tensors:
        """Read the cached result of `job`."""
        return read_tensors(self.get_result_path(job))

    def run_job(self, job: GantJob) -> None:
        """Run `job` and write its result to the cache."""
        arguments = (job.seed, job.subject, *([job.variant] if job.variant else []))
        arrays: Arrays = getattr(self, job.method)(*arguments)
        write_tensors(self.get_result_path(job), Tensors(arrays))

    def train_node_models(self, seed: int, group: NodeGroup) -> Arrays:
        """Train each node of `group` alone, as a run does. Scenarios share the result."""
        task = self._build_task(seed, [group])
        initial, nodes = Tensors(task.initial_weights(seed)), range(len(task.training))
        *_, models = train_standalone_models(
            seed, nodes, self.settings.gant.turns, initial, create_serial_mapper(task)
        )
        return {"models": stack_updates(models).astype(np.float32)}

    def train_joint_model(self, seed: int, scenario: GantScenario) -> Arrays:
        """Train the joint model of `scenario` by plain federated averaging, as in the paper."""
        task = self._build_task(seed, scenario.groups)
        scale = self.scale
        rounds = self.settings.rounds
        model, group_size = Tensors(task.initial_weights(seed)), self.node_count // GROUP_COUNT
        for round_index in range(rounds):
            nodes = (
                range(self.node_count)
                if scale.all_nodes_train
                else range(round_index % group_size, self.node_count, group_size)
            )
            config = Lesson(
                _derive_seed(seed, "joint", round_index),
                round_index / rounds,
                scale.epochs_per_round,
            )
            trained = [Tensors(task.train(node, model, config)) for node in nodes]
            model = average_models(trained, [len(task.training[node]) for node in nodes])
        return {
            "model": model.to_vector(),
            "accuracy": task.finish(model, create_serial_mapper(task)).test["accuracy"],
        }

    def score_with_baselines(self, seed: int, scenario: GantScenario) -> Arrays:
        """Score the nodes of `scenario` with each baseline measure."""
        task, initial, models, _ = self._load_trained_models(seed, scenario)
        rng = np.random.default_rng(_derive_seed(seed, "baselines"))
        measures = Baselines(task, initial, models, self.scale.evaluation_images, rng)
        return {
            "size × loss": measures.score_by_size_times_loss(),
            "cosine": measures.score_by_cosine(),
            "L2": measures.score_by_l2_distance(),
            "Shapley": measures.score_by_shapley(self.scale.shapley_permutations),
            "committee": measures.score_by_committee(),
            "test accuracy": measures.score_by_test_accuracy(),
        }

    def score_on_generated_images(
        self, seed: int, scenario: GantScenario, variant: Variant
    ) -> Arrays:
        """Score the nodes of `scenario`, and a copying node, on a test set built by `variant`."""
        task, initial, models, joint = self._load_trained_models(seed, scenario)
        settings = self.settings.gant
        if variant.published:
            settings = settings.model_copy(update={"generator": "published"})
        evaluator = GantEvaluator(task.card, settings)
        samples = self._collect_samples(seed, task, variant).pixels
        test_set = evaluator.generate_test_set(
            samples, joint, _derive_seed(seed, "gant"), variant.guided
        )
        counts = [evaluator.calculate_confusion(model, test_set) for model in models]
        return {
            **_calculate_scores(task, counts),
            "copier": _score_copier(seed, evaluator, initial, joint, test_set),
            "pixels": test_set.pixels,
            "labels": test_set.labels,
        }

    def score_on_real_images(self, seed: int, scenario: GantScenario, variant: Variant) -> Arrays:
        """Score the nodes on real samples, relabelled by the joint model if `variant.guided`."""
        task, _, models, joint = self._load_trained_models(seed, scenario)
        evaluator = GantEvaluator(task.card, self.settings.gant)
        samples = self._collect_samples(seed, task, variant)
        if variant.guided:
            predictions = task.predict_logits(
                joint, resize_images(samples.pixels, task.card.side)
            ).argmax(1)
            samples = LabelledImages(samples.pixels, predictions.numpy())
        return _calculate_scores(
            task, [evaluator.calculate_confusion(model, samples) for model in models]
        )

    def _collect_samples(
        self, seed: int, task: ClassificationTask, variant: Variant
    ) -> LabelledImages:
        count = variant.samples or self.settings.gant.samples
        subsets = [
            partition[
                np.array(sample_rows(task, node, SigningKey.from_seed(seed, f"peer {node}"), count))
            ]
            for node, partition in enumerate(task.training)
        ]
        pixels = resize_images(np.concatenate([subset.pixels for subset in subsets]))
        return LabelledImages(pixels, np.concatenate([subset.labels for subset in subsets]))

    def _load_trained_models(
        self, seed: int, scenario: GantScenario
    ) -> tuple[ClassificationTask, Tensors, list[Tensors], Tensors]:
        """Return the task, the initial weights, the nodes' models and the joint model."""
        task = self._build_task(seed, scenario.groups)
        initial = Tensors(task.initial_weights(seed))
        groups = (
            self.read_result(GantJob("train_node_models", seed, group))["models"]
            for group in scenario.groups
        )
        models = [unflatten_vector(row, initial) for group in groups for row in group]
        joint = unflatten_vector(
            self.read_result(GantJob("train_joint_model", seed, scenario))["model"], initial
        )
        return task, initial, models, joint

    def _build_task(self, seed: int, groups: Sequence[NodeGroup]) -> ClassificationTask:
        nodes = {}
        for group_index, group in enumerate(groups):
            rng = np.random.default_rng(_derive_seed(seed, *asdict(group).values()))
            for node in range(self.node_count // GROUP_COUNT):
                nodes[f"{group_index}/{node}"] = group.sample_node_data(
                    self._training, len(self.classes), rng
                )
        return ClassificationTask(self.settings, self.classes, nodes, self._test, "", {})


def _calculate_scores(
    task: ClassificationTask, counts: Sequence[formulas.ConfusionMatrix]
) -> Arrays:
    return {
        "default": list(map(formulas.calculate_score, counts)),
        "accuracy": list(map(formulas.calculate_balanced_accuracy, counts)),
        "published": [
            formulas.calculate_published_score(confusion, count_labels(task, node))
            for node, confusion in enumerate(counts)
        ],
    }


def _score_copier(
    seed: int, evaluator: GantEvaluator, initial: Tensors, joint: Tensors, test_set: LabelledImages
) -> list[float]:
    """Score a node without data, which must commit while only the initial weights are public.

    The three scores are for no commitment check, for revealing a copy of the joint model, and for
    revealing the committed update.
    """
    key, domain, data = SigningKey.from_seed(seed, "copier"), Domain(0, bytes(20)), bytes(32)
    rng = np.random.default_rng(_derive_seed(seed, "copier"))
    committed_model, copy = (
        unflatten_vector(rng.normal(m.to_vector(), COPIER_NOISE), m) for m in (initial, joint)
    )
    entry = GantEntry.from_update(key, domain, calculate_update(committed_model, initial), data)
    revealed_models = [
        entry.verify_reveal(domain, sign_reveal(key, domain, update, data), update, initial)
        for update in (calculate_update(copy, initial), calculate_update(committed_model, initial))
    ]
    return [
        0.0
        if isinstance(model, str)
        else formulas.calculate_score(evaluator.calculate_confusion(model, test_set))
        for model in (copy, *revealed_models)
    ]


def _derive_seed(seed: int, *purpose: str | int) -> int:
    return derive_random_number(hash_words(seed), "gant experiment", *purpose) % 2**53
