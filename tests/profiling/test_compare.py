"""`compare` on a simulated clock, so that no test depends on how busy the machine is."""

import gc
import json
import random

import pytest
import torch

import torchclinic as tc
from torchclinic.profiling import timing
from torchclinic.profiling.comparison import judge


class Clock:
    now = 0.0

    def taking(self, seconds):
        def function():
            self.now += seconds() if callable(seconds) else seconds

        return function


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_speedups_and_verdicts(clock):
    costs = {"base": 0.01, "half": 0.005, "double": 0.02, "near": 0.0102, "tiny": 1e-5}
    result = tc.profiling.compare({name: clock.taking(cost) for name, cost in costs.items()})
    assert [t.verdict for t in result.values()] == ["same", "faster", "slower", "same", "faster"]
    assert [t.seconds for t in result.values()] == pytest.approx(list(costs.values()))
    assert result["half"].interval == pytest.approx((2, 2))
    assert str(result).splitlines()[2].split() == "half 5.00 ms 2.00x 2.00 to 2.00 faster".split()  # noqa: SIM905


def test_a_cold_start_and_a_drifting_machine_make_no_gain(clock):
    def cost():
        return 1.0 if clock.now < 2 else 0.001 * clock.now

    result = tc.profiling.compare({"a": clock.taking(cost), "b": clock.taking(cost)})
    assert result["b"].verdict == "same"


def test_noise_is_rarely_called_a_difference_and_a_difference_is_found():
    noise = random.Random(0)

    def verdicts(factor, rounds, spread):
        def samples(scale):
            return [scale * noise.lognormvariate(0, spread) for _ in range(rounds)]

        return [judge(samples(factor), samples(1), 0.05).verdict for _ in range(300)]

    alike = verdicts(1, rounds=8, spread=0.5)
    assert alike.count("unclear") >= 291 and "same" not in alike
    assert verdicts(1.15, rounds=50, spread=0.05).count("faster") == 300


def test_it_leaves_no_trace_even_after_an_error():
    def fail():
        raise KeyError

    before = torch.get_rng_state(), random.getstate()
    with pytest.raises(KeyError):
        tc.profiling.compare({"a": lambda: (torch.rand(9), random.random()), "b": fail})
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("candidates", "options", "words"),
    [
        ({"a": list}, {}, "two or more"),
        ([list, list], {}, "dictionary"),
        ({"a": list, "b": torch.ones(1)}, {}, "'b' is a Tensor"),
        ({"a": list, "b": list}, {"tolerance": 5}, "0.05"),
        ({"a": list, "b": list}, {"seconds": float("nan")}, "seconds"),
        ({"a": list, "b": list}, {"warmup": -1}, "warm up"),
    ],
)
def test_bad_input(candidates, options, words):
    with pytest.raises(tc.ClinicError, match=words):
        tc.profiling.compare(candidates, **options)


def test_an_interruption_while_calibrating_leaves_the_samples_equally_long(clock):
    calls = {"a": 0, "b": 0}

    def costing(name):
        calls[name] += 1
        return 0.06 if name == "b" and calls[name] == 4 else 0.0005

    tc.profiling.compare({name: clock.taking(lambda name=name: costing(name)) for name in calls})
    assert abs(calls["a"] - calls["b"]) < 20 < calls["a"] / 10


def test_the_whole_result_turns_into_json(clock):
    result = tc.profiling.compare({"a": clock.taking(1), 2: clock.taking(0.5)}, seconds=0)
    whole = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (whole["baseline"], list(whole["timings"])) == ("a", ["a", "2"])
    assert whole["timings"]["2"] == {
        "seconds": 0.5,
        "speedup": 2,
        "interval": [2, 2],
        "verdict": "faster",
        "samples": [0.5] * 8,
    }


def test_it_waits_for_the_device_and_leaves_its_generator_alone(device, clock, monkeypatch):
    queue, synchronize = [], torch.accelerator.synchronize

    def launch(seconds):
        torch.rand(3, device=device)
        queue.append(seconds)
        clock.now += seconds if device.type == "cpu" else 1e-4

    def drain(*args):
        synchronize(*args)
        clock.now += sum(queue)
        queue.clear()

    if device.type != "cpu":
        monkeypatch.setattr(torch.accelerator, "synchronize", drain)
    wanted = torch.rand(3, device=device)
    torch.manual_seed(0)
    result = tc.profiling.compare({"a": lambda: launch(0.2), "b": lambda: launch(0.1)})
    assert [each.seconds for each in result.values()] == pytest.approx([0.2, 0.1], rel=0.01)
    assert torch.equal(torch.rand(3, device=device), wanted)
