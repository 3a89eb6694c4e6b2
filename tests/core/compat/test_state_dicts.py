import numpy as np
import pytest
import torch
from torch import nn

from torchclinic._core.compat import state_dicts


class Noted(nn.Module):
    def get_extra_state(self):
        return 1


class Counted(str):
    searches = 0

    def startswith(self, prefix):
        Counted.searches += 1
        return super().startswith(prefix)


@pytest.mark.filterwarnings("ignore")
def test_the_keys_that_hold_no_tensor():
    assert list(Noted().state_dict()) == [state_dicts.EXTRA_STATE]
    keys = torch.ao.nn.quantized.Linear(2, 2).state_dict()
    assert f"{state_dicts.PACKED_PARAMS}.dtype" in keys


def test_how_numpy_is_spelt_in_a_pickle():
    pairs = (np.ones(1), state_dicts.NUMPY_ARRAYS), (np.float32(1), state_dicts.NUMPY_SCALARS)
    for value, names in pairs:
        rebuild = value.__reduce__()[0]
        assert f"{rebuild.__module__}.{rebuild.__name__}" in names


def test_metadata_is_written_and_read_by_torch():
    norm = nn.BatchNorm1d(1)
    state = norm.state_dict()
    assert state_dicts.metadata_of(state) == {"": {"version": 2}}
    del state["num_batches_tracked"]
    assert norm.load_state_dict(state, strict=False).missing_keys
    state_dicts.set_metadata(state, {"": {"version": 1}})
    assert not norm.load_state_dict(state).missing_keys


def test_every_way_to_have_a_say_in_loading_is_seen():
    assert not any(map(state_dicts.has_loading_code, (nn.Linear(1, 1), nn.BatchNorm2d(1))))
    assert all(map(state_dicts.has_loading_code, (Noted(), nn.InstanceNorm1d(1), nn.LazyLinear(1))))
    for hook in ("load_state_dict_pre_hook", "load_state_dict_post_hook", "state_dict_post_hook"):
        getattr(layer := nn.Linear(1, 1), f"register_{hook}")(lambda *_: None)
        assert state_dicts.has_loading_code(layer)


def test_dealing_keys_spares_torch_its_search():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(100)))
    state = {Counted(key): value + 1 for key, value in model.state_dict().items()}
    Counted.searches = 0
    with state_dicts.dealing_keys(model.modules()):
        model.load_state_dict(state)
    assert 0 < Counted.searches <= 4 * len(state)
    assert all(map(torch.equal, model.state_dict().values(), state.values()))


def test_hooks_see_the_same_keys_when_they_are_dealt():
    shared, seen = nn.BatchNorm1d(1), []
    model = nn.Sequential(shared, *(nn.Sequential(nn.Linear(1, 1)) for _ in range(20)), shared)
    model.register_load_state_dict_pre_hook(lambda _, s, *__: s.update({"1.0.bias": s.pop("old")}))
    for layer in model.modules():
        layer.register_load_state_dict_pre_hook(lambda _, s, at, *__: seen.append((at, set(s))))
    state = {**model.state_dict(), "old": torch.ones(1), "3.stray": torch.ones(1)}
    attributes = [set(vars(layer)) for layer in model.modules()]

    plain = model.load_state_dict(state, strict=False), seen.copy()
    seen.clear()
    with state_dicts.dealing_keys(model.modules()):
        assert (model.load_state_dict(state, strict=False), seen) == plain
    assert [set(vars(layer)) for layer in model.modules()] == attributes


def test_no_keys_are_lost_when_a_hook_replaces_a_child():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(20)))
    state = {key: value + 1 for key, value in model.state_dict().items()}

    def replace(*_):
        model[5] = nn.Linear(1, 1)

    with model.register_load_state_dict_pre_hook(replace), state_dicts.dealing_keys([model]):
        model.load_state_dict(state)
    assert model[5].bias == state["5.bias"]
    model[0].register_load_state_dict_pre_hook(replace)
    with pytest.raises(RuntimeError, match="5 was replaced"), state_dicts.dealing_keys([model]):
        model.load_state_dict(state, strict=False)
