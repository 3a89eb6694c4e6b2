"""Chapter 08's comparisons at full size.

    python benchmarks/tuning.py [methods] [bohb] [ensembles] [--seeds 400]

methods: six search methods replayed on one budget, and ASHA against running every trial out.
bohb: the replay's own BOHB model against HpBandSter's, on a tenth of the seeds.
ensembles: Titanic configurations a minute, with an Ensemble in each trial and without.
"""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from ensemble_tasks import titanic
from ray import tune
from scipy.stats import sem
from torch import Tensor, nn

import torchclinic as tc
from torchclinic.course import replay
from torchclinic.course.replay.bohb import hyperband

BUDGET, EARLIER, TRIALS = 648, (54, 108, 324), 27
NARROW = {"width": (32, 128), "momentum": (0.9, 0.9), "lr": (1e-3, 0.1), "weight_decay": (0, 1e-3)}


def mean(scores: Sequence[float]) -> str:
    return f"{100 * np.mean(scores):.2f} ± {200 * sem(scores):.2f}"


def row(name: str, searches: list[replay.Search]) -> None:
    cells = [mean([each.best_so_far[n - 1] for each in searches]) for n in (*EARLIER, BUDGET)]
    test = mean([each.test_accuracy for each in searches])
    trials = np.mean([each.trials for each in searches])
    print(f"| {name} | {trials:.0f} | {' | '.join(cells)} | {test} |", flush=True)


def methods(seeds: int) -> bool:
    curves = replay.recording()
    print(f"Trials, best validation accuracy after {(*EARLIER, BUDGET)} epochs, and test accuracy")
    for space in (curves, curves.within(**NARROW)):
        print(f"{np.prod(space.shape)} configurations, the best {space.validation.max():.2%}")
        for name in replay.METHODS:
            row(name, [replay.search(name, BUDGET, seed, space) for seed in range(seeds)])

    shares, lost = [], []
    for seed in range(seeds):
        # With one seed, both draw the same configurations in the same order.
        full, asha = (replay.search(m, TRIALS * curves.epochs, seed) for m in ("random", "ASHA"))
        starts = [spent for spent, (_, epoch) in enumerate(asha.steps) if epoch == 0]
        spent = [*starts, len(asha.steps)][TRIALS]
        assert {point for point, _ in asha.steps[:spent]} == {point for point, _ in full.steps}
        shares.append(spent / len(full.steps))
        lost.append(full.best_so_far[-1] - asha.best_so_far[spent - 1])
    print(f"On the same {TRIALS} configurations, ASHA spent {mean(shares)}% of the epochs")
    print(f"and lost {mean(lost)} points; 50% and 1 allowed")
    return np.mean(shares) <= 0.5 and np.mean(lost) <= 0.01


class HpBandSter:
    """The model that Ray's `TuneBOHB` uses."""

    def __init__(self, axes: int, seed: int) -> None:
        from ConfigSpace import ConfigurationSpace
        from hpbandster.optimizers.config_generators.bohb import BOHB

        self.names = [f"x{axis}" for axis in range(axes)]
        self.model = BOHB(ConfigurationSpace(dict.fromkeys(self.names, (0.0, 1.0)), seed=seed))
        np.random.seed(seed)

    def ask(self) -> np.ndarray:
        config, _ = self.model.get_config(None)
        return np.minimum([config[name] for name in self.names], 1 - 1e-9)

    def tell(self, place: np.ndarray, epochs: int, score: float) -> None:
        about = {"budget": epochs, "config": dict(zip(self.names, place.tolist(), strict=True))}
        self.model.new_result(
            SimpleNamespace(result={"loss": -score}, kwargs=about, exception=None)
        )


def bohb(seeds: int) -> bool:
    def theirs(curves: replay.Recording, rng: np.random.Generator, budget: int) -> Iterator:
        return hyperband(curves, HpBandSter(len(curves.shape), int(rng.integers(2**32))))

    logging.getLogger("hpbandster").setLevel(logging.ERROR)
    ends = []
    for name, method, count in (
        ("ours", "BOHB", seeds),
        ("HpBandSter", theirs, max(seeds // 10, 2)),
    ):
        with warnings.catch_warnings(action="ignore"):  # it calls deprecated parts of ConfigSpace
            searches = [replay.search(method, BUDGET, seed) for seed in range(count)]
        row(f"{name}, {count} seeds", searches)
        ends.append([each.best_so_far[-1] for each in searches])
    return abs(np.mean(ends[0]) - np.mean(ends[1])) <= 3 * np.hypot(*map(sem, ends))


def search(trainable: Callable, space: dict, storage: str) -> tune.ResultGrid:
    results = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=storage),
    ).fit()
    assert not results.num_errors
    return results


def perceptron(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(172, width), nn.ReLU(), nn.Linear(width, 2))


def alone(config: dict, x: Tensor, y: Tensor) -> dict:
    model, loss, best = perceptron(config["width"]), nn.BCEWithLogitsLoss(), torch.inf
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for _ in range(40):
        for rows in torch.randperm(712).split(32):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            best = min(best, loss(model(x[712:]), y[712:]).item())
    return {"loss": best}


def together(config: dict, x: Tensor, y: Tensor, rates: list[float]) -> dict:
    ensemble = tc.ensemble.Ensemble([perceptron(config["width"]) for _ in rates])
    options = {"loss": nn.BCEWithLogitsLoss(), "validation": (x[712:], y[712:])}
    history = ensemble.fit(x[:712], y[:712], lr=rates, epochs=40, **options)
    return {"loss": history.best_loss.min().item()}


def ensembles(storage: str) -> bool:
    """The same 384 configurations both ways. Starting the actors is in the time."""
    x, y = titanic(torch.device("cpu"))
    widths, rates = (
        {"width": tune.grid_search([8, 16, 32, 64])},
        torch.logspace(-2, 0.3, 96).tolist(),
    )
    per_minute = []
    for name, trainable, space in (
        (
            "one trial each",
            tune.with_parameters(alone, x=x, y=y),
            {**widths, "lr": tune.grid_search(rates)},
        ),
        ("with ensembles", tune.with_parameters(together, x=x, y=y, rates=rates), widths),
    ):
        start = time.perf_counter()
        best = min(result.metrics["loss"] for result in search(trainable, space, storage))
        per_minute.append(4 * len(rates) * 60 / (time.perf_counter() - start))
        print(f"{name}: {per_minute[-1]:,.0f} configurations a minute, best loss {best:.3f}")
    print(f"{per_minute[1] / per_minute[0]:.1f}x; 10x wanted")
    return per_minute[1] >= 10 * per_minute[0]


def on_a_cluster(_seeds: int) -> bool:
    with tempfile.TemporaryDirectory() as storage, tc.tuning.cluster("local"):
        return ensembles(storage)


def main() -> int:
    parts = {"methods": methods, "bohb": bohb, "ensembles": on_a_cluster}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=400)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}: give {', '.join(parts)}")
    if options.seeds < 2:
        parser.error("a standard error needs 2 seeds or more")
    met = [parts[part](options.seeds) for part in options.parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
