import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.utils import prune

from torchclinic._core.compat import modules
from torchclinic._wrappers import WRAPPER_STEPS


def test_the_base_classes_cover_their_families():
    assert issubclass(nn.SyncBatchNorm, modules.BatchNorm)
    assert not issubclass(nn.InstanceNorm1d, modules.BatchNorm)
    assert issubclass(nn.InstanceNorm1d, modules.BatchOrInstanceNorm)
    assert issubclass(nn.ConvTranspose3d, modules.Convolution)
    assert issubclass(nn.AlphaDropout, modules.Dropout)


def test_the_tables_hold_what_a_module_registers():
    layer = nn.BatchNorm1d(1)
    layer.child = nn.LSTM(1, 1)
    layer.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert [next(iter(vars(layer)[t])) for t in modules.TABLES] == [
        "child",
        "weight",
        "running_mean",
    ]
    assert modules.unsaved_buffer_names(layer) == {"unsaved"}
    assert vars(layer.child)[modules.RNN_WEIGHT_REFERENCES][0]() is layer.child.weight_ih_l0


def test_every_kind_of_hook_is_found():
    layer = nn.Linear(1, 1)
    assert not any(modules.hook_tables(layer.weight).values())
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(layer, f"register_{kind}_hook")(print)
    layer.weight.register_hook(print)
    layer.weight.register_post_accumulate_grad_hook(print)
    tables = [*modules.hook_tables(layer).values(), *modules.hook_tables(layer.weight).values()]
    assert [list(table.values()) for table in tables] == [[print]] * 6
    assert modules.forward_pre_hooks(layer) == [print]


def test_masks_are_named():
    assert modules.masked_names(prune.identity(nn.Linear(1, 1), "bias")) == ["bias"]


def test_wrappers_spell_their_steps_as_we_expect():
    layer = nn.Identity()
    wrappers = nn.DataParallel(layer), torch.compile(layer), checkpoint_wrapper(layer)
    steps = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert {*steps, FSDP_WRAPPED_MODULE} == WRAPPER_STEPS
