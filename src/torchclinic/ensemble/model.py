"""Many modules of one architecture, held as stacked tensors."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchclinic._core.arguments import check_count
from torchclinic._core.calling import uncompiled
from torchclinic._core.containers import map_tensors
from torchclinic._core.files import PathLike
from torchclinic._core.interrupts import uninterrupted
from torchclinic._core.plain_data import plain_data
from torchclinic._text import listed
from torchclinic.ensemble import saving
from torchclinic.ensemble.fit_arguments import Job, Loss, Rule, checked_data, moved, rule_from
from torchclinic.ensemble.general_engines import WEIGHTS, State
from torchclinic.ensemble.gradient_hooks import refuse_hooks_on_stack, with_gradient_hooks
from torchclinic.ensemble.history import History
from torchclinic.ensemble.members import (
    Stack,
    blueprints,
    modes,
    module_with,
    stack,
    tensors_of,
)
from torchclinic.ensemble.outputs import in_chunks
from torchclinic.ensemble.predicting import linked, member_outputs
from torchclinic.ensemble.rows import count_rows
from torchclinic.ensemble.training import Run
from torchclinic.report import ClinicError

PerMember = float | Sequence[float] | Tensor


class Consensus(NamedTuple):
    """The members' mean output, and its standard deviation over them.

    If the members return a container of tensors, each of the two is such a container.
    """

    mean: Tensor
    disagreement: Tensor

    def to_dict(self) -> dict[str, Any]:
        """Data that `json.dumps` accepts."""
        return plain_data({"mean": self.mean, "disagreement": self.disagreement})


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
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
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

    def forward(self, x: Any) -> Any:
        """Every member's output, as [members, rows, ...]."""
        return self._outputs(tensors_of(self.stacked), x, self.training)

    def _outputs(self, weights: Stack, x: Any, training: bool) -> Any:
        buffers = [name for name, _ in self.stacked.named_buffers()]
        with uncompiled():
            outputs, changed, self._vectorises = member_outputs(
                self._blueprints, weights, buffers, x, training=training, try_vmap=self._vectorises
            )
        for name in buffers if training else ():
            weights[name].copy_(changed[name].detach())
        return outputs

    def fit(
        self,
        x: Any,
        y: Tensor,
        *,
        loss: Loss,
        lr: PerMember,
        epochs: int,
        optimizer: str = "sgd",
        batch_size: int = 32,
        shuffle: bool = True,
        validation: tuple[Any, Tensor] | None = None,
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

        `x` is a tensor, or a container of tensors that all have the samples first.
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
        refuse_hooks_on_stack(weights)
        x, y = checked_data("training", (x, y), device)
        held_out = None if validation is None else checked_data("validation", validation, device)
        rule = rule_from(optimizer, len(self), lr, weight_decay, momentum, betas, eps)
        samples = self.bootstrap_rows(len(y)).to(device) if bootstrap else None
        job = Job(x, y, held_out, loss, rule, batch_size, samples)
        moments, best = self._moments_for(rule, weights), self._best_weights()
        if held_out and not best:
            best = {name: tensor.detach().clone() for name, tensor in weights.items()}

        with torch.no_grad(), uncompiled():
            state = {WEIGHTS: weights, **moments}
            run = Run(self._blueprints, state, best, self.history, job, engine)
            self._moments, self._best, earlier = moments, best, self.history.diverged
            try:
                run.run(epochs, shuffle=shuffle, patience=patience, progress=progress)
            finally:
                with uninterrupted():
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
            self._seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator().manual_seed(self._seed)
        return torch.randint(rows, (len(self), rows), generator=generator, device="cpu")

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
        return modes(with_gradient_hooks(module_with(self._blueprints[i], own)))(self.training)

    @torch.no_grad()
    def predict(
        self, x: Any, *, best: bool = False, link: Callable[[Any], Any] | None = None
    ) -> Consensus:
        """The mean and disagreement in eval mode, without members that diverged.

        `link` is applied to the outputs first, as `torch.sigmoid` turns logits into probabilities.
        """
        count, x = count_rows("x", x), moved("x", x, next(self.parameters()).device)
        weights, usable = self._chosen(best), (self.history.best_epoch > 0) | (not best)
        if not best:
            usable[list(self.history.diverged)] = False
        if not usable.any():
            raise ClinicError("Every member has diverged. Train new ones at a lower learning rate.")

        def consensus(rows: Any) -> Consensus:
            outputs = map_tensors(lambda t: t[usable], self._outputs(weights, rows, training=False))
            if link is not None:
                outputs = linked(link, outputs, int(usable.sum()))
            # Votes and counts have a mean too.
            outputs = map_tensors(lambda t: t.to(torch.result_type(t, 1.0)), outputs)
            return Consensus(
                map_tensors(lambda t: t.mean(0), outputs),
                map_tensors(lambda t: t.std(0, correction=0), outputs),
            )

        return in_chunks(consensus, x, count, 1024)

    def save(self, path: PathLike) -> None:
        """Write the weights, the best weights, the optimizer's state and the history."""
        parts = {"best": self._best, "moments": self._moments, "history": vars(self.history)}
        saving.write(path, {"weights": tensors_of(self.stacked), "seed": self._seed, **parts})

    @classmethod
    def load(cls, path: PathLike, like: nn.Module | Sequence[nn.Module]) -> "Ensemble":
        """`like` is one module of the members' architecture, or a list if their settings differ."""
        saved = saving.read(path)
        history = saved["history"]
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
            if saved["weights"][name].is_complex() != weights[name].is_complex():
                raise ClinicError(
                    f"{listed([name])} is {saved['weights'][name].dtype} in {path}, and "
                    f"{weights[name].dtype} here. Pass a module of the dtype that was saved."
                )
        with torch.no_grad():
            for name, tensor in weights.items():
                tensor.copy_(saved["weights"][name])
        ensemble.history, ensemble._seed = history, saved["seed"]
        ensemble._best, ensemble._moments = saved["best"], saved["moments"]
        return ensemble
