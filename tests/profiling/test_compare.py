"""`compare` on a simulated clock, so that no test depends on how busy the machine is."""

import gc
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
