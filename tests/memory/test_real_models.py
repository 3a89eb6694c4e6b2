"""Libraries' models, with their own containers: the right answers, and no false alarm."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import torchclinic as tc

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


def convnext():
    models = pytest.importorskip("torchvision.models.convnext")
    blocks = [models.CNBlockConfig(8, 16, 1), models.CNBlockConfig(16, None, 1)]
    return models.ConvNeXt(blocks, 0.2, num_classes=3), torch.randn(10, 3, 16, 16), cross_entropy


def vit():
    models = pytest.importorskip("torchvision.models")
    model = models.VisionTransformer(16, 8, 1, 2, 16, 32, dropout=0.1, num_classes=3)
    torch.nn.init.normal_(model.heads.head.weight)
    return model, torch.randn(10, 3, 16, 16), cross_entropy


def language_model(kind, config, loss):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = getattr(transformers, config)(
        vocab_size=20, num_hidden_layers=1, num_labels=3, **sizes
    )
    mask = (torch.arange(7) < torch.arange(10)[:, None] % 5 + 3).long()
    x = {"input_ids": torch.randint(1, 20, (10, 7)), "attention_mask": mask}
    return getattr(transformers, kind)(config), transformers.BatchEncoding(x), loss


def bert():
    loss = lambda output, y: cross_entropy(output.logits, y)  # noqa: E731
    return language_model("BertForSequenceClassification", "BertConfig", loss)


def llama():
    loss = lambda output, y: cross_entropy(output.logits[:, 2], y)  # noqa: E731
    return language_model("LlamaForCausalLM", "LlamaConfig", loss)


@pytest.fixture(params=[convnext, vit, bert, llama])
def case(request):
    model, x, loss = request.param()
    y = torch.arange(10) % 3
    return model, x, y, loss, lambda: loss(model(x) if torch.is_tensor(x) else model(**x), y)


def test_find_leak(case):
    model, *_, whole_loss = case
    optimizer, kept = torch.optim.AdamW(model.parameters()), []

    def step():
        optimizer.zero_grad()
        whole_loss().backward()
        optimizer.step()

    assert not tc.memory.find_leak(step, steps=6).findings
    report = tc.memory.find_leak(lambda: kept.append(whole_loss()), steps=6)
    assert [(each.code, each.names) for each in report.findings] == [("leak-graph", ("kept",))]


def test_backward_in_chunks(case):
    model, x, y, loss, whole_loss = case
    tc.memory.backward_in_chunks(model, x, y, loss=loss, chunk_size=4)  # with dropout
    model.eval().zero_grad()
    wanted = torch.autograd.grad(whole_loss(), list(model.parameters()))
    tc.memory.backward_in_chunks(model, x, y, loss=loss, chunk_size=4)
    ours = tuple(parameter.grad for parameter in model.parameters())
    torch.testing.assert_close(ours, wanted, rtol=1e-3, atol=1e-5)


def test_predict_peak(case):
    model, x, y, loss, whole_loss = case
    predicted = tc.memory.predict_peak(model, x, loss=loss, target=y)
    with tc.memory.track() as usage:
        whole_loss().backward()
    batch = sum(tensor.nbytes for tensor in ([x] if torch.is_tensor(x) else x.values()))
    assert predicted.gradients == sum(p.grad.nbytes for p in model.parameters())
    # `track` cannot see the scratch memory of the first convolution, which copies the batch.
    assert (
        0.9 * usage.peak
        <= predicted.peak - predicted.parameters - batch
        <= 1.2 * usage.peak + batch
    )
