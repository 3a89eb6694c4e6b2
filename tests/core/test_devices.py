import pytest
import torch

import torchclinic as tc
from torchclinic._core import devices
from torchclinic._core.random_state import preserved_random_state


def test_the_devices_own_generator_is_seeded_and_put_back(device):
    torch.rand(1, device=device)
    with preserved_random_state():
        upcoming = torch.rand(4, device=device)
    seeded = []
    for _ in range(2):
        with preserved_random_state(seed=5):
            seeded.append(torch.rand(4, device=device))
    assert torch.equal(*seeded) and not torch.equal(seeded[0], upcoming)
    assert torch.equal(torch.rand(4, device=device), upcoming)


def test_the_widest_float_can_be_made(device, pytestconfig):
    lacks_it = device.type == "mps" or pytestconfig.getoption("device") == "standin-no-float64"
    assert devices.widest_float(device) == (torch.float32 if lacks_it else torch.float64)


def test_states_of_an_absent_device_are_passed_over(device):
    torch.rand(1, device=device)
    before = devices.generator_states()
    devices.set_generator_states({"xla": [torch.zeros(3, dtype=torch.uint8)]})
    torch.testing.assert_close(devices.generator_states(), before)


def test_a_device_that_torch_has_not_heard_of():
    with pytest.raises(tc.ClinicError, match="'banana' is not a device"):
        devices.as_device("banana")
