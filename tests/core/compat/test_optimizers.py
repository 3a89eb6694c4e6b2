import torch
from torch import nn
from torch.optim import LBFGS, SGD, lr_scheduler

from torchclinic._core.compat import optimizers


def test_the_keys_of_a_schedulers_state():
    optimizer = SGD(nn.Linear(1, 1).parameters(), lr=0.5)
    state = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)]).state_dict()
    assert state[optimizers.LAST_LR] == [0.5]
    assert state[optimizers.INNER_SCHEDULERS][0]["step_size"] == 1


def test_lbfgs_follows_a_new_list_once_refreshed():
    old, new = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(3))
    optimizer = LBFGS([old])

    def closure():
        optimizer.zero_grad()
        (loss := optimizer.param_groups[0]["params"][0].square().sum()).backward()
        return loss

    optimizer.step(closure)
    optimizer.param_groups[0]["params"] = [new]
    optimizer.state.clear()
    optimizers.refresh_lbfgs(optimizer)
    optimizer.step(closure)
    assert new.abs().max() < 1e-3
