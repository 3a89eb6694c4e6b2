"""For each code, real calls that raise it on a CPU."""

import copy
import io
import warnings
from argparse import Namespace
from collections import OrderedDict

import torch
from torch import nn, ones
from torch.nn import functional as fn
from torch.nn.utils import prune

import torchclinic as tc


def leaf(*shape):
    return ones(*shape, requires_grad=True)


def labels(*values):
    return torch.tensor(values)


def stale_state():
    model = nn.Linear(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = ones(5, 3)
    model(ones(3)).sum().backward()
    optimizer.step()


def step_between():
    model = nn.Linear(2, 2)
    loss = model(leaf(1, 2)).sum()
    with torch.no_grad():
        model.weight += 1
    loss.backward()


def twice():
    loss = leaf(2).exp().sum()
    loss.backward()
    loss.backward()


def from_inference():
    with torch.inference_mode():
        x = ones(2)
    return x * leaf(2)


def anomaly():
    with torch.autograd.set_detect_anomaly(True):
        (leaf(2) * 0).sqrt().mul(0).sum().backward()


def broadcast_warning():
    with warnings.catch_warnings(action="error"):
        fn.mse_loss(ones(4, 1), ones(4))


def pruned():
    return prune.identity(nn.Linear(2, 2), "weight")


def load_into_linear(state):
    nn.Linear(2, 2).load_state_dict(state)


def saved(value, edit=lambda data: data):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(edit(file.getvalue()))


def lost_metadata():
    from torchvision.models import mnasnet0_5

    model = mnasnet0_5()
    model.load_state_dict(OrderedDict(model.state_dict().items()))


def other_groups():
    torch.optim.SGD([leaf(1)]).load_state_dict(torch.optim.SGD([leaf(1), leaf(1)]).state_dict())


def over_the_limit():
    with tc.memory.limit(100):
        ones(1000)


PROVOKED = [
    ("matmul-shapes", lambda: nn.Linear(256, 10)(ones(8, 400)), "nn.Linear(400, 10)"),
    ("matmul-shapes", lambda: nn.Linear(48, 10)(ones(2, 3, 4, 4)), "flatten(1)"),
    ("conv-channels", lambda: nn.Conv2d(3, 4, 3)(ones(2, 8, 8, 3)), "permute"),
    ("conv-channels", lambda: nn.Conv2d(1, 4, 3)(ones(32, 8, 8)), "unsqueeze(1)"),
    ("input-rank", lambda: nn.Conv2d(3, 4, 3)(ones(8, 8)), "[8, 8]"),
    ("input-rank", lambda: nn.BatchNorm2d(3)(ones(8, 3)), "2D"),
    ("input-rank", lambda: nn.LSTM(3, 3)(ones(1, 1, 1, 3)), "4D"),
    ("image-too-small", lambda: nn.Conv2d(1, 1, 5)(ones(1, 1, 2, 2)), ""),
    ("image-too-small", lambda: nn.MaxPool2d(2)(ones(1, 1, 1, 1)), ""),
    ("norm-features", lambda: nn.BatchNorm1d(3)(ones(2, 4)), "size 3, and was given 4"),
    ("norm-features", lambda: nn.LayerNorm(3)(ones(2, 4)), "[2, 4]"),
    ("reshape-size", lambda: ones(10).view(-1, 4), "10 numbers"),
    ("view-strides", lambda: ones(2, 3).T.view(-1), "reshape"),
    ("stack-sizes", lambda: torch.stack([ones(2), ones(3)]), "item 1 has [3]"),
    ("cat-sizes", lambda: torch.cat([ones(1, 2), ones(1, 3)]), "2 against 3"),
    ("optimizer-state-shape", stale_state, "chapter 01"),
    ("broadcast-shapes", lambda: ones(2) + ones(3), "2 and 3"),
    ("dimension-range", lambda: ones(2).softmax(1), "dimension 1"),
    ("batch-of-one", lambda: nn.BatchNorm1d(3)(ones(1, 3)), "[1, 3]"),
    ("rnn-input-size", lambda: nn.LSTM(3, 4)(ones(2, 2, 5)), "input_size=5"),
    ("rnn-hidden-size", lambda: nn.GRU(3, 4)(ones(2, 5, 3), ones(1, 2, 4)), "takes 5 to be"),
    ("rnn-hidden-size", lambda: nn.LSTM(3, 4)(ones(2, 5, 3), (ones(1, 2, 4),) * 2), "batch_first"),
    ("tuple-for-tensor", lambda: nn.Sequential(nn.GRU(3, 4), nn.Linear(4, 1))(ones(2, 3)), ""),
    ("loss-batch-size", lambda: fn.cross_entropy(ones(2, 3), labels(0, 0, 0)), "2 rows for 3"),
    ("loss-target-shape", broadcast_warning, "[4, 1]"),
    ("loss-target-shape", lambda: fn.binary_cross_entropy_with_logits(ones(4, 1), ones(4)), "[4]"),
    ("label-rank", lambda: fn.cross_entropy(ones(2, 3), labels([0], [0])), ""),
    ("label-range", lambda: fn.cross_entropy(ones(1, 3), labels(3)), "at least 4"),
    ("label-range", lambda: fn.cross_entropy(ones(1, 3), labels(-1)), "ignore_index"),
    ("embedding-range", lambda: nn.Embedding(3, 2)(labels(3)), ""),
    ("index-range", lambda: ones(3)[5], "3 entries"),
    ("device-mismatch", lambda: ones(2) + ones(2, device="meta"), "meta and cpu"),
    ("label-dtype", lambda: fn.cross_entropy(ones(2, 3), ones(2)), "Float"),
    ("target-dtype", lambda: fn.binary_cross_entropy(ones(1), labels(1)), "Long"),
    ("target-dtype", lambda: fn.binary_cross_entropy_with_logits(ones(1), labels(1)), "Long"),
    ("target-dtype", lambda: fn.cross_entropy(ones(1, 2), labels([0, 1])), "Long"),
    ("index-dtype", lambda: nn.Embedding(3, 2)(ones(1)), "long()"),
    ("dtype-mismatch", lambda: nn.Linear(2, 2)(ones(1, 2).double()), "NumPy"),
    ("dtype-mismatch", lambda: ones(2, 2) @ ones(2, 2).double(), "NumPy"),
    ("dtype-mismatch", lambda: nn.Conv2d(1, 1, 1)(ones(1, 1, 1, 1).byte()), "pixels"),
    ("dtype-mismatch", lambda: nn.LSTM(2, 2)(ones(1, 2).double()), "NumPy"),
    ("bce-range", lambda: fn.binary_cross_entropy(ones(1) * 2, ones(1)), "Logits"),
    ("numpy-from-device", lambda: ones(1, device="meta").numpy(), "meta"),
    ("meta-tensor", lambda: nn.Linear(1, 1, device="meta").to("cpu"), "to_empty"),
    ("not-a-scalar", lambda: ones(3).item(), "chapter 04"),
    ("tensor-as-condition", lambda: nn.MSELoss(ones(2), ones(2)), "MSELoss()("),
    ("modified-in-place", lambda: leaf(3).exp().add_(1).sum().backward(), "Exp"),
    ("modified-in-place", step_between, "weight"),
    ("second-backward", twice, "detach"),
    ("leaf-in-place", lambda: leaf(2).add_(1), "no_grad"),
    ("no-graph", lambda: ones(()).backward(), ""),
    ("backward-not-scalar", lambda: leaf(2).backward(), ""),
    ("numpy-with-graph", lambda: leaf(2).numpy(), ""),
    ("inference-tensor", from_inference, ""),
    ("nan-gradient", anomaly, "Sqrt"),
    ("deepcopy-with-graph", lambda: copy.deepcopy(pruned()), ""),
    ("no-parameters", lambda: torch.optim.SGD([]), ""),
    ("not-a-leaf", lambda: torch.optim.SGD([leaf(1) * 2]), ""),
    ("vmap-randomness", lambda: torch.vmap(nn.Dropout())(ones(2, 2)), ""),
    ("vmap-values", lambda: torch.vmap(lambda x: x * x.item())(ones(2)), ""),
    ("vmap-values", lambda: torch.vmap(lambda x: x if x > 0 else -x)(ones(2)), ""),
    ("compiled-keys", lambda: load_into_linear({"_orig_mod.weight": ones(2, 2)}), ""),
    ("wrapped-keys", lambda: load_into_linear({"module.weight": ones(2, 2)}), ""),
    ("pruned-keys", lambda: load_into_linear(pruned().state_dict()), ""),
    ("nested-checkpoint", lambda: load_into_linear({"epoch": 1, "model": {}}), '["model"]'),
    ("different-keys", lambda: load_into_linear({"weight": ones(2, 2)}), "`bias`"),
    ("checkpoint-shape", lambda: load_into_linear(nn.Linear(3, 2).state_dict()), "[2, 3] in the"),
    ("lost-metadata", lost_metadata, ""),
    ("optimizer-groups", other_groups, ""),
    ("weights-only", lambda: torch.load(saved(Namespace())), ""),
    ("damaged-file", lambda: torch.load(saved(ones(9), lambda data: data[:300])), ""),
    ("old-profiler-argument", lambda: torch.profiler.profile(use_cuda=True), ""),
    ("out-of-memory", over_the_limit, "3.9 KiB"),
    ("host-out-of-memory", lambda: torch.empty(2**58), "TiB"),
]
if not torch.cuda.is_available():
    PROVOKED += [
        ("no-cuda", lambda: ones(1).cuda(), ""),
        ("saved-on-cuda", lambda: torch.serialization.default_restore_location(0, "cuda:0"), ""),
    ]
