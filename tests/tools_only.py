"""The install beside torch and NumPy alone, imitated by hiding every other package.

test_tools_only.py runs this program. It prints the cases that did not end as they should.
"""

import contextlib
import io
import json
import re
import sys
from importlib.machinery import PathFinder

# What `pip install torch numpy` brings.
PRESENT = {"torch", "torchgen", "functorch", "numpy", "torchclinic", "cuda", "nvidia", "triton"}
PRESENT |= {"filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy"}
PRESENT |= {"setuptools", "typing_extensions"}

SET_UP = """
import pathlib, torch, torchclinic as tc
from torch import nn
from torchclinic.cli import main

build = lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
model, x, y = build(), torch.randn(16, 4), torch.randint(2, (16,))
optimizer, loss = torch.optim.SGD(model.parameters(), lr=0.1), nn.functional.cross_entropy

def step(rows=16):
    optimizer.zero_grad()
    loss(model(x[:rows]), y[:rows]).backward()
    optimizer.step()

with torch.profiler.profile() as profile:
    step()
profile.export_chrome_trace("trace.json")
torch.save(model.state_dict(), "model.pt")
pathlib.Path("log").write_text("mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)")
header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
pathlib.Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"1")
"""
# Each case, with what its refusal must tell pip to install. None if it must work.
CASES = {
    "[getattr(tc, name) for name in tc.__all__]": None,
    "tc.checkup(model, optimizer, step)": None,
    "with tc.watch() as run: step()": None,
    "with tc.profiling.breakdown() as timed: step()": None,
    "run.plot()": "matplotlib",
    "tc.optim.audit(model, optimizer)": None,
    "with tc.optim.changes(model): step()": None,
    "tc.optim.rebind(model, optimizer)": None,
    "tc.checkpoints.save(model, 'run.pt'); tc.checkpoints.load(model, 'run.pt')": None,
    "tc.checkpoints.inspect('model.pt')": None,
    "tc.checkpoints.inspect('w.safetensors')": None,
    "tc.errors.explain(pathlib.Path('log').read_text())": None,
    "tc.memory.gpus(), tc.memory.release()": None,
    "tc.memory.find_leak(step)": None,
    "with tc.memory.limit(10**6), tc.memory.track(): step()": None,
    "with tc.memory.monitor() as seen: step(); seen.record()": None,
    "seen.plot()": "matplotlib",
    "tc.memory.backward_in_chunks(model, x, y, loss=loss, chunk_size=4)": None,
    "peak = tc.memory.predict_peak(model, x)": None,
    "peak.plot()": "matplotlib",
    "tc.memory.max_batch_size(step, model=model, optimizer=optimizer, cap=4)": "psutil",
    "tc.memory.max_batch_size(step, model=model, optimizer=optimizer, cap=4, budget=1e6)": None,
    "tc.pruning.report(model, x)": None,
    "tc.pruning.shrink(model, x, 0.5)": "torch-pruning",
    "tc.profiling.compare({'a': step, 'b': step}, seconds=0.01)": None,
    "tc.profiling.difference('trace.json', 'trace.json')": None,
    "tc.profiling.timeline('trace.json')": "matplotlib",
    "team = tc.ensemble.Ensemble([build(), build()])": None,
    "history = team.fit(x, y, loss=loss, lr=0.1, epochs=1)": None,
    "team.fit(x, y, loss=loss, lr=0.1, epochs=1, progress=True)": "tqdm",
    "team.fit(x.numpy(), y.numpy(), loss=loss, lr=0.1, epochs=0, class_weight=[1, 2])": None,
    "from torchclinic.ensemble import *": None,
    "tc.ensemble.EnsembleClassifier()": "scikit-learn",
    "history.plot()": "matplotlib",
    "tc.tuning.preflight(step)": '"ray[tune]"',
    "with tc.tuning.cluster('local'): pass": '"ray[tune]"',
    "tc.course.images()": None,
    "tc.course.titanic()": "pandas",
    "tc.course.hint('01.1')": "ipython",
    "tc.course.check_environment()": "packaging",
    "from torchclinic.course import figures": "matplotlib",
    "main(['explain', 'log'])": None,
    "main(['checkpoint', 'inspect', 'model.pt'])": None,
    "main(['checkpoint', 'diff', 'model.pt', 'model.pt'])": None,
    "main(['checkpoint', 'fix', 'model.pt', 'fixed.pt'])": None,
    "main(['checkpoint', 'fix', 'model.pt', 'fixed.safetensors'])": "safetensors",
    "main(['trace', 'merge', 'trace.json', '-o', 'merged.json'])": None,
    "main(['init', 'workbook'])": None,
    "main(['answers', '05'])": '"ray[tune]"',
    "main(['doctor'])": "packaging",
    "main(['lab'])": "jupyterlab",
}


class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        is_installed = re.search("(site|dist)-packages", repr(spec))
        return None if is_installed and name.partition(".")[0] not in PRESENT else spec


def ending(case, namespace):
    """None if it worked, else what a refusal said to install, else all that there is to tell."""
    from torchclinic import ClinicError

    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            exec(case, namespace)
            refusal = err.getvalue().partition("torchclinic: ")[2]
        except ClinicError as error:
            refusal = str(error)
        except (Exception, SystemExit) as error:
            return repr(error)
    remedy = re.search(r"`pip install ([^ `]+)", refusal)
    return remedy[1] if remedy else refusal or None


if __name__ == "__main__":
    sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
    exec(SET_UP, namespace := {"__name__": "__main__"})
    endings = {case: ending(case, namespace) for case in CASES}
    print(json.dumps({case: end for case, end in endings.items() if end != CASES[case]}, indent=1))
