"""`Ensemble.fit` against a loop, the textbook vmap recipe and its compiled form, and as it grows.

    python benchmarks/ensemble.py [--device cuda] [--members 5 100 1000] [--rounds 3]

`fit` is timed whole, over 50 epochs, building the Ensemble included. The rivals are warm, and their
compile time is given apart. So that a run ends, the slow ones do fewer epochs, and the loop trains
at most 20 members: its time is scaled up. Rounds are interleaved, and ratios are their medians.
"""

import argparse
import copy
import statistics
import sys

import ensemble_torch_rivals as rivals
import torch
from ensemble_tasks import TASKS, titanic
from ensemble_timing import Timed, fit, race, ratio, timed
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import torchclinic as tc
from torchclinic import course

EPOCHS = 50


def loop(members: list[nn.Module], x: Tensor, y: Tensor, epochs: int, **options: object) -> Timed:
    some = copy.deepcopy(members[:20])
    share = len(some) / len(members)
    return timed(lambda: rivals.loop(some, x, y, epochs, **options), epochs * share)


def matmul_rate(device: torch.device) -> float:
    square = torch.randn(2048, 2048, device=device)
    return 2 * 2048**3 / min(timed(lambda: square @ square, 1)() for _ in range(5))


def perceptrons(count: int, device: torch.device, rounds: int) -> bool:
    x, y = titanic(device)
    dense = x + 0.01 * torch.randn_like(x)  # no zeros to skip
    members = [
        nn.Sequential(nn.Linear(172, 30), nn.ReLU(), nn.Linear(30, 2)).to(device)
        for _ in range(count)
    ]
    sgd = {"loss": binary_cross_entropy_with_logits, "lr": 0.2}
    adam = {**sgd, "lr": 0.003, "optimizer": "adam"}
    few = max(1, min(10, 200 // count))
    candidates = {
        "loop": loop(members, x, y, max(2, few), **sgd),
        "fit": fit(members, x, y, EPOCHS, **sgd),
        "fit, dense inputs": fit(members, dense, y, EPOCHS, **sgd),
        "fit, bootstrap": fit(members, x, y, 5 * few, bootstrap=True, **sgd),
        "loop, Adam": loop(members, x, y, 2, **adam),
        "fit, Adam": fit(members, x, y, 5 * few, **adam),
    }
    print(f"\n{count:,} members")
    for name, make, epochs in (
        ("textbook vmap", rivals.textbook, few),
        ("compiled vmap", rivals.compiled, 2 * few),
    ):
        run = make(members, x, y)
        print(f"  first epoch of {name}: {timed(lambda run=run: run(1), 1)():.1f} s", flush=True)
        candidates[name] = timed(lambda run=run, epochs=epochs: run(epochs), epochs)
    rivals.loop(copy.deepcopy(members[:1]), x, y, 1, **adam)
    times, rate = race(candidates, rounds), matmul_rate(device)
    work = count * len(x) * 2 * (2 * 172 * 30 + 3 * 30 * 2)
    for name, seconds in times.items():
        gain, middle = (
            ratio(times, "loop, Adam" if "Adam" in name else "loop", name),
            statistics.median(seconds),
        )
        share = "" if name == "fit" else f"{work / middle / rate:6.0%} of the matmul rate"
        print(f"  {name:<18}{middle * 1e3:9.1f} ms an epoch {gain:6.1f}x the loop {share}")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # `track` follows one thread
    with tc.memory.track() as usage:
        fit(members, x, y, 1, **sgd)()
    torch.set_num_threads(threads)
    print(f"  peak of tensors: {usage.peak / 2**20:.1f} MiB")
    return ratio(times, "loop", "fit") >= {5: 8, 100: 30}.get(count, 0)


def growth(device: torch.device, rounds: int) -> bool:
    """Ten times the members may take ten times as long, with 15% for the machine's noise."""
    task, met = TASKS["residual"], True
    x, y = (tensor.to(device) for tensor in task.data())
    members = [task.make().to(device) for _ in range(10_000)]
    options = {**task.options, "validation": (x[:128], y[:128])}
    counts = (10, 100, 1000, 10_000)
    times = race({n: fit(members[:n], x, y, 3, **options) for n in counts}, rounds)
    print("\nThe residual net with Adam and validation, 3 epochs")
    for count in counts[1:]:
        met &= (factor := ratio(times, count, count // 10)) <= 11.5
        each = statistics.median(times[count]) / count
        print(f"  {count:6,} members: {each * 1e3:.2f} ms each, {factor:.1f}x a tenth as many")
    return met


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


OTHERS = {
    "small CNN": (lambda: course.small_cnn(1, 4, (8, 16)), (1, 16, 16)),
    "LSTM": (Reader, (12, 16)),
    "transformer layer": (
        lambda: nn.Sequential(
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(192, 4)
        ),
        (12, 16),
    ),
    "MLP with BatchNorm": (
        lambda: nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)),
        (16,),
    ),
    "MLP 64-128-128-4": (
        lambda: nn.Sequential(
            nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 4)
        ),
        (64,),
    ),
}


def others(device: torch.device, rounds: int) -> bool:
    print("\nOther models, 10 members, 512 rows, 4 epochs")
    gains, options = [], {"loss": cross_entropy, "lr": 0.05}
    for name, (make, shape) in OTHERS.items():
        members = [make().to(device) for _ in range(10)]
        data = torch.randn(512, *shape, device=device), torch.randint(4, (512,), device=device)
        engine = tc.ensemble.Ensemble(members).fit(*data, epochs=1, **options).engine
        pair = {
            "loop": loop(members, *data, 4, **options),
            "fit": fit(members, *data, 4, **options),
        }
        gains.append(ratio(race(pair, rounds), "loop", "fit"))
        print(f"  {name:<20}{gains[-1]:5.2f}x the loop, with the engine {engine}")
    return min(gains) >= 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--members", type=int, nargs="*", default=[5, 100, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{options.device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    met = [perceptrons(count, options.device, options.rounds) for count in options.members]
    met += [part(options.device, options.rounds) for part in (others, growth)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
