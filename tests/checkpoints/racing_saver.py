"""For test_changing_files.py: save again and again, in four ways, until standard input closes.

Every value in the nth save is n.
"""

import itertools
import json
import random
import sys
import threading
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import torchclinic as tc

model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).requires_grad_(False)
Path("shards").mkdir()
(parent := threading.Thread(target=sys.stdin.read, daemon=True)).start()


def save_shards(state):
    names = {key: f"model-0000{key[0]}-of-00003.safetensors" for key in state}
    for name in sorted(set(names.values())):
        part = {key: value for key, value in state.items() if names[key] == name}
        safetensors.torch.save_file(part, "shards/.part")
        Path("shards/.part").replace(f"shards/{name}")
        time.sleep(0.002)
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


for number in itertools.takewhile(lambda _: parent.is_alive(), itertools.count(1)):
    for parameter in model.parameters():
        parameter.fill_(number)
    tc.checkpoints.save(model, "renamed.pt")
    torch.save(model.state_dict(), "in_place.pt")
    Path("in_place.safetensors").write_bytes(safetensors.torch.save(model.state_dict()))
    if number == 1 or time.monotonic() % 4 < 2:  # shards load only in a pause
        save_shards(model.state_dict())
    if number == 1:
        print("ready", flush=True)
    time.sleep(random.uniform(0, 0.05))
