import math
import random
from functools import partial

import numpy as np
import pytest
from ray import tune


def grid(best, over=tune.grid_search, whole=int, clip=False):
    widths = [whole(best["width1"] * factor) for factor in (2, 1, 0.5)]
    widths = [min(max(w, 4), 256) for w in widths if clip or 4 <= w <= 256]
    return best | {"width1": over(widths), "lr": over([best["lr"] * f for f in (2, 1, 0.5)])}


def halve(configs, score, epochs=1, rounding=math.ceil, worst=-1):
    def rank(config):
        value = score(config, epochs)
        return worst if math.isnan(value) else value

    ranked = sorted(configs, key=rank, reverse=True)
    if len(configs) == 1:
        return ranked[0]
    return halve(ranked[: rounding(len(configs) / 2)], score, 2 * epochs, rounding, worst)


ANSWERS = [
    ("05.1", lambda low, high: low * (high / low) ** random.random(), None),
    ("05.1", np.random.uniform, "exponent uniformly"),
    ("05.1", lambda low, high: 10 ** np.random.uniform(np.log(low), np.log(high)), "same base"),
    ("05.1", lambda low, high: np.random.choice(np.geomspace(low, high, 4)), "repeat"),
    ("05.2", grid, None),
    ("05.2", partial(grid, over=tune.choice), "samples"),
    ("05.2", partial(grid, whole=float), "not integers"),
    ("05.2", partial(grid, clip=True), "clipping"),
    ("05.3", halve, None),
    ("05.3", partial(halve, rounding=math.floor), "rounded up"),
    ("05.3", partial(halve, worst=math.nan), "rank it last"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
