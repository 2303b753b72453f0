import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread(_fresh_state):
    """Steps this small only wait for a second thread."""
    torch.set_num_threads(1)
