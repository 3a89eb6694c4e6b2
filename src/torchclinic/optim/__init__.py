"""Check that a model, its optimizers and its scheduler belong together, and repair them."""

from torchclinic.optim.auditing import audit
from torchclinic.optim.rebinding import rebind
from torchclinic.optim.weight_changes import Changes, changes

__all__ = ["Changes", "audit", "changes", "rebind"]
