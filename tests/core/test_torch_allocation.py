"""The short ways to a new tensor."""

import pytest

import xkern
from xkern._contract import Device
from xkern._wiring import View

torch = pytest.importorskip("torch")
torch_arrays = pytest.importorskip("xkern._interop.torch_arrays")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_results_are_ordinary_tensors_of_the_mode_that_made_them(device):
    x = torch.ones(3, 1, 5, device=device)
    for inference in (False, True, False):
        with torch.inference_mode(inference), torch.device("meta"):
            states = xkern.linear_scan(x, x, axis=2)
        assert (states.is_inference(), states.device) == (inference, x.device)
        assert states.is_contiguous()
        assert torch.equal(states, x.cumsum(2))


def test_a_gpu_that_is_not_current_gets_its_result_from_the_operand(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    monkeypatch.setattr(torch_arrays, "_empty_on_current_gpu", lambda *described: described)
    view, like = View.contiguous((2, 3), "float16"), torch.ones(1, dtype=torch.float16)
    other, current = (torch_arrays.LIBRARY.allocator(view, Device("cuda", n)) for n in (0, 1))
    assert current(like) == ((2, 3), (3, 1), torch.float16)
    assert (other(like).shape, other(like).device) == ((2, 3), like.device)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_number_is_not_made_like_a_nested_tensor():
    xkern.linear_scan(0.5, torch.ones(3))
    with pytest.raises(TypeError, match="nested tensor"):
        xkern.linear_scan(0.5, torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
