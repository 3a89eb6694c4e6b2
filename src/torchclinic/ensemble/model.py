"""Many modules of one architecture, held as stacked tensors."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from torchclinic._calling import check_count
from torchclinic._text import listed
from torchclinic.ensemble import storing
from torchclinic.ensemble.blocks import WEIGHTS, State, all_forward, chunks, joined
from torchclinic.ensemble.engines import refusing_slow_vmap
from torchclinic.ensemble.history import History
from torchclinic.ensemble.job import Job, Loss, Rule, checked_data, rule_from
from torchclinic.ensemble.members import Stack, blueprints, build, modes, stack, tensors_of
from torchclinic.ensemble.training import Run
from torchclinic.report import ClinicError

PerMember = float | Sequence[float] | Tensor


class Consensus(NamedTuple):
    """The members' mean output, and its standard deviation over them."""

    mean: Tensor
    disagreement: Tensor


class Ensemble(nn.Module):
    """Copies of `members`, which train together. The modules that you pass are never changed.

    >>> ensemble = Ensemble([nn.Linear(3, 1) for _ in range(4)])
    >>> x = torch.randn(20, 3)
    >>> ensemble.fit(x, x[:, :1], loss=nn.MSELoss(), lr=0.1, epochs=5).engine
    'mlp'
    >>> ensemble(x).shape
    torch.Size([4, 20, 1])
    """

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        is_many = isinstance(members, Iterable) and not isinstance(members, nn.Sequential)
        members = list(members) if is_many else []
        if not members:
            raise ClinicError("Give a list of modules: `Ensemble([make() for _ in range(5)])`.")
        self.stacked = nn.Module()
        stacked, first = stack(members), tensors_of(members[0])
        for name, tensor in stacked.items():
            *path, leaf = name.split(".")
            owner = self.stacked
            for step in path:
                owner = owner._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
            if isinstance(first[name], nn.Parameter):
                owner.register_parameter(leaf, nn.Parameter(tensor, first[name].requires_grad))
            else:
                owner.register_buffer(leaf, tensor)
        self.history = History.empty(len(members))
        self._blueprints = blueprints(members)
        self._vectorises = all(each is self._blueprints[0] for each in self._blueprints)
        self._best: Stack = {}
        self._moments: State = {}
        self._seed = -1
        self.train(members[0].training)

    def __len__(self) -> int:
        return len(self._blueprints)

    def __repr__(self) -> str:
        return f"Ensemble({len(self):,} x {type(self._blueprints[0]).__name__})"

    def forward(self, x: Tensor) -> Any:
        """Every member's output, as [members, rows, ...]."""
        return self._outputs(tensors_of(self.stacked), x, self.training)

    def _outputs(self, weights: Stack, x: Tensor, training: bool) -> Any:
        buffers = [name for name, _ in self.stacked.named_buffers()]
        # Copies, since `forward` may leave things on the module that it runs in.
        kinds = {id(each): each for each in self._blueprints}
        scratch = {key: modes(build(b, tensors_of(b)))(training) for key, b in kinds.items()}
        modules = [scratch[id(each)] for each in self._blueprints]
        outputs = None
        if self._vectorises:
            own = {**weights, **{name: weights[name].clone() for name in buffers}}
            # If the fault is the input's, the loop reports it more clearly.
            with suppress(RuntimeError, ValueError, TypeError, UserWarning), refusing_slow_vmap():
                outputs = all_forward(modules[0], own, x)
        if outputs is None:
            each = [
                {n: t[index].clone() if n in buffers else t[index] for n, t in weights.items()}
                for index in range(len(self))
            ]
            pairs = zip(modules, each, strict=True)
            parts = [functional_call(b, w, (x,)) for b, w in pairs]
            outputs, self._vectorises = joined(parts, torch.stack), False
            own = {name: torch.stack([one[name] for one in each]) for name in buffers}
        for name in buffers if training else ():
            weights[name].copy_(own[name].detach())
        return outputs

    def fit(
        self,
        x: Tensor,
        y: Tensor,
        *,
        loss: Loss,
        lr: PerMember,
        epochs: int,
        optimizer: str = "sgd",
        batch_size: int = 32,
        shuffle: bool = True,
        validation: tuple[Tensor, Tensor] | None = None,
        engine: str = "auto",
        momentum: float = 0.0,
        weight_decay: PerMember | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        bootstrap: bool = False,
        patience: int | None = None,
        progress: bool = False,
    ) -> History:
        """Train each member as `torch.optim` would train it alone. A further call goes on.

        `lr` and `weight_decay` may have an entry for each member. With `validation=(x, y)` each
        member's best epoch is kept, and it stops after `patience` epochs without a better one.
        `bootstrap` gives each its own sample of the rows. After an error or an interrupt, the
        ensemble and its `history` are those of the last whole epoch.
        """
        check_count("epochs", epochs, 0)
        if patience is not None:
            check_count("patience", patience)
            if validation is None:
                raise ClinicError("`patience` needs rows to judge by. Pass `validation=(x, y)`.")
        weights, device = tensors_of(self.stacked), next(self.parameters()).device
        x, y = checked_data("training", (x, y), device)
        held_out = None if validation is None else checked_data("validation", validation, device)
        rule = rule_from(optimizer, len(self), lr, weight_decay, momentum, betas, eps)
        samples = self.bootstrap_rows(len(x)).to(device) if bootstrap else None
        job = Job(x, y, held_out, loss, rule, batch_size, samples)
        moments, best = self._moments_for(rule, weights), self._best_weights()
        if held_out and not best:
            best = {name: tensor.detach().clone() for name, tensor in weights.items()}

        with torch.no_grad():
            state = {WEIGHTS: weights, **moments}
            run = Run(self._blueprints, state, best, self.history, job, engine)
            self._moments, self._best, earlier = moments, best, self.history.diverged
            try:
                run.run(epochs, shuffle=shuffle, patience=patience, progress=progress)
            finally:
                self.history = run.history()
        if lost := [member for member in self.history.diverged if member not in earlier]:
            warnings.warn(
                f"These members diverged to NaN or infinity: {listed(lost)}. The others are "
                "unharmed, and `predict` leaves these out. Try a lower learning rate.",
                stacklevel=2,
            )
        return self.history

    def _moments_for(self, rule: Rule, weights: Stack) -> State:
        def moment(kind: str, name: str, weight: Tensor) -> Tensor:
            fresh = torch.zeros_like(weight)
            if kind == "step":
                fresh = weight.new_zeros(len(weight), dtype=torch.float32)
            return self._moments.get(kind, {}).get(name, fresh).to(fresh)

        trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
        return {k: {n: moment(k, n, w) for n, w in trainable.items()} for k in rule.moments}

    def _best_weights(self) -> Stack:
        weights = tensors_of(self.stacked)
        return {name: tensor.to(weights[name]) for name, tensor in self._best.items()}

    def _chosen(self, best: bool) -> Stack:
        if best and not self.history.best_epoch.any():
            raise ClinicError("No member has a best epoch yet. Fit with `validation=(x, y)`.")
        return self._best_weights() if best else tensors_of(self.stacked)

    def bootstrap_rows(self, rows: int) -> Tensor:
        """Which of `rows` rows each member draws. They are the same in every `fit`."""
        if self._seed < 0:
            self._seed = int(torch.randint(2**62, ()))
        generator = torch.Generator().manual_seed(self._seed)
        return torch.randint(rows, (len(self), rows), generator=generator)

    def member(self, i: int, best: bool = False) -> nn.Module:
        """An independent module of the members' class, as it is now or at its best epoch."""
        if not hasattr(i, "__index__") or not -len(self) <= operator.index(i) < len(self):
            raise ClinicError(f"There is no member {i!r}. Give a number from 0 to {len(self) - 1}.")
        i, chosen = operator.index(i), self._chosen(best)
        if best and not self.history.best_epoch[i]:
            raise ClinicError(f"Member {i} never had a finite validation loss. Take another.")
        own = {
            name: chosen[name].detach()[i].requires_grad_(tensor.requires_grad)
            for name, tensor in tensors_of(self.stacked).items()
        }
        return modes(build(self._blueprints[i], own))(self.training)

    @torch.no_grad()
    def predict(
        self, x: Tensor, *, best: bool = False, link: Callable[[Tensor], Tensor] | None = None
    ) -> Consensus:
        """The mean and disagreement in eval mode, without members that diverged.

        `link` is applied to the outputs first, as `torch.sigmoid` turns logits into probabilities.
        """
        weights = self._chosen(best)
        usable = self.history.best_epoch > 0 if best else torch.ones(len(self), dtype=torch.bool)
        if not best:
            usable[list(self.history.diverged)] = False
        if not usable.any():
            raise ClinicError("Every member has diverged. Train new ones at a lower learning rate.")
        parts = []
        for rows in chunks(x.to(next(self.parameters()).device), 1024):
            outputs = self._outputs(weights, rows, training=False)[usable]
            if link is not None:
                outputs = link(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2])
            parts.append((outputs.mean(0), outputs.std(0, correction=0)))
        return Consensus(*joined(parts, torch.cat))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the best weights, the optimizer's state and the history."""
        weights = {name: tensor.detach() for name, tensor in tensors_of(self.stacked).items()}
        parts = {"best": self._best, "moments": self._moments, "history": self.history.to_dict()}
        storing.write(path, {"weights": weights, "seed": self._seed, **parts})

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], like: nn.Module | Sequence[nn.Module]
    ) -> "Ensemble":
        """`like` is one module of the members' architecture, or a list if their settings differ."""
        saved = storing.read(path)
        history = History(**saved["history"])
        count = len(history.best_epoch)
        is_one = isinstance(like, nn.Module) and not isinstance(like, nn.ModuleList)
        ensemble = cls([like] * count if is_one else like)  # type: ignore[arg-type, list-item]
        weights = tensors_of(ensemble.stacked)
        for name in weights | saved["weights"]:
            here, there = (
                list(s[name].shape) if name in s else None for s in (weights, saved["weights"])
            )
            if here != there:
                raise ClinicError(
                    f"The stacked {listed([name])} is {there or 'absent'} in {path}, and "
                    f"{here or 'absent'} here. Pass a module of the architecture that was saved."
                )
        with torch.no_grad():
            for name, tensor in weights.items():
                tensor.copy_(saved["weights"][name])
        ensemble.history, ensemble._seed = history, saved["seed"]
        ensemble._best, ensemble._moments = saved["best"], saved["moments"]
        return ensemble
