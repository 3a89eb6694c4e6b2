"""More awkward models, chosen from real code without sight of the package's source."""

import copy
import types

import torch
from case import CLASSES, FEATURES, SAMPLES, Animal
from torch import nn
from torch.nn.functional import cross_entropy, ctc_loss, mse_loss
from zoo import ESTIMATORS, SHRINK, WIDTH, mlp, sequences, tokens

# Chunks need an output with one row for each sample.
CHUNKS = ("memory.backward_in_chunks",)
# A prediction runs on tensors that have no values.
READS_VALUES = ("memory.predict_peak",)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": WIDTH}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))


def padded(ids):
    """Rows of unequal length, so that the mean of chunks' losses is not the batch's loss."""
    lengths = 2 + torch.arange(len(ids), device=ids.device) % 4
    mask = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


class Experts(nn.Module):
    """Shapes depend on the routing, and the balancing loss stays on the layer with its graph."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(FEATURES, 2), nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        gates = self.router(x).softmax(1)
        self.balance = gates.mean(0).square().sum()
        logits = x.new_zeros(len(x), CLASSES)
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(gates.argmax(1) == index)
            logits.index_add_(0, rows, expert(x[rows]) * gates[rows, index, None])
        return logits, self.balance


class MergingLoRA(nn.Linear):
    """As in loralib: `eval()` adds the adapter to the frozen weight, and `train()` takes it out."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, inputs))
        self.up = nn.Parameter(torch.zeros(outputs, 2))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (self.up @ self.down).detach() * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        base = super().forward(x)
        return base if self.merged else base + x @ self.down.T @ self.up.T


class TimeMajor(nn.Module):
    """CTC wants [time, batch, classes], so the output's first axis is not the batch."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x).log_softmax(2).transpose(0, 1)


def ctc(scores, y):
    frames, samples, _ = scores.shape
    return ctc_loss(scores, y, (frames,) * samples, (y.shape[1],) * samples)


class Stateful(nn.Module):
    """Truncated backpropagation: a plain attribute carries the state from batch to batch."""

    def __init__(self):
        super().__init__()
        self.rnn, self.net, self.hidden = nn.GRU(FEATURES, FEATURES, batch_first=True), mlp(), None

    def forward(self, x):
        goes_on = self.training and self.hidden is not None and self.hidden.shape[1] == len(x)
        outputs, hidden = self.rnn(x, self.hidden if goes_on else None)
        if self.training:
            self.hidden = hidden.detach()
        return self.net(outputs[:, -1])


def quantization_aware():
    """Observers resize their buffers on the first batch, and move them in eval mode too."""
    from torch.ao import quantization

    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class GraphConvolution(nn.Module):
    """One fixed graph, as a sparse buffer, which has no storage and no strides."""

    def __init__(self):
        super().__init__()
        ring = (torch.eye(5) + torch.eye(5).roll(1, 0)) / 2
        self.register_buffer("adjacency", ring.to_sparse())
        self.net = mlp()

    def forward(self, x):
        mixed = torch.sparse.mm(self.adjacency, x.transpose(0, 1).flatten(1))
        return self.net(mixed.unflatten(1, (len(x), FEATURES))).mean(0)


class Spectral(nn.Module):
    """A Fourier neural operator's layer, whose parameter is complex."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(FEATURES // 2 + 1, dtype=torch.cfloat))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.filter, FEATURES)


class ForceField(nn.Module):
    """It answers with the gradient of an energy, so `forward` runs a backward pass of its own."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    @torch.enable_grad()
    def forward(self, x):
        x = x.detach().requires_grad_()
        energy = self.net(x).sum(1, keepdim=True)
        (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=self.training)
        return torch.cat([energy, -slope], 1)


def mixed_precision(model):
    """What `Accelerator.prepare` does to a model, without its process-wide state."""
    from accelerate.utils import convert_outputs_to_fp32

    autocast = torch.autocast(next(model.parameters()).device.type, torch.bfloat16)
    model._original_forward = model.forward
    forward = types.MethodType(autocast(model.forward.__func__), model)
    model.forward = types.MethodType(convert_outputs_to_fp32(forward.__func__), model)
    return model


def renormed():
    """With `max_norm`, a look-up rewrites the table, even in eval mode and under `no_grad`."""
    return nn.Sequential(nn.EmbeddingBag(11, FEATURES, max_norm=1.0), mlp())


class Policy(nn.Module):
    """It answers with a distribution, whose constructor reads values to validate them."""

    def __init__(self):
        super().__init__()
        self.net, self.log_std = mlp(), nn.Parameter(torch.zeros(CLASSES))

    def forward(self, x):
        return torch.distributions.Normal(self.net(x), self.log_std.exp())


class MeanTeacher(nn.Module):
    """As in MoCo: `forward`, not the optimizer, moves a frozen copy, by rebinding `.data`."""

    def __init__(self):
        super().__init__()
        self.student = mlp()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if self.training:
            for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                old.data = 0.9 * old.data + 0.1 * new.data
        with torch.no_grad():
            wanted = self.teacher(x)
        return self.student(x), wanted


SECOND_ZOO = {
    "Llama with labels": Animal(
        llama,
        tokens,
        pack=padded,
        call=lambda model, batch: model(**batch),
        loss=lambda output, _: output.loss,
        refused_by=CHUNKS,
        needs="transformers",
    ),
    "routed experts": Animal(
        Experts,
        loss=lambda out, y: cross_entropy(out[0], y) + 0.1 * out[1],
        refused_by=(*CHUNKS, *READS_VALUES),
    ),
    "merging LoRA": Animal(lambda: mlp(first=MergingLoRA(FEATURES, WIDTH)), warned_by=ESTIMATORS),
    "time-major CTC": Animal(
        TimeMajor,
        lambda n: torch.randn(n, SAMPLES, FEATURES),  # as many frames as samples, to hide the axis
        lambda n: torch.randint(1, CLASSES, (n, 2)),
        loss=ctc,
        refused_by=(*CHUNKS, *READS_VALUES),
    ),
    "stateful GRU": Animal(Stateful, sequences, refused_by=CHUNKS),
    "quantization aware": Animal(quantization_aware, refused_by=(*CHUNKS, *SHRINK)),
    "sparse adjacency": Animal(
        GraphConvolution, sequences, cpu_only=True, refused_by=("ensemble.Ensemble",)
    ),
    "complex filter": Animal(lambda: nn.Sequential(Spectral(), mlp())),
    "force field": Animal(
        ForceField, targets=lambda n: torch.randn(n, 1 + FEATURES), loss=mse_loss
    ),
    "accelerate bf16": Animal(mlp, wrap=mixed_precision, in_bfloat16=True, needs="accelerate"),
    "TorchScript": Animal(
        mlp, wrap=torch.jit.script, refused_by=("ensemble.Ensemble", *ESTIMATORS, *SHRINK)
    ),
    "max norm": Animal(renormed, tokens),
    "Gaussian policy": Animal(
        Policy,
        targets=lambda n: torch.randn(n, CLASSES),
        loss=lambda policy, actions: -policy.log_prob(actions).mean(),
        refused_by=(*CHUNKS, *READS_VALUES),
    ),
    "mean teacher": Animal(
        MeanTeacher,
        loss=lambda out, y: cross_entropy(out[0], y) + mse_loss(*out),
        refused_by=SHRINK,
    ),
}
