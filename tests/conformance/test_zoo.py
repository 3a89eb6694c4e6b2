"""Each tool on each animal: the right result, or an expected warning or refusal, and no trace."""

import inspect
import json
import re
import warnings

import pytest
import traces
from case import Case
from second_zoo import SECOND_ZOO
from tools import ELSEWHERE, TOOLS
from zoo import ZOO

import torchclinic as tc

ANIMALS = {**ZOO, **SECOND_ZOO}
PAIRS = [
    pytest.param(tool, animal, marks=() if animal == "plain" else pytest.mark.slow)
    for animal in ANIMALS
    for tool in TOOLS
    if TOOLS[tool].takes_a_model or animal == "plain"
    if ANIMALS[animal].is_tabular or not TOOLS[tool].takes_a_table
]


@pytest.mark.parametrize(("tool_name", "animal_name"), PAIRS)
def test_a_tool_is_right_or_says_so(tool_name, animal_name, device):
    tool, animal = TOOLS[tool_name], ANIMALS[animal_name]
    for package in filter(None, (tool.needs, animal.needs)):
        pytest.importorskip(package)
    if animal.cpu_only and device.type != "cpu":
        pytest.skip("not every accelerator can run this one")
    case = Case(animal, device)
    call = tool.prepare(case)
    before = traces.of_case(case, generators=not tool.draws)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = call()
    except tc.ClinicError as refusal:
        if tool_name not in animal.refused_by:
            raise
        assert len(re.findall(r"\.(?: |$)", str(refusal))) >= 2, "give the cause, then the remedy"
        assert not traces.differences(before, traces.of_case(case, generators=not tool.draws))
        return

    if not tool.works:
        assert not traces.differences(before, traces.of_case(case, generators=not tool.draws))
    if type(result).__module__.startswith("torchclinic"):
        data = result.history if isinstance(result, tc.ensemble.Ensemble) else result
        data = getattr(data, "history_", data)
        json.dumps(data.to_dict(), allow_nan=False)
    ours = [
        str(w.message) for w in caught if "conformance" in w.filename and w.category is UserWarning
    ]
    doubts = [
        str(f)
        for f in getattr(getattr(result, "report", result), "findings", ())
        if f.severity != "info"
    ]
    assert tool.meets_a_fault or tool_name in animal.warned_by or not ours + doubts
    if not ours:  # a Python warning is how a tool says that its result is not the exact one
        tool.oracle(case, result)


def test_every_public_tool_takes_part():
    public = {"checkup", "ensemble.Ensemble", *(f"ensemble.{n}" for n in tc.ensemble.ON_FIRST_USE)}
    for topic in (name for name in tc.__all__ if inspect.ismodule(getattr(tc, name))):
        names = [] if topic == "course" else getattr(tc, topic).__all__
        public |= {f"{topic}.{name}" for name in names if name.islower()}
    public |= {name for name in tc.__all__ if inspect.isfunction(getattr(tc, name))}
    assert public == TOOLS.keys() | ELSEWHERE
