"""Readers that turn a stored matrix, in any supported quantization format, into a `Weight`."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from disagg.checkpoint.quantization import MXFP4_GROUP, NVFP4_GROUP, TENSOR, Block, Quantization
from disagg.checkpoint.zero_points import ZERO_POINTS
from disagg.errors import DisaggError
from disagg.kernels.weight import Weight, whole_group
from disagg.kernels.weight_formats import FORMATS, Kind

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_E4M3 = torch.float8_e4m3fn
# The tensors of a module that its reader may leave unread. Activations and the KV cache are not quantized as
# the checkpoint's writer planned, so their scales and offsets go unused. ModelOpt's `k_bias` and `v_bias` are
# such offsets. A projection's own bias is read elsewhere.
_UNUSED = {
    *("bias", "weight_shape", "input_scale", "input_global_scale", "input_zero_point"),
    *("activation_scale", "output_scale", "output_zero_point", "e_score_correction_bias"),
    *(f"{vector}_{last}" for vector in "qkv" for last in ("scale", "zero_point")),
    *("k_bias", "v_bias"),
}
_ONES = {4: 0x11111111, 8: 0x01010101}
_AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # the nibble of a word that holds each of 8 columns


class StoredMatrix:
    """One module's stored tensors, keyed by the last part of their names, which `read` decodes."""

    def __init__(
        self, name: str, tensors: dict[str, Tensor], shape: tuple[int, int], declared: Quantization | None
    ) -> None:
        self._name, self._tensors, self._declared = name, tensors, declared
        self._outputs, self._inputs = shape
        self._symmetric = declared.symmetric if declared else None
        if self._symmetric:  # the zero point is the middle code; quantizers disagree on what to store for it
            self._tensors = {last: each for last, each in tensors.items() if last not in ZERO_POINTS}

    def read(self) -> Weight:
        """Returns the decoded matrix, and refuses one with a tensor that its format does not explain."""
        weight = self._reader()()
        if unused := sorted(self._tensors.keys() - _UNUSED):
            self._refuse(unused[0], f"has no meaning beside a weight of kind {weight.kind}")
        if weight.scales is not None and not weight.scales.isfinite().all():
            raise DisaggError(f"a scale of {self._name} is not finite")
        return weight

    def _reader(self) -> Callable[[], Weight]:
        name = next(
            (each for each in ("qweight", "weight_packed", "blocks") if each in self._tensors), "weight"
        )
        dtype = self._peek(name).dtype
        if name == "weight" and dtype in _FLOATS:
            return lambda: Weight(self._take("weight", _FLOATS, self._outputs, self._inputs))
        if not self._declared:
            self._refuse(name, f"is {dtype}, and config.json declares no quantization")
        if name == "blocks":
            return self._mxfp4
        if name == "qweight":
            return self._awq if self._declared.method == "awq" else self._gptq
        if dtype == torch.uint8:
            return lambda: self._nvfp4(name)
        return self._packed_integers if name == "weight_packed" else self._bytes

    def _bytes(self) -> Weight:
        """Reads e4m3 or int8 weights, with a scale for the tensor, or for each row, group or block of it."""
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
        """Reads compressed-tensors' packed int4 or int8.

        An int32 word of `weight_packed` holds adjacent inputs, and one of the zero points holds adjacent
        outputs.
        """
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
        """Reads GPTQ's format, whose tensors are all transposed: [inputs, outputs].

        An int32 word of `qweight` holds adjacent inputs, and one of `qzeros` holds adjacent outputs.
        """
        bits = 8 if self._peek("qweight").shape[:1] == (-(-self._inputs // 4),) else 4
        codes = self._unpack("qweight", bits, self._outputs, self._inputs, transposed=True)
        scales, group = self._scales("scales", transposed=True)
        zeros = None if self._symmetric else self._gptq_zeros(bits, *scales.shape)
        return self._sorted("g_idx", _integers(codes, bits, scales, zeros, group))

    def _gptq_zeros(self, bits: int, outputs: int, groups: int) -> Tensor | None:
        """Returns GPTQ's zero points, or None if `sym` is undeclared and they show a symmetric matrix."""
        assert self._declared
        offset, middle = self._declared.zero_offset, 1 << bits - 1
        # The offset is added to whole words, since a zero point of 0 was stored as -1 and borrowed from its
        # neighbour.
        if self._peek("qzeros").dtype == torch.int32:
            self._tensors["qzeros"] = self._peek("qzeros") + offset * _ONES[bits]
        zeros = self._unpack("qzeros", bits, groups, outputs).T
        # A symmetric matrix stores the middle code or the one below it, whichever GPTQ version is declared.
        uniform = any((zeros == stored + offset).all() for stored in (middle - 1, middle))
        return None if uniform and self._symmetric is None else zeros

    def _awq(self) -> Weight:
        """Reads AWQ's format: tensors are [inputs, outputs], and a word holds 8 outputs in AWQ's order."""
        scales, group = self._scales("scales", transposed=True)

        def unpack(name: str, rows: int) -> Tensor:
            nibbles = self._unpack(name, 4, rows, self._outputs + -self._outputs % 8)
            return torch.unflatten(nibbles, 1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1).T[: self._outputs]

        codes = unpack("qweight", self._inputs)
        zeros = None if self._symmetric else unpack("qzeros", scales.shape[1])
        return _integers(codes, 4, scales, zeros, group)

    def _nvfp4(self, name: str) -> Weight:
        """Reads NVFP4: two codes in a byte, an e4m3 scale for each group, and one scale for the tensor.

        ModelOpt's tensor scale multiplies the group scales, and compressed-tensors' divides them.
        """
        packed = self._take(name, (torch.uint8,), self._outputs, self._inputs // 2)
        scales, group = self._scales("weight_scale", NVFP4_GROUP)
        overall, _ = self._scales("weight_scale_2" if name == "weight" else "weight_global_scale", TENSOR)
        return Weight(
            _nibbles(packed), "fp4", scales * overall if name == "weight" else scales / overall, None, group
        )

    def _mxfp4(self) -> Weight:
        """Reads gpt-oss's MXFP4: blocks of 32 codes, two in a byte, each with a power of two as its scale."""
        group = MXFP4_GROUP[1]
        if self._inputs % group:
            self._refuse("blocks", f"cannot hold {self._inputs} inputs, which are no multiple of {group}")
        shape = self._outputs, self._inputs // group
        packed = self._take("blocks", (torch.uint8,), *shape, group // 2)
        scales = self._take("scales", (torch.uint8,), *shape).view(torch.float8_e8m0fnu).float()
        return Weight(_nibbles(packed.flatten(1)), "fp4", scales, None, group)

    def _sorted(self, name: str, weight: Weight) -> Weight:
        """Returns `weight` with its inputs sorted so that each group's inputs are adjacent.

        The tensor `name` (GPTQ's `g_idx`) gives each input's group. Without it, `weight` is returned as it
        is.
        """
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
        """Returns the scales in tensor `name` as [outputs, groups], and the number of inputs in a group.

        The stored shape must fit `block`, or by default one of the block shapes that the checkpoint declares.
        """
        stored = self._take(name, (*_FLOATS, _E4M3, torch.float8_e8m0fnu))
        # ModelOpt stores block scales in four dimensions.
        if stored.ndim == 4 and stored.shape[1::2] == (1, 1):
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
        """Returns codes [rows, columns], from int32 words that hold adjacent columns, lowest bits first."""
        shape = rows, -(-columns * bits // 32)
        words = self._take(name, (torch.int32,), *(shape[::-1] if transposed else shape))
        octets = (words.T if transposed else words).flatten().view(torch.uint8).view(rows, -1)
        return (octets if bits == 8 else _nibbles(octets))[:, :columns]

    def _peek(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise DisaggError(f"the weights lack {self._name}.{name}")
        return self._tensors[name]

    def _take(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        """Removes a tensor from the unread ones and returns it, after checking its dtype and shape."""
        tensor = self._peek(name)
        if tensor.dtype not in dtypes:
            self._refuse(name, f"is {tensor.dtype}, and should be {' or '.join(map(str, dtypes))}")
        if shape and tensor.shape != shape:
            self._refuse(name, f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return self._tensors.pop(name)

    def _refuse(self, name: str, problem: str) -> NoReturn:
        raise DisaggError(f"{self._name}.{name} {problem}")


def unstack(name: str, tensors: dict[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """Returns each expert's tensors, from tensors that stack all experts. A single value is shared by all."""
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
    """Splits each byte into its two 4-bit values, the low one first."""
    wide = octets.short()
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def _integers(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, group: int) -> Weight:
    kind: Kind = "int8" if bits == 8 else "int4"
    symmetric = zeros is None or bool((zeros == FORMATS[kind].zero_point).all())
    return Weight(codes, kind, scales, None if symmetric else zeros, group)
