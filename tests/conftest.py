import pytest
import torch


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Every test starts from one seed, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
