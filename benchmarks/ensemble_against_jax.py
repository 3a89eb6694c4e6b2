"""`Ensemble.fit` against JAX in its best form.

    python benchmarks/ensemble_against_jax.py [--device cuda] [--rounds 7] [residual:100 ...]

A short race picks JAX's fastest form on one device, and its fastest of all. Each must end with the
weights that `fit` gives. Then all train for the same epochs, in interleaved rounds. `fit` is
timed whole, with building the ensemble. JAX is warm: its compile time is given apart.
"""

import argparse
import statistics
import sys
import time

import ensemble_jax
import numpy as np
import torch
from ensemble_tasks import TASKS, Task
from ensemble_timing import fit, race, ratio, ratios, timed

import torchclinic as tc

# `fit` over JAX. The last two played no part in tuning the engine.
TARGETS = {"96-40-5:100": 1.3, "residual:10": 0.7, "residual:100": 1.3}
CASES = ["Titanic:5", "Titanic:100", "Titanic:1000", "one-hot:100", *TARGETS]
CASES += ["embeddings:100", "highway:100"]


def check(task: Task, members: list, data: list, form: ensemble_jax.Form) -> None:
    """A rival that computed something else would prove nothing."""
    ensemble, in_order = tc.ensemble.Ensemble(members), np.arange(len(data[1]))[None]
    assert ensemble.fit(*data, epochs=1, shuffle=False, **task.options).engine == "mlp"
    theirs = ensemble_jax.trainer(task, members, *data, form, in_order)()
    for name, ours in ensemble.stacked.named_parameters():
        other = np.asarray(theirs[name]).reshape(-1, *ours.shape[1:])[: len(members)]
        first = np.stack([member.get_parameter(name).numpy(force=True) for member in members])
        gap, moved = (np.median(np.abs(other - w)) for w in (ours.numpy(force=True), first))
        assert gap <= 0.02 * moved or moved < 1e-3 * task.lr, (name, gap, moved)


def against_jax(case: str, device: torch.device, rounds: int) -> bool:
    name, count = case.split(":")[0], int(case.split(":")[1])
    torch.manual_seed(0)
    task, random = TASKS[name], np.random.default_rng(0)
    members = [task.make().to(device) for _ in range(count)]
    data = [tensor.to(device) for tensor in task.data()]

    def compiled(form: ensemble_jax.Form, epochs: int) -> tuple:
        orders = np.stack([random.permutation(len(data[1])) for _ in range(epochs)])
        start = time.perf_counter()
        run = timed(ensemble_jax.trainer(task, members, *data, form, orders), epochs)
        return run, time.perf_counter() - start

    trials = {f: compiled(f, max(1, 500 // count))[0] for f in ensemble_jax.forms(count, device)}
    speeds = {form: statistics.median(each) for form, each in race(trials, 5).items()}
    best = min(speeds, key=speeds.get)
    alone = min((form for form in speeds if form.devices == 1), key=speeds.get)
    epochs = 200 if count < 100 else 50 if count < 1000 else 20
    candidates, compile_times = {"fit": fit(members, *data, epochs, **task.options)}, {}
    for form in {best, alone}:
        check(task, members, data, form)
        candidates[form], compile_times[form] = compiled(form, epochs)
    times = race(candidates, rounds)
    ours, target = statistics.median(times["fit"]), TARGETS.get(case, 0)
    print(f"{name}, {count:,} members, {epochs} epochs: fit {ours * 1e3:.1f} ms an epoch")
    for label, form in (("best on one device", alone), ("best of all", best)):
        each, seconds = ratios(times, form, "fit"), statistics.median(times[form])
        gain, compiling = statistics.median(each), compile_times[form]
        print(
            f"  {gain:.2f}x ({each[0]:.2f} to {each[-1]:.2f}) JAX's {label}: {form}, "
            f"{seconds * 1e3:.1f} ms; {gain + compiling / (ours * epochs):.2f}x with its "
            f"{compiling:.1f} s of compiling{f'; MISSES {target}x' if gain < target else ''}",
            flush=True,
        )
    return ratio(times, best, "fit") >= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="TASK:MEMBERS")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{options.device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    met = [against_jax(case, options.device, options.rounds) for case in options.cases]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
