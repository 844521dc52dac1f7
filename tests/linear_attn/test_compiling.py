import pytest
import torch

from linear_attn.triton.compiling import compiling_only, is_only_compiling

pytestmark = pytest.mark.triton


@pytest.fixture
def poisoned():
    """Makes torch fill a new integer tensor with the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_an_output_that_no_kernel_wrote_is_a_valid_index(poisoned):
    like = torch.ones(5, dtype=torch.int32)
    assert like.new_empty(5).all()
    with compiling_only():
        made = [like.new_empty(5), torch.empty_like(like), torch.empty(5, dtype=torch.int32)]
    assert not torch.cat(made).any()


def test_kernels_run_again_after_an_error():
    def fail():
        with compiling_only():
            raise ValueError(is_only_compiling())

    with pytest.raises(ValueError, match="True"):
        fail()
    assert not is_only_compiling()
