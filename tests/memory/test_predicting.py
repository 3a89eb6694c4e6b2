import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torchclinic as tc


def network():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16, momentum=None), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16 * 14 * 14, 10))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("frozen", [False, True])
def test_it_equals_a_tracked_run_and_leaves_no_trace(kind, frozen):
    with tc.memory.track() as usage:
        model, x, y = network(), torch.randn(8, 3, 16, 16), torch.zeros(8, dtype=torch.long)
        model[0].requires_grad_(not frozen)
        optimizer = kind(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    before, seen = copy.deepcopy(model.state_dict()), []
    model.register_forward_hook(lambda *arguments: seen.append(arguments))
    predicted = tc.memory.predict_peak(model, x, optimizer=optimizer, loss=nn.CrossEntropyLoss())
    assert predicted.peak == pytest.approx(usage.peak, rel=0.005)
    assert sum(predicted.at_peak.values()) == predicted.peak and not seen
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_parts_of_a_model_far_too_large_to_build():
    model, size = nn.Linear(2**20, 2**20, bias=False, device="meta"), 4 * 2**40
    predicted = tc.memory.predict_peak(model, (2, 2**20), optimizer="adamw")
    assert (predicted.parameters, predicted.gradients) == (size, size)
    assert predicted.optimizer_state == 2 * size + 4 and "Not counted on CUDA" in str(predicted)
    assert "TiB" in predicted.plot().alt


def test_the_largest_batch_with_captured_labels():
    model, y = network(), torch.zeros(8, dtype=torch.long)
    options = {"optimizer": "adam", "loss": lambda out: nn.functional.cross_entropy(out, y)}
    predicted = tc.memory.predict_peak(model, (8, 3, 16, 16), **options)
    rows, options["loss"] = predicted.largest_batch(2**25), nn.CrossEntropyLoss()
    peaks = [
        tc.memory.predict_peak(model, (n, 3, 16, 16), **options).peak for n in (rows, rows + 1)
    ]
    assert peaks[0] <= 2**25 < peaks[1] and predicted.largest_batch(1000) == 0


def test_precision_mode_and_device_change_the_answer():
    model, shape = network(), (512, 3, 16, 16)
    prune.l1_unstructured(model[0], "weight", 0.5)
    full = tc.memory.predict_peak(model, shape)
    assert tc.memory.predict_peak(model, shape, autocast=torch.bfloat16).peak < 0.7 * full.peak
    with torch.no_grad():
        assert tc.memory.predict_peak(model, shape).gradients == 0
    deep = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    cpu, cuda = (
        tc.memory.predict_peak(deep, (1, 64), optimizer="adam", device=d) for d in ("cpu", "cuda")
    )
    assert cuda.peak > 1.1 * cpu.peak


class LooksAtValues(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (LooksAtValues(4, 4), {}, "memory.track"),
        (nn.Linear(5, 4), {}, "shape"),
        (nn.LazyLinear(4), {}, "lazy"),
        (nn.Linear(4, 4), {"optimizer": "adma"}, "not an optimizer"),
        (nn.Linear(4, 4), {"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none"),
        (nn.Linear(4, 4), {"autocast": "half"}, "torch.float16"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(tc.ClinicError, match=words):
        tc.memory.predict_peak(model, (2, 4), **options)
