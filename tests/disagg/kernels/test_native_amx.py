"""The products on emulated AMX, and the check that decides whether a machine's AMX is used."""

import ctypes
import errno
import signal
import struct
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from disagg.kernels.native import choice
from disagg.kernels.native.choice import AMX, choose_set, usable_sets
from linear_attn import runtime
from tests.disagg.kernels import native_sets, test_native, test_native_lora, test_native_variants
from tests.disagg.kernels.native_sets import CORES, REFERENCE, close, exact
from tests.disagg.kernels.weights import CASES, random_weight

pytestmark = pytest.mark.slow

ILLEGAL, WRONG_BF16, WRONG_LAST_ROW, WRONG_INTEGERS = -1, -2, -3, -4  # the defects of emulated/tiles.h
OTHERS = ["avx512_vnni", "avx512", "avx512_bf16", "avx2", "portable"]  # in their order on Intel's processors
WITH_FP8_ON_AMX = [*CASES, ("fp8", 32, False, False), ("fp8", 128, False, False)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with the emulated library under the name of every instruction set."""
    folder = tmp_path_factory.mktemp("amx")
    native_sets.build_emulated(folder / f"lib{AMX}.so", "-D__AMX_BF16__")
    for isa in OTHERS:
        (folder / f"lib{isa}.so").symlink_to(f"lib{AMX}.so")
    return folder


@pytest.fixture
def library(folder):
    """The emulated library, on a sound machine that has not yet been asked for permission."""
    library = ctypes.CDLL(str(folder / f"lib{AMX}.so"))
    for name in ("tiles_defect", "tiles_permitted"):
        ctypes.c_int.in_dll(library, name).value = 0
    return library


@pytest.fixture
def kernels(folder, library):
    torch.manual_seed(0)
    assert library.amx_check() == 0
    found = native_sets.load_emulated(folder, AMX)
    found.use_cores(CORES)
    yield found
    REFERENCE.lora.select(None)


def products(library):
    """Returns how many multiplications AMX has done."""
    return ctypes.c_long.in_dll(library, "tiles_products").value


# The other sets' tests of products run again here, on this file's `kernels`.
test_linear = test_native.test_linear_at_every_tile_height
test_quantized_products = test_native.test_quantized_products_at_every_tile_height
test_deep_weights = test_native.test_linear_add_with_deep_weights_leaves_its_neighbours
test_linear_by_head = test_native.test_linear_by_head_at_every_tile_height
test_fp32_matrix = test_native.test_logits_of_an_fp32_matrix_lose_no_bit_of_it
test_experts = test_native.test_experts_alone_and_batched
test_experts_with_biases = test_native_variants.test_experts_with_biases
test_adapted_linear = test_native_lora.test_linear
test_adapted_quantized_matrices = test_native_lora.test_quantized_matrices_side_by_side
test_adapted_heads = test_native_lora.test_linear_by_head
test_adapted_experts = test_native_lora.test_experts_add


@pytest.mark.parametrize("case", [None, *WITH_FP8_ON_AMX], ids=str)
def test_a_rows_bits_depend_on_neither_its_batch_nor_a_neighbour_that_is_not_finite(kernels, case):
    matrix = kernels.matrix(random_weight(70, 200, *case) if case else exact(70, 200))
    x = torch.randn(600, 200)  # two row blocks
    x[3], x[20] = torch.nan, torch.inf
    whole = kernels.linear(x, matrix)
    assert whole[21:].isfinite().all()
    assert torch.equal(kernels.linear(x[4:20], matrix), whole[4:20])
    kernels.use_cores(CORES[:1])
    for count in (1, 15, 16, 17, 31, 32, 33, 65):
        assert torch.equal(kernels.linear(x[-count:], matrix), whole[-count:])


@pytest.mark.parametrize("group", [32, 128])
def test_fp8_weights_match_the_reference(kernels, group):
    weight, x = random_weight(70, 200, "fp8", group, False, False), exact(45, 200)
    close(kernels.linear(x, kernels.matrix(weight)), F.linear(x, weight.values()), 2e-3)


@pytest.mark.parametrize(
    ("case", "rows", "takes_amx"),
    [
        (None, 1, True),
        (("fp8", 32, False, False), 1, True),
        (("fp8", 48, False, False), 16, False),
        (("int8", 32, False, False), 15, False),
        (("int8", 32, False, False), 16, True),
        (("fp4", 16, False, False), 16, True),
    ],
)
def test_which_products_take_amx(kernels, library, case, rows, takes_amx):
    matrix = kernels.matrix(random_weight(32, 96, *case) if case else exact(32, 96))
    before = products(library)
    kernels.linear(exact(rows, 96), matrix)
    assert products(library) - before == takes_amx * 16 * 32 * 96


@pytest.mark.parametrize(
    "config", [bytes(64), struct.pack("B15x8H16x8B8x", 1, *[32] * 8, *[8] * 8)], ids=["released", "reshaped"]
)
@pytest.mark.parametrize("case", [None, ("fp8", 32, False, False), ("int8", 32, False, False)], ids=str)
def test_another_library_may_change_the_registers_between_products(kernels, library, case, config):
    kernels.use_cores(CORES[:1])
    matrix, x = kernels.matrix(random_weight(40, 64, *case) if case else exact(40, 64)), exact(20, 64)
    expected = kernels.linear(x, matrix)
    library.tiles_load_config(config)
    assert torch.equal(kernels.linear(x, matrix), expected)


def test_the_probe_of_the_peak_rate_counts_what_amx_did(kernels, library):
    flops, before = torch.zeros((), dtype=torch.int64), products(library)
    kernels.bind("probe_peak", "l P")(2, flops.data_ptr())
    assert int(flops) == 2 * (products(library) - before)


class TestChoice:
    @pytest.fixture(autouse=True)
    def _xeon(self, folder, monkeypatch):
        processor = SimpleNamespace(instruction_sets=lambda: 6, bf16_is_slow=lambda: 1)
        monkeypatch.setattr(runtime, "_pool_library", lambda: processor)
        monkeypatch.setattr(runtime, "_FOLDER", folder)
        monkeypatch.delenv("DISAGG_ISA", raising=False)
        choice._amx_fault.cache_clear()

    def test_sound_amx_is_the_default(self, folder, library, caplog):
        assert usable_sets(folder) == [AMX, *OTHERS]
        assert choose_set(None, folder) == AMX
        assert not caplog.text

    @pytest.mark.parametrize(
        ("defect", "cause"),
        [
            (errno.EINVAL, "Linux 5.16"),
            (errno.EOPNOTSUPP, "hypervisor"),
            (errno.ENOSPC, "signal stack"),
            (errno.EPERM, "not permitted"),
            (ILLEGAL, "refused to run"),
        ],
    )
    def test_amx_that_cannot_run_is_left_out(self, folder, library, caplog, monkeypatch, defect, cause):
        ctypes.c_int.in_dll(library, "tiles_defect").value = defect
        assert usable_sets(folder) == OTHERS
        assert choose_set(None, folder) == "avx512_vnni"
        assert caplog.text.count(cause) == 1
        assert signal.SIGILL not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
        monkeypatch.setenv("DISAGG_ISA", AMX)
        with pytest.raises(runtime.NativeUnavailable, match=cause):
            choose_set(None, folder)

    @pytest.mark.parametrize(
        ("defect", "cause"),
        [(WRONG_BF16, "the reference"), (WRONG_INTEGERS, "the reference"), (WRONG_LAST_ROW, "the batch")],
    )
    def test_wrong_amx_is_used_only_if_asked_for(self, folder, library, caplog, monkeypatch, defect, cause):
        ctypes.c_int.in_dll(library, "tiles_defect").value = defect
        assert choose_set(None, folder) == "avx512_vnni"
        assert cause in caplog.text
        monkeypatch.setenv("DISAGG_ISA", AMX)
        assert choose_set(None, folder) == AMX

    def test_naming_another_set_keeps_amx_untouched(self, folder, library, monkeypatch):
        monkeypatch.setenv("DISAGG_ISA", "avx2")
        assert usable_sets(folder) == OTHERS
        assert choose_set(None, folder) == "avx2"
        assert not ctypes.c_int.in_dll(library, "tiles_permitted").value

    def test_a_compiler_too_old_for_amx_loses_only_that_set(self, folder, tmp_path):
        for isa in OTHERS:
            (tmp_path / f"lib{isa}.so").symlink_to(folder / f"lib{isa}.so")
        assert usable_sets(tmp_path) == OTHERS
