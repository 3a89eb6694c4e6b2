"""A training script for test_saving.py: `resumable_run.py CHECKPOINT [die]`."""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchclinic as tc

path, mode = Path(sys.argv[1]), sys.argv[2:]
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
parts = {"optimizer": optimizer, "scheduler": scheduler}
done = tc.checkpoints.load(model, path, **parts).extra["done"] if path.exists() else 0
print(done)


def write_half_then_die(_, file):
    file.write(b"PK half a file")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


for step in range(done + 1, 9):
    optimizer.zero_grad()
    x = torch.randn(6, 4) * random.random() + np.random.normal()
    model(x).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if step == 4 and mode:
        torch.save = write_half_then_die
    tc.checkpoints.save(model, path, **parts, extra={"done": step})
