"""What ordinary models reach as a `TorchTask`, with no tuning. From the repository's root:

python -m scripts.bench_own_tasks
"""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, make_friedman1
from torch import Tensor, nn
from torch.nn import functional

import bladenet
from bladenet import TorchTask

PEER_COUNT = 10
PLAIN_AVERAGING = {"defence": "none"}
FLIPPED_LABELS = {"attack": "label-flip", "attackers": 0.3}


def build_network(inputs: int, outputs: int, *first: nn.Module) -> nn.Module:
    """Return a network with one hidden layer, after the optional `first` layers."""
    return nn.Sequential(*first, nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def build_digits_task(concentration: float | None) -> TorchTask:
    """Return the digits task, split by Dirichlet(`concentration`) per class, or evenly for None."""
    pixels, labels = load_digits(return_X_y=True)
    data: Any = (pixels / 16, labels)
    if concentration:
        rng = np.random.default_rng(0)
        shares = rng.dirichlet([concentration] * PEER_COUNT, 10)
        owners = np.array([rng.choice(PEER_COUNT, p=shares[label]) for label in labels])
        data = {str(n): (pixels[owners == n] / 16, labels[owners == n]) for n in range(PEER_COUNT)}
    return TorchTask(model=lambda: build_network(64, 10), data=data)


def calculate_opaque_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy that bladenet does not recognise, so it applies no label-skew correction."""
    return functional.cross_entropy(outputs, targets)


def build_cases() -> dict[str, tuple[TorchTask, dict[str, Any]]]:
    """Return each benchmark's task and extra settings, by name."""
    inputs, targets = make_friedman1(4000, noise=1, random_state=0)
    friedman = TorchTask(model=lambda: build_network(10, 1), data=(inputs, 2e4 * targets))
    cancer = TorchTask(
        model=lambda: build_network(30, 2, nn.BatchNorm1d(30)),
        data=load_breast_cancer(return_X_y=True),
    )
    skewed = build_digits_task(0.1)
    return {
        "digits": (build_digits_task(None), {}),
        "Friedman 1 × 20,000": (friedman, {}),
        "breast cancer, unscaled": (cancer, {}),
        "digits, Dirichlet 0.5": (build_digits_task(0.5), {}),
        "digits, Dirichlet 0.1": (skewed, {}),
        "  no vote": (skewed, PLAIN_AVERAGING),
        "  no vote, plain loss": (replace(skewed, loss=calculate_opaque_loss), PLAIN_AVERAGING),
        "  30% flip labels": (skewed, FLIPPED_LABELS),
    }


def main() -> None:
    """Run every case, and print its test score, update counts and pay."""
    print(f"{'task':25} score  honest aggregated  hostile  honest ETH: least  median")
    for name, (task, settings) in build_cases().items():
        with tempfile.TemporaryDirectory() as out:
            summary = bladenet.run(
                task, out=out, peers=PEER_COUNT, chain="none", processes=1, **settings
            )
        test, updates = summary["test"], summary["updates"]
        honest = [member for member in summary["members"] if not member["hostile"]]
        pay = [int(member["update_pay_wei"]) / 10**18 for member in honest]
        honest_text = f"{sum(member['aggregated'] for member in honest)} of {updates['honest']}"
        hostile_text = f"{updates['hostile_aggregated']} of {updates['hostile']}"
        score = test.get("accuracy", test.get("r2"))
        print(
            f"{name:25} {score:.3f} {honest_text:>18} {hostile_text:>8} {min(pay):18.3f} "
            f"{np.median(pay):7.3f}"
        )


if __name__ == "__main__":
    main()
