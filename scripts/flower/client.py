"""Flower's client. Each of Ray's actors loads a peer's data once, and imports only what it uses."""

import pickle
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import plain
import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

app = ClientApp()


@cache
def _load_pickle(path: str) -> Any:
    return pickle.loads(Path(path).read_bytes())  # The server has just written it.


class BatchDataset(Dataset[tuple[Tensor, Tensor]]):
    """Gathers a whole batch at once, which spares the loader a call per row."""

    def __init__(self, arrays: dict[str, Any], window: int) -> None:
        self._arrays, self._window = arrays, window

    def __getitem__(self, rows: Any) -> tuple[Tensor, Tensor]:
        inputs, labels, starts = (self._arrays[key] for key in ("inputs", "labels", "starts"))
        steps = np.maximum(rows[:, None] + np.arange(1 - self._window, 1), starts[rows, None])
        return torch.from_numpy(inputs[steps]), torch.from_numpy(labels[rows]).long()


def _sample_balanced_batches(pools: list[Any], config: Any, seed: int) -> Iterator[Any]:
    rng, size = np.random.default_rng(seed), config["batch_size"] // len(pools)
    for _ in range(config["steps"]):
        yield np.concatenate([rng.choice(pool, size) for pool in pools])


def _train_with_plain_torch(
    peer: int, arrays: ArrayRecord, config: Any, seed: int
) -> tuple[ArrayRecord, int]:
    data, round_index = _load_pickle(f"{config['directory']}/{peer}"), config["server-round"] - 1
    net = plain.PlainNetwork(data["inputs"].shape[1])
    net.load_state_dict(arrays.to_torch_state_dict())
    pools = [rows for label in (0, 1) if len(rows := np.flatnonzero(data["labels"] == label))]
    sampler = _sample_balanced_batches(pools, config, seed)
    loader = DataLoader(BatchDataset(data, config["window"]), batch_size=None, sampler=sampler)
    learns_statistics = config["learns_statistics"][round_index] and len(pools) == 2
    plain.train_network(net, loader, config["rates"][round_index], learns_statistics)
    return ArrayRecord(net.state_dict()), sum(map(len, pools))


def _train_with_bladenet(
    peer: int, arrays: ArrayRecord, config: Any, seed: int
) -> tuple[ArrayRecord, int]:
    from bladenet.models.task import Lesson

    task = _load_pickle(f"{config['directory']}/task")
    training_config = Lesson(seed, (config["server-round"] - 1) / len(config["rates"]))
    weights = plain.transpose_kernels({name: array.numpy() for name, array in arrays.items()})
    trained = plain.transpose_kernels(task.train(peer, weights, training_config))
    return ArrayRecord({n: Array(a) for n, a in trained.items()}), task.participants[peer].samples


def handle_train_message(message: Message, context: Context) -> Message:
    """Train on the partition in `context`, and reply to `message` with the new weights."""
    torch.set_num_threads(1)
    peer, config = int(context.node_config["partition-id"]), message.content["config"]
    seed = hash((config["seed"], peer, config["server-round"])) % 2**63
    train_function = _train_with_bladenet if config["our_step"] else _train_with_plain_torch
    arrays, samples = train_function(peer, message.content["arrays"], config, seed)
    reply = {"arrays": arrays, "metrics": MetricRecord({"num-examples": samples})}
    return Message(RecordDict(reply), reply_to=message)


app.train()(handle_train_message)
