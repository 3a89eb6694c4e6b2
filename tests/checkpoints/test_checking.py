"""What matches by name, and would still load wrongly."""

import copy
import json
import signal

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import torchclinic as tc

INF, NAN = float("inf"), float("nan")


def codes(report):
    return {finding.code: finding for finding in report.findings}


def holding(**tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    return model


@pytest.mark.parametrize(
    ("value", "theirs", "ours"),
    [
        (300, torch.int64, torch.int8),
        (-1, torch.int8, torch.uint8),
        (2**63, torch.uint64, torch.int64),
        (2, torch.uint8, torch.bool),
        (2**24 + 1, torch.int32, torch.float32),
        (2**53 + 1, torch.int64, torch.float64),
        (70_000, torch.int32, torch.float16),
        (300, torch.float32, torch.int8),
        (0.5, torch.bfloat16, torch.bool),
        (NAN, torch.float32, torch.int64),
        (INF, torch.float32, torch.int32),
        (1e300, torch.float64, torch.float32),
        (-3.4e38, torch.float32, torch.bfloat16),
        (1e5, torch.bfloat16, torch.float16),
        (1000, torch.float16, torch.float8_e4m3fn),
        (INF, torch.float32, torch.float8_e4m3fn),
        (1e300j, torch.complex128, torch.complex64),
        (1j, torch.complex64, torch.float32),
    ],
)
def test_a_value_that_the_models_dtype_cannot_hold(value, theirs, ours):
    model = holding(a=torch.zeros(2).to(ours), b=torch.zeros(1))
    torch.save({"a": torch.tensor([1, value], dtype=theirs), "b": torch.ones(1)}, "file.pt")
    with pytest.raises(tc.ClinicError, match=f"a is .*{str(ours).removeprefix('torch.')}"):
        tc.checkpoints.load(model, "file.pt")
    assert codes(tc.checkpoints.load(model, "file.pt", partial=True))["partial"].names == ("a",)
    assert model.a.tolist() == [0, 0] and model.b == 1


@pytest.mark.parametrize(
    ("values", "theirs", "ours", "said"),
    [
        ([127, -128], torch.int64, torch.int8, set()),
        ([0, 1], torch.float32, torch.bool, set()),
        ([2**24, -3], torch.int64, torch.float32, set()),
        ([0.1, INF], torch.float16, torch.float32, set()),
        ([65510, -INF, NAN, 1e-30], torch.float32, torch.float16, {"rounded"}),
        ([1.001], torch.float16, torch.bfloat16, {"rounded"}),
        ([0.1j], torch.complex128, torch.complex64, {"rounded"}),
        ([1e-300, 1e-200, 0], torch.float64, torch.float32, {"rounded", "underflow"}),
        ([], torch.float64, torch.float32, {"rounded"}),
    ],
)
def test_a_conversion_that_loads(values, theirs, ours, said, device):
    value = torch.tensor(values, dtype=theirs)
    model = holding(a=torch.ones(len(values), dtype=ours)).to(device)
    torch.save({"a": value}, "file.pt")
    assert codes(tc.checkpoints.load(model, "file.pt")).keys() == {"loaded", *said}
    torch.testing.assert_close(model.a.cpu(), value.to(ours), rtol=0, atol=0, equal_nan=True)


def test_optimizer_state_that_would_overflow(refuses):
    source, model = nn.Linear(1, 1), nn.Linear(1, 1).half()
    optimizer = torch.optim.Adam(source.parameters())
    source(torch.tensor([1e5])).backward()
    optimizer.step()
    tc.checkpoints.save(source, "file.pt", optimizer=optimizer)
    refuses("exp_avg_sq.*too large", model=model, optimizer=torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize(
    "view", [torch.t, torch.flatten, lambda w: w[1:], lambda w: w[:, ::2], lambda w: w[2, 1]]
)
def test_ties_through_views(refuses, view, device):
    weight, good = torch.zeros(3, 4, device=device), torch.randn(3, 4)
    model = holding(a=weight, b=view(weight))
    refuses("ties", {"a": good, "b": view(good) + 1}, model)
    for contents in ({"a": good, "b": view(good).clone()}, {"a": good}):
        weight.zero_()
        torch.save(contents, "file.pt")
        assert ("tied" in codes(tc.checkpoints.load(model, "file.pt"))) == ("b" not in contents)
        assert torch.equal(model.a.cpu(), good) and torch.equal(model.b.cpu(), view(good))


def test_views_that_overlap_in_part_or_not_at_all(refuses):
    flat = torch.zeros(6)
    model = holding(even=flat[::2], odd=flat[1::2])
    refuses("missing from the file: odd", {"even": torch.ones(3)}, model)
    torch.save({"even": torch.ones(3), "odd": torch.full([3], 2.0)}, "file.pt")
    tc.checkpoints.load(model, "file.pt")
    assert flat.tolist() == [1, 2] * 3
    refuses("ties", {"a": torch.ones(4), "b": torch.zeros(3)}, holding(a=flat[:4], b=flat[3:]))


@pytest.mark.parametrize(
    ("lazy", "right", "wrong"),
    [
        (nn.LazyLinear(2), nn.Linear(4, 2), nn.Linear(4, 3)),
        (nn.LazyConv1d(2, 3), nn.Conv1d(4, 2, 3), nn.Conv1d(4, 2, 1)),
        (nn.LazyConv1d(2, 3, bias=False), nn.Conv1d(4, 2, 3, bias=False), nn.Linear(4, 2, False)),
        (
            nn.LazyConvTranspose1d(6, 3, groups=2),
            nn.ConvTranspose1d(4, 6, 3, groups=2),
            nn.ConvTranspose1d(4, 6, 3),
        ),
        (nn.LazyBatchNorm1d(), nn.BatchNorm1d(4), nn.LayerNorm((4, 4))),
    ],
)
def test_a_lazy_layer_takes_only_the_sizes_that_it_would_get(lazy, right, wrong):
    model, x = lazy, torch.randn(2, 4, 4)
    torch.save(wrong.state_dict(), "file.pt")
    with pytest.raises(tc.ClinicError, match=r"weight is .* in the file, \(.*any"):
        tc.checkpoints.load(model, "file.pt")
    assert model.has_uninitialized_params()
    torch.save(right.state_dict(), "file.pt")
    assert "lazy-filled" in codes(tc.checkpoints.load(model, "file.pt"))
    assert torch.equal(model(x), right(x))


def test_a_lazy_layer_is_not_filled_in_part():
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2))
    torch.save(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2, bias=False)).state_dict(), "file.pt")
    report = tc.checkpoints.load(model, "file.pt", partial=True)
    assert codes(report)["partial"].names == ("1.weight", "1.bias")
    assert model(torch.ones(4)).shape == (2,)


@pytest.mark.parametrize("trap", ["buffer", "real buffer", "attribute", "tie"])
def test_to_empty_is_not_advised_where_it_would_do_harm(trap):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    table = torch.ones(2, device="cpu" if trap == "real buffer" else "meta")
    if trap == "tie":
        model[1].weight = model[0].weight
    elif trap == "attribute":
        model[1].table = table
    else:
        model[1].register_buffer("table", table, persistent=False)
    with pytest.raises(tc.ClinicError, match="ties" if trap == "tie" else r"1\.table") as refusal:
        tc.checkpoints.load(model, "file.pt")
    assert "to_empty" not in str(refusal.value) and "real device" in str(refusal.value)


def test_buffers_that_no_file_holds_are_named(build, loads):
    source, model = build(), build()
    model.head.register_buffer("table", torch.ones(2), persistent=False)
    report = loads(source, source.state_dict(), model)
    assert codes(report)["unsaved-buffers"].names == ("head.table",)


def test_tensors_that_torch_would_not_write_to(build, refuses, loads):
    source = build()
    with torch.inference_mode():
        model = build()
    refuses("inference mode", source.state_dict(), model)
    with torch.inference_mode():
        loads(source, model=model)
    expanded = holding(a=torch.zeros(2), b=torch.zeros(1).expand(2))
    refuses("as it was", {"a": torch.ones(2), "b": torch.arange(2.0)}, expanded)


class AtSecondCopy(TorchFunctionMode):
    def __init__(self, action):
        super().__init__()
        self.action, self.copies = action, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            self.copies += 1
            if self.copies == 2:
                self.action()
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("hooked", [False, True])
def test_ctrl_c_while_writing_leaves_all_or_nothing(hooked):
    source, model = (nn.Sequential(*(nn.Linear(1, 1) for _ in range(20))) for _ in range(2))
    torch.save(source.state_dict(), "file.pt")
    if hooked:
        model.register_load_state_dict_post_hook(lambda *_: None)
    wanted = copy.deepcopy((model if hooked else source).state_dict())
    attributes = [set(vars(layer)) for layer in model.modules()]
    with pytest.raises(KeyboardInterrupt), AtSecondCopy(lambda: signal.raise_signal(signal.SIGINT)):
        tc.checkpoints.load(model, "file.pt")
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)
    assert [set(vars(layer)) for layer in model.modules()] == attributes


def test_results_are_whole_as_data(build):
    tc.checkpoints.save(build(), "file.pt", extra={"best": NAN, "scores": torch.ones(2)})
    data = json.loads(json.dumps(tc.checkpoints.load(build(), "file.pt").to_dict()))
    assert data["extra"] == {"best": "nan", "scores": [1, 1]} and data["plan"] is None
    assert data["findings"][0]["code"] == "loaded"
