import copy
import re
from functools import partial

import pytest


def renaming(rename):
    return lambda state, model=None: {rename(key): value for key, value in state.items()}


def roll_back(model, state, snapshot=copy.deepcopy, strict=True, assign=False):
    backup = snapshot(model.state_dict())
    try:
        model.load_state_dict(state, strict=strict, assign=assign)
    except RuntimeError:
        model.load_state_dict(backup)
        return False
    return True


def try_every_prefix(state, model):
    wanted = set(model.state_dict())

    def prefixes(key):
        steps = re.match(r"((module|_orig_mod)\.)*", key)[0].split(".")
        return ["".join(f"{step}." for step in steps[:count]) for count in range(len(steps))]

    for old in prefixes(min(state)):
        for new in prefixes(min(wanted)):
            renamed = {new + key.removeprefix(old): value for key, value in state.items()}
            if set(renamed) == wanted:
                return renamed
    raise ValueError


def by_position(state, model):
    return dict(zip(model.state_dict(), state.values(), strict=False))


ANSWERS = [
    ("02.1", renaming(lambda key: re.sub(r"^module\.", "", key)), None),
    ("02.1", renaming(lambda key: key.replace("module.", "")), "conv_module.weight"),
    ("02.1", renaming(lambda key: key[7:]), "only when"),
    ("02.1", renaming(lambda key: key.lstrip("module.")), "lstrip"),
    ("02.1", lambda state: {key[1:]: value for key, value in state.items()}, "dot included"),
    ("02.2", roll_back, None),
    ("02.2", partial(roll_back, assign=True), "assign=True"),
    ("02.2", partial(roll_back, snapshot=dict), "shares the model's memory"),
    ("02.2", partial(roll_back, strict=False), "missing key"),
    ("02.3", try_every_prefix, None),
    ("02.3", renaming(lambda key: key.removeprefix("module.")), "however many"),
    ("02.3", renaming(lambda key: re.sub(r"(module|_orig_mod)\.", "", key)), "must be added"),
    ("02.3", by_position, "wrong tensors"),
]


@pytest.mark.parametrize(("number", "answer", "words"), ANSWERS)
def test_answer(judged, number, answer, words):
    judged(number, answer, words)
