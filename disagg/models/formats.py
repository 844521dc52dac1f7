"""The published formats of a matrix, each a short reader that gives a `Weight`."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from disagg.checkpoint.quantization import NVFP4_GROUP, TENSOR, Block, Quantization
from disagg.checkpoint.zero_points import ZERO_POINTS
from disagg.errors import DisaggError
from disagg.kernels.weight import MIDDLE, Kind, Weight, whole_group

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_E4M3 = torch.float8_e4m3fn
# Activations and pages are not quantized as the checkpoint's writer planned, so their scales and offsets go
# unused. ModelOpt's `k_bias` and `v_bias` are such offsets. A projection's own bias is read elsewhere.
_UNUSED = {
    *("bias", "weight_shape", "input_scale", "input_global_scale", "input_zero_point"),
    *("activation_scale", "output_scale", "output_zero_point", "e_score_correction_bias"),
    *(f"{vector}_{last}" for vector in "qkv" for last in ("scale", "zero_point")),
    *("k_bias", "v_bias"),
}
_ONES = {4: 0x11111111, 8: 0x01010101}
_AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # in which each of eight columns lies


class StoredMatrix:
    """The tensors of one module, by the last part of their names."""

    def __init__(
        self, name: str, tensors: dict[str, Tensor], shape: tuple[int, int], declared: Quantization | None
    ) -> None:
        self._name, self._tensors, self._declared = name, tensors, declared
        self._outputs, self._inputs = shape
        self._symmetric = declared.symmetric if declared else None
        if self._symmetric:  # zero is the middle code; writers disagree on what to store for that
            self._tensors = {last: each for last, each in tensors.items() if last not in ZERO_POINTS}

    def read(self) -> Weight:
        weight = self._reader()()
        if unused := sorted(self._tensors.keys() - _UNUSED):
            self._refuse(unused[0], f"has no meaning beside a weight of kind {weight.kind}")
        if weight.scales is not None and not weight.scales.isfinite().all():
            raise DisaggError(f"a scale of {self._name} is not finite")
        return weight

    def _reader(self) -> Callable[[], Weight]:
        name = next((each for each in ("qweight", "weight_packed") if each in self._tensors), "weight")
        dtype = self._peek(name).dtype
        if name == "weight" and dtype in _FLOATS:
            return lambda: Weight(self._take("weight", _FLOATS, self._outputs, self._inputs))
        if not self._declared:
            self._refuse(name, f"is {dtype}, and config.json declares no quantization")
        if name == "qweight":
            return self._awq if self._declared.method == "awq" else self._gptq
        if dtype == torch.uint8:
            return lambda: self._nvfp4(name)
        return self._packed_integers if name == "weight_packed" else self._bytes

    def _bytes(self) -> Weight:
        """e4m3 or int8, with a scale for the tensor, for each row, or for each group or block."""
        stored = self._take("weight", (_E4M3, torch.int8), self._outputs, self._inputs)
        scales, group = self._scales(
            "weight_scale_inv" if "weight_scale_inv" in self._tensors else "weight_scale"
        )
        if stored.dtype == _E4M3:
            return Weight(stored.view(torch.uint8), "fp8", scales, None, group)
        zeros = None
        if self._has_zero_points():
            zeros = self._take("weight_zero_point", (torch.int8,), *scales.shape).view(torch.uint8) ^ 128
        return Weight(stored.view(torch.uint8) ^ 128, "int8", scales, zeros, group)

    def _packed_integers(self) -> Weight:
        """compressed-tensors': words of a row's inputs. Zero points are words of a column's outputs."""
        bits = 8 if self._peek("weight_packed").shape[-1:] == (-(-self._inputs // 4),) else 4
        codes = self._unpack("weight_packed", bits, self._outputs, self._inputs)
        scales, group = self._scales("weight_scale")
        zeros = None
        if self._has_zero_points():
            zeros = self._unpack("weight_zero_point", bits, *scales.T.shape, transposed=True).T
        return self._sorted("weight_g_idx", _integers(codes, bits, scales, zeros, group))

    def _has_zero_points(self) -> bool:
        return "weight_zero_point" in self._tensors or self._symmetric is False

    def _gptq(self) -> Weight:
        """Everything is [inputs, outputs]. Words hold inputs in `qweight`, and outputs in `qzeros`."""
        bits = 8 if self._peek("qweight").shape[:1] == (-(-self._inputs // 4),) else 4
        codes = self._unpack("qweight", bits, self._outputs, self._inputs, transposed=True)
        scales, group = self._scales("scales", transposed=True)
        zeros = None if self._symmetric else self._gptq_zeros(bits, *scales.shape)
        return self._sorted("g_idx", _integers(codes, bits, scales, zeros, group))

    def _gptq_zeros(self, bits: int, outputs: int, groups: int) -> Tensor | None:
        """Returns the zero points, or None if the declaration leaves it open and the matrix is symmetric."""
        assert self._declared
        offset, middle = self._declared.zero_offset, 1 << bits - 1
        if self._peek("qzeros").dtype == torch.int32:  # to whole words, since a zero point of 0 has borrowed
            self._tensors["qzeros"] = self._peek("qzeros") + offset * _ONES[bits]
        zeros = self._unpack("qzeros", bits, groups, outputs).T
        # A symmetric matrix stores the middle code or the one below it, under either version's name.
        uniform = any((zeros == stored + offset).all() for stored in (middle - 1, middle))
        return None if uniform and self._symmetric is None else zeros

    def _awq(self) -> Weight:
        """Everything is [inputs, outputs], and words hold outputs, in an order of their own."""
        scales, group = self._scales("scales", transposed=True)

        def unpack(name: str, rows: int) -> Tensor:
            nibbles = self._unpack(name, 4, rows, self._outputs + -self._outputs % 8)
            return torch.unflatten(nibbles, 1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1).T[: self._outputs]

        codes = unpack("qweight", self._inputs)
        zeros = None if self._symmetric else unpack("qzeros", scales.shape[1])
        return _integers(codes, 4, scales, zeros, group)

    def _nvfp4(self, name: str) -> Weight:
        """Two codes a byte, e4m3 scales, and one more scale: ModelOpt's multiplies, and the other divides."""
        packed = self._take(name, (torch.uint8,), self._outputs, self._inputs // 2)
        scales, group = self._scales("weight_scale", NVFP4_GROUP)
        overall, _ = self._scales("weight_scale_2" if name == "weight" else "weight_global_scale", TENSOR)
        return Weight(
            _nibbles(packed), "fp4", scales * overall if name == "weight" else scales / overall, None, group
        )

    def _sorted(self, name: str, weight: Weight) -> Weight:
        """Where each input names its group, sort the inputs so that every group is adjacent."""
        if name not in self._tensors:
            return weight
        groups, order = self._take(name, (torch.int32, torch.int64), self._inputs).long().sort(stable=True)
        if not groups.equal(torch.arange(self._inputs) // weight.group):
            self._refuse(name, f"does not put {weight.group} inputs in each group")
        if order.equal(torch.arange(self._inputs)):
            return weight
        return Weight(weight.codes[:, order], weight.kind, weight.scales, weight.zeros, weight.group, order)

    def _scales(
        self, name: str, block: Block | None = None, *, transposed: bool = False
    ) -> tuple[Tensor, int]:
        """A row of them for each output, and the inputs that share one."""
        stored = self._take(name, (*_FLOATS, _E4M3))
        if stored.ndim == 4 and stored.shape[1::2] == (1, 1):  # ModelOpt's blocks
            stored = stored[:, 0, :, 0]
        if stored.ndim > 2 or not stored.numel():
            self._refuse(name, f"has shape {list(stored.shape)}")
        scales = (
            stored.float().reshape(-1, 1) if stored.ndim < 2 else (stored.T if transposed else stored).float()
        )
        assert self._declared
        whole = [self._outputs, self._inputs]
        for each in [block] if block else self._declared.blocks:
            rows, group = (part or size for part, size in zip(each, whole, strict=True))
            if scales.shape == (-(-self._outputs // rows), -(-self._inputs // group)):
                break
        else:
            self._refuse(name, f"has shape {list(stored.shape)}, which fits no declared groups of {whole}")
        group = group if group < self._inputs else whole_group(self._inputs)
        return scales[torch.arange(self._outputs) // rows], group

    def _unpack(self, name: str, bits: int, rows: int, columns: int, *, transposed: bool = False) -> Tensor:
        """[rows, columns], from words that each hold adjacent columns, the first in the lowest bits."""
        shape = rows, -(-columns * bits // 32)
        words = self._take(name, (torch.int32,), *(shape[::-1] if transposed else shape))
        octets = (words.T if transposed else words).flatten().view(torch.uint8).view(rows, -1)
        return (octets if bits == 8 else _nibbles(octets))[:, :columns]

    def _peek(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise DisaggError(f"the weights lack {self._name}.{name}")
        return self._tensors[name]

    def _take(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        tensor = self._peek(name)
        if tensor.dtype not in dtypes:
            self._refuse(name, f"is {tensor.dtype}, and should be {' or '.join(map(str, dtypes))}")
        if shape and tensor.shape != shape:
            self._refuse(name, f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return self._tensors.pop(name)

    def _refuse(self, name: str, problem: str) -> NoReturn:
        raise DisaggError(f"{self._name}.{name} {problem}")


def unstack(name: str, tensors: dict[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """Returns each expert's tensors, from tensors that have a slice for each. All may share one scale."""
    slices = {}
    for last, tensor in tensors.items():
        if last in _UNUSED:
            continue
        if tensor.numel() == 1:
            tensor = tensor.reshape(1).expand(count)
        if len(tensor) != count:
            raise DisaggError(
                f"{name}.{last} has shape {list(tensor.shape)}, but config.json implies {count} experts"
            )
        slices[last] = tensor.unbind()
    return [{last: each[expert] for last, each in slices.items()} for expert in range(count)]


def _nibbles(octets: Tensor) -> Tensor:
    """The low one first."""
    wide = octets.short()
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def _integers(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, group: int) -> Weight:
    kind: Kind = "int8" if bits == 8 else "int4"
    symmetric = zeros is None or bool((zeros == MIDDLE[kind]).all())
    return Weight(codes, kind, scales, None if symmetric else zeros, group)
