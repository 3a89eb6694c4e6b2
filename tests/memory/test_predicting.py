import copy
import itertools
import json
import platform
import signal

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.profiler import ProfilerActivity, profile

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
        (nn.Linear(4, 4), {"device": "banana"}, "not a device"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(tc.ClinicError, match=words):
        tc.memory.predict_peak(model, (2, 4), **options)


class Twice(nn.Bilinear):
    def forward(self, x):
        return super().forward(x, x)


def against_ones(loss):
    return lambda output: loss(output, torch.ones_like(output))


def total(output):
    return (output[0] if isinstance(output, tuple) else output).sum()


def convolutions(kind=nn.Conv2d, **options):
    return nn.Sequential(kind(16, 32, 3, **options), nn.ReLU(), kind(32, 32, 3, **options))


def wide():
    return nn.Linear(16, 512)


F = nn.functional
KERNELS = {
    "LSTM": (lambda: nn.LSTM(32, 64), (50, 16, 32), total),
    "deep LSTM": (lambda: nn.LSTM(20, 256, 2, batch_first=True), (8, 30, 20), total),
    "two-way LSTM": (lambda: nn.LSTM(100, 50, bidirectional=True), (40, 8, 100), total),
    "GRU": (lambda: nn.GRU(32, 64), (10, 64, 32), total),
    "convolution": (convolutions, (16, 16, 32, 32), total),
    "transposed": (lambda: convolutions(nn.ConvTranspose2d, stride=2), (8, 16, 12, 12), total),
    "float64": (lambda: convolutions().double(), (8, 16, 24, 24), total),
    "bilinear": (lambda: nn.Sequential(nn.Linear(64, 64), Twice(64, 64, 8)), (256, 64), total),
    "attention": (lambda: nn.TransformerEncoderLayer(64, 4, 64, 0.0), (64, 16, 64), total),
    "logsumexp": (wide, (512, 16), lambda output: output.logsumexp(1).mean()),
    "mse": (wide, (512, 16), against_ones(F.mse_loss)),
    "huber": (wide, (512, 16), against_ones(F.huber_loss)),
    "smooth l1": (wide, (512, 16), against_ones(F.smooth_l1_loss)),
    "bce": (wide, (512, 16), against_ones(F.binary_cross_entropy_with_logits)),
}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="fitted to x86's oneDNN")
@pytest.mark.parametrize("name", KERNELS)
def test_it_agrees_with_the_cpus_real_allocations(name):
    build, shape, loss = KERNELS[name]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        model = build()
        x = torch.ones(shape, dtype=next(model.parameters()).dtype)
        loss(model(x)).backward()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    real = max(itertools.accumulate(sizes))
    assert tc.memory.predict_peak(model, x, loss=loss).peak == pytest.approx(real, rel=0.1)


def test_a_model_on_any_device_is_predicted_whole_and_with_that_devices_note(device):
    model = nn.Linear(256, 256, bias=False).to(device)
    data = tc.memory.predict_peak(
        model, torch.ones(4, 256, device=device), optimizer="adam"
    ).to_dict()
    assert json.loads(json.dumps(data)) == data and data["device"] == device.type
    assert data["parameters"] == data["gradients"] == model.weight.nbytes
    assert data["peak"] == max(map(sum, zip(*data["timeline"].values(), strict=True)))
    assert device.type.replace("cpu", "cuda") in data["note"].lower()


def test_recurrence_on_an_accelerator_is_called_an_estimate():
    predicted = tc.memory.predict_peak(nn.LSTM(8, 32), (5, 64, 8), device="mps")
    assert "estimate" in predicted.note and torch.backends.mkldnn.enabled
    assert predicted.activations > 5 * 64 * 4 * 32 * 4  # the four gates of every time step


def test_ctrl_c_waits_for_the_next_layer():
    reached = []

    class Pressing(nn.Module):
        def forward(self, x):
            signal.raise_signal(signal.SIGINT)
            reached.append(self)
            return x

    with pytest.raises(KeyboardInterrupt):
        tc.memory.predict_peak(nn.Sequential(Pressing(), Pressing()), (2, 4))
    assert len(reached) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_predicted_like_its_source():
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 4))
    optimizer = torch.optim.Adam(model.parameters())
    plain, scripted = (
        tc.memory.predict_peak(each, (32, 64), optimizer=optimizer)
        for each in (model, torch.jit.script(model))
    )
    assert scripted.peak == pytest.approx(plain.peak, rel=0.1) and model[0].weight.grad is None
    assert (scripted.parameters, scripted.gradients) == (plain.parameters, plain.gradients)
