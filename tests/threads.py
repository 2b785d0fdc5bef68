from contextlib import contextmanager

import torch


@contextmanager
def one_thread():
    """On small matrices, torch's threads mostly wait for each other, and far longer beside other work."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
