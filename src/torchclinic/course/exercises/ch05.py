"""Exercises for chapter 05: search spaces and early stopping. None of them starts Ray."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.variant_generator import generate_variants

from torchclinic.course.exercises.grading import Answer, Exercise, case, require

Config = dict[str, Any]


def draw_log_uniform(low: float, high: float) -> float:
    return float(10 ** np.random.uniform(np.log10(low), np.log10(high)))


def _check_draw_log_uniform(answer: Answer) -> None:
    for low, high in ((1e-4, 1e-1), (2.0, 500.0)):
        with case(f"`low={low:g}` and `high={high:g}`"):
            draws = np.array([np.asarray(answer(low, high), float).item() for _ in range(2000)])
            require(
                low * 0.999 <= draws.min() and draws.max() <= high * 1.001,
                f"your draws run from {draws.min():.3g} to {draws.max():.3g}. Take logarithms of "
                "the limits, and undo them afterwards with the same base.",
            )
            require(
                len(set(draws)) > 1000,
                "your draws repeat themselves. Draw the exponent as a real "
                "number, and do not seed the generator inside the function.",
            )
            thirds = np.histogram(draws, np.geomspace(low, high, 4))[0] / len(draws)
            require(
                np.allclose(thirds, 1 / 3, atol=0.07),
                f"{thirds[2]:.0%} of your draws fall in the top third of the log scale, and "
                f"{thirds[0]:.0%} in the bottom third. Draw the exponent uniformly, not the value.",
            )


def local_grid(best: dict[str, Any]) -> dict[str, Any]:
    lr, width = best["lr"], best["width1"]
    widths = [w for w in (width // 2, width, width * 2) if 4 <= w <= 256]
    return {
        **best,
        "lr": tune.grid_search([lr / 2, lr, lr * 2]),
        "width1": tune.grid_search(widths),
    }


def _check_local_grid(answer: Answer) -> None:
    for width, widths in {32: [16, 32, 64], 256: [128, 256], 4: [4, 8]}.items():
        best = {"width1": width, "width2": 1024 // width, "lr": width / 4096, f"extra{width}": 1}
        with case(f"a winner with `width1={width}`"):
            given = dict(best)
            space = answer(given)
            require(isinstance(space, dict), "return a dictionary, as for `param_space`.")
            require(given == best, "you change `best`. Build a new dictionary.")
            trials = [config for _, config in generate_variants(space)]
            require(
                len(trials) > 1,
                "your space makes one trial. `choice` samples, and a plain list is one value: "
                "only `tune.grid_search` makes a grid.",
            )
            require(
                all({**t, "width1": width, "lr": best["lr"]} == best for t in trials),
                "every other setting, whatever its name, must keep the winner's value.",
            )
            require(
                all(isinstance(t["width1"], int | np.integer) for t in trials),
                "some widths are not integers, and `nn.Linear` would refuse them. Use `//`.",
            )
            found = sorted((t["width1"], round(t["lr"] / best["lr"], 6)) for t in trials)
            factors = sorted({factor for _, factor in found})
            require(
                factors == [0.5, 1, 2],
                f"your learning rates are {factors} times the winner's, not a `grid_search` over "
                "0.5, 1 and 2 times.",
            )
            require(
                found == list(itertools.product(widths, (0.5, 1, 2))),
                f"each learning rate gets the widths {[w for w, f in found if f == 1]}, not "
                f"{widths}. Leave out those beyond the range, instead of clipping them.",
            )


def successive_halving(configs: list[Any], score: Callable[[Any, int], float]) -> Any:
    epochs = 1
    while len(configs) > 1:
        scores = np.array([score(config, epochs) for config in configs])
        best_first = np.argsort(-np.nan_to_num(scores, nan=-np.inf))
        configs = [configs[i] for i in best_first[: (len(configs) + 1) // 2]]
        epochs *= 2
    return configs[0]


def _check_successive_halving(answer: Answer) -> None:
    nan = float("nan")
    # Scores at 1, 2 and 4 epochs. One rival starts slowly, and wins.
    steady = [(0.1 * n, 0.1 * n, 0.1 * n) for n in (1, 2, 3, 4)]
    rivals = [(0.5, 0.8, 0.9), (0.6, 0.6, 0.6), (0.7, 0.7, 0.7), (0.8, 0.85, 0.85)]
    diverged = [(nan, nan, nan), (0.9, nan, nan)]
    fields: dict[str, tuple[list[Any], dict[int, Iterable[int]], int]] = {
        "8 configs": (steady + rivals, {1: range(8), 2: [4, 5, 6, 7], 4: [4, 7]}, 4),
        "2 configs": (steady[:2], {1: range(2)}, 1),
        "16 configs": (
            [(0.01 * n,) * 3 for n in range(16)],
            {1: range(16), 2: range(8, 16), 4: range(12, 16), 8: [14, 15]},
            15,
        ),
        "5 configs": (steady[:2] + rivals[:3], {1: range(5), 2: [2, 3, 4], 4: [2, 4]}, 2),
        "configs that diverge": (
            [diverged[0], rivals[0], diverged[1], steady[0], rivals[3], steady[1]],
            {1: range(6), 2: [1, 2, 4], 4: [1, 4]},
            1,
        ),
    }
    for description, (curves, rungs, winner) in fields.items():
        with case(description):
            _require_halving(answer, curves, {e: list(ids) for e, ids in rungs.items()}, winner)


def _require_halving(
    answer: Answer, curves: list[Any], rungs: dict[int, list[int]], winner: int
) -> None:
    scored: dict[int, set[int]] = {}

    def score(config: Config, epochs: int) -> float:
        require(epochs in (1, 2, 4, 8, 16), f"you ask for {epochs} epochs. Double them: 1, 2, 4.")
        scored.setdefault(epochs, set()).add(config["id"])
        return float(curves[config["id"]][min(epochs.bit_length() - 1, 2)])

    result = answer([{"id": number} for number in range(len(curves))], score)
    for epochs, wanted in rungs.items():
        found = sorted(scored.get(epochs, ()))
        advice = (
            "Keep half of each round, rounded up."
            if len(found) != len(wanted)
            else "Keep the highest scores of the latest round. `nan` defeats sorting: rank it last."
        )
        require(
            found == wanted,
            f"at {epochs} epochs you score the configs {found}, not {wanted}. {advice}",
        )
    require(result == {"id": winner}, f"you return {result!r}. Return the winning config itself.")


EXERCISES = (
    Exercise(
        "Draw on a log scale",
        draw_log_uniform,
        _check_draw_log_uniform,
        hints=(
            "Between 0.0001 and 0.1, what is uniform is the exponent: from -4 to -1.",
            "Draw uniformly between the logarithms of the two limits.",
            "Return `10 ** np.random.uniform(np.log10(low), np.log10(high))`.",
        ),
        explanation="Going from 0.001 to 0.002 changes training about as much as going from 0.01 "
        "to 0.02, so equal *ratios* deserve equal numbers of trials. Any base will do, as long as "
        "the logarithm and the power share it.",
    ),
    Exercise(
        "Lay a local grid",
        local_grid,
        _check_local_grid,
        hints=(
            "A search space can mix fixed values with ones to search.",
            "Several `tune.grid_search` entries in one space are crossed with each other.",
            "Start from `{**best}`, and replace two entries by `tune.grid_search(values)`. Filter "
            "the widths first.",
        ),
        explanation="Tune crosses the two grids, for nine trials, or six at the edge of the range. "
        "Filtering is better than clipping, which would run the edge value twice. The winner "
        "itself is in the grid, so its neighbours are compared with it on equal terms.",
    ),
    Exercise(
        "Write successive halving",
        successive_halving,
        _check_successive_halving,
        hints=(
            "Loop while more than one config is left. Each round scores, ranks, cuts and doubles.",
            "`(n + 1) // 2` is half of `n`, rounded up. Rank by this round's scores alone.",
            "Every comparison with `nan` is false, so sorting leaves it anywhere. Turn it into "
            "`-inf` first.",
        ),
        explanation="Each round has half the configs and twice the epochs, so rounds cost about "
        "the same, and there are only log2(n) of them. Ranking afresh each time lets a slow "
        "starter overtake, provided that it survives the cuts. ASHA differs in one way: it judges "
        "each trial on arrival, against those seen so far, instead of waiting for the round.",
    ),
)
