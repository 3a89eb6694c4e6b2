"""Chapter 08's comparisons at full size.

    python benchmarks/tuning.py [methods] [ensembles] [--seeds 5]

methods: six search methods on one budget of epochs, and ASHA against running every trial out.
ensembles: Titanic configurations a minute, with an Ensemble in each trial and without.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import optuna
import torch
from ensemble import titanic
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandForBOHB
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.bohb import TuneBOHB
from ray.tune.search.optuna import OptunaSearch
from torch import Tensor, nn

import torchclinic as tc
from torchclinic import course

EPOCHS, TRIALS, BUDGET = 9, 27, 108
SPACE = {"lr": tune.loguniform(1e-4, 1), "width": tune.choice([8, 16, 32, 64, 128, 256])}


def trial(config: dict, rows: dict, seed: int, pauses: bool) -> None:
    torch.manual_seed(seed)
    width, done = int(config["width"]), 0
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = tc.checkpoints.load(model, Path(folder, "s.pt"), optimizer=optimizer).extra["at"]
    for epoch in range(done + 1, EPOCHS + 1):
        course.train(model, optimizer, rows["train"], batch_size=100)
        metrics = {"accuracy": course.accuracy(model, rows["validation"]), "at": time.time()}
        with tempfile.TemporaryDirectory() as folder:
            if pauses:
                path = Path(folder, "s.pt")
                tc.checkpoints.save(model, path, optimizer=optimizer, extra={"at": epoch})
            tune.report(metrics, checkpoint=tune.Checkpoint(folder) if pauses else None)


def search(trainable: Callable, space: dict, storage: str, **options: object) -> tune.ResultGrid:
    results = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=True, **options),
        run_config=tune.RunConfig(storage_path=storage),
    ).fit()
    assert not results.num_errors
    return results


def scores(results: list) -> list[float]:
    """One for each epoch spent, in the order of time."""
    frames = [result.metrics_dataframe for result in results]
    reports = [
        pair for frame in frames for pair in zip(frame["at"], frame["accuracy"], strict=True)
    ]
    return [accuracy for _, accuracy in sorted(reports)]


def one_seed(seed: int, rows: dict, storage: str) -> tuple[dict[str, list[float]], float, float]:
    def run(count: int, space: dict = SPACE, pauses: bool = False, **options: object) -> list:
        options.setdefault("search_alg", BasicVariantGenerator(random_state=seed))
        trainable = tune.with_parameters(trial, rows=rows, seed=seed, pauses=pauses)
        settings = {"metric": "accuracy", "mode": "max", "num_samples": count, **options}
        return list(search(trainable, space, storage, **settings))

    def pick(results: list) -> tune.Result:
        return max(results, key=lambda result: result.metrics["accuracy"])

    whole = BUDGET // EPOCHS
    full = sorted(run(TRIALS), key=lambda result: result.metrics["trial_id"])
    # More trials than the full run, so that ASHA uses up the budget. The first are the same.
    asha = run(TRIALS + 18, scheduler=ASHAScheduler(max_t=EPOCHS, reduction_factor=3))
    same = sorted(asha, key=lambda result: result.metrics["trial_id"])[:TRIALS]
    assert [result.config for result in same] == [result.config for result in full]
    first = full[: whole - 4]
    best = pick(first).config
    nearby = {**best, "lr": tune.grid_search([best["lr"] * f for f in (0.3, 0.6, 1.7, 3)])}
    grid = {
        "lr": tune.grid_search([3e-4, 3e-3, 3e-2, 0.3]),
        "width": tune.grid_search([8, 64, 256]),
    }
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
    bohb = {"search_alg": TuneBOHB(seed=seed), "scheduler": HyperBandForBOHB(max_t=EPOCHS)}
    curves = {
        "grid": scores(run(1, grid)),
        "random": scores(full[:whole]),
        "random, local grid": scores([*first, *run(1, nearby)]),
        "ASHA": scores(asha),
        "TPE": scores(
            run(whole, search_alg=OptunaSearch(sampler=sampler), max_concurrent_trials=2)
        ),
        "BOHB": scores(run(32, pauses=True, max_concurrent_trials=2, **bohb)),
    }
    lost = pick(full).metrics["accuracy"] - pick(same).metrics["accuracy"]
    return curves, len(scores(same)) / len(scores(full)), 100 * lost


def methods(seeds: int, storage: str) -> bool:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    data, runs = course.images(), []
    rows = {"train": data.train.take(4000), "validation": data.validation}
    for seed in range(seeds):
        runs.append(one_seed(seed, rows, storage))
        curves, share, lost = runs[-1]
        fewest = min(map(len, curves.values()))
        print(
            f"seed {seed}: ASHA spent {share:.0%}, lost {lost:.2f} points; shortest search "
            f"{fewest}",
            flush=True,
        )
    print(f"Best validation accuracy, median (range), after {BUDGET // 3} and {BUDGET} epochs")
    for name in runs[0][0]:
        columns = [[100 * max(run[0][name][:n]) for run in runs] for n in (BUDGET // 3, BUDGET)]
        cells = [f"{statistics.median(c):.1f} ({min(c):.1f} to {max(c):.1f})" for c in columns]
        print(f"  {name:<20}", *cells, sep="   ")
    share, lost = (statistics.median(run[column] for run in runs) for column in (1, 2))
    print(f"ASHA, medians: {share:.0%} of the epochs, {lost:.2f} points lost; 50% and 1 allowed")
    return share <= 0.5 and lost <= 1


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["methods", "ensembles"])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"methods", "ensembles"}:
        parser.error(f"there is no part {unknown.pop()!r}: give methods or ensembles")
    with tempfile.TemporaryDirectory() as storage, tc.tuning.cluster("local"):
        met = [
            methods(options.seeds, storage) if part == "methods" else ensembles(storage)
            for part in options.parts
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
