import pytest
import torch

from multihead.torch import _attention, _launch, _layer, _routes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def library_calls(monkeypatch):
    """The names of the library's functions that are called, which shows that PyTorch did not."""
    calls = []

    class Spy:
        def __getattr__(self, name):
            def call(*arguments):
                result = getattr(_routes.kernels, name)(*arguments)
                if result is not NotImplemented:
                    calls.append(name)
                return result

            return call

    for module in _attention, _launch, _layer:
        monkeypatch.setattr(module, "kernels", Spy())
    return calls
