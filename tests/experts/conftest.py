import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine torch's threads wait for each other, which makes small operations very slow."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
