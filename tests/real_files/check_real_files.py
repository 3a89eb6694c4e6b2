"""Files from other libraries. They need downloads, so only `make real-files` runs this."""

import lightning
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from torch import nn
from torchvision.models import resnet18
from transformers import AutoConfig, AutoModelForCausalLM

import torchclinic as tc
from torchclinic import course


def test_timms_resnet18_loads_into_torchvisions():
    weights, model = course.pretrained_resnet18(), resnet18()
    report = tc.checkpoints.load(model, course.output_dir("downloads"))
    assert [finding.code for finding in report.findings] == ["loaded"]
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_smollm2_loads_unless_it_is_on_the_meta_device():
    files = ["config.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    config, tokens = AutoConfig.from_pretrained(folder), torch.arange(100, 116)[None]
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    with pytest.raises(tc.ClinicError, match=r"real device.*inv_freq"):
        tc.checkpoints.load(empty, folder)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tc.checkpoints.load(model, folder)
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(tokens).logits, wanted(tokens).logits)


class Task(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = course.small_cnn()
        self.criterion = nn.CrossEntropyLoss(weight=torch.ones(10))

    def training_step(self, batch):
        loss = self.criterion(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_written_by_lightning():
    task, best = Task(np.float64(0.01)), lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=[best])
    rows = torch.utils.data.TensorDataset(torch.randn(6, 1, 28, 28), torch.arange(6))
    trainer.fit(task, torch.utils.data.DataLoader(rows, batch_size=2))

    bare, whole = course.small_cnn(), Task(0.5)
    (optimizer,), (scheduler,) = whole.configure_optimizers()
    assert tc.checkpoints.load(bare, best.best_model_path).extra["global_step"] == 3
    tc.checkpoints.load(whole, best.best_model_path, optimizer=optimizer, scheduler=scheduler)
    for loaded in (bare, whole.net):
        torch.testing.assert_close(loaded.state_dict(), task.net.state_dict(), rtol=0, atol=0)
    assert optimizer.state[whole.net.head.bias]["step"] == 3 and scheduler.last_epoch == 1
