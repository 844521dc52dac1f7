"""`disagg bench accuracy`: how far quantizing moves a model's predictions, on its own answers to chats."""

import os
from pathlib import Path
from typing import Annotated, Literal

import torch
from typer import Argument, Option

from cache_manager import KVPool
from disagg.bench.presets import SMOLLM
from disagg.bench.serve.texts import EDIT, OPEN
from disagg.checkpoint.facts import read_facts
from disagg.checkpoint.hub import fetch, resolve
from disagg.errors import DisaggError
from disagg.models.loader import Formats
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step
from disagg.runner import load_runner
from disagg.runner.rows import Fields, PageTables
from disagg.text import Tokenizer
from disagg.text.formats import end_ids

Quantize = Annotated[Literal["int8", "int4", "fp8"] | None, Option(help="Quantize the weights as they load.")]
Pages = Annotated[Literal["auto", "fp8"], Option(help="The data type of the KV cache's pages.")]

_PAGES_EACH, _PAGE_SIZE = 64, 16
_GREEDY = SamplingParams(temperature=0)


class _Model:
    """A runner with a pool of its own, in which each sequence has a fixed range of each group's pages."""

    def __init__(self, folder: Path, sequences: int, formats: Formats, device: str) -> None:
        self._runner = runner = load_runner(
            folder,
            device=device,
            formats=formats,
            max_model_len=_PAGES_EACH * _PAGE_SIZE,
            max_num_seqs=sequences,
        )
        slots = sequences if runner.layout.states else 0
        pages, self._windows = sequences * _PAGES_EACH, len(runner.layout.groups.windows)
        runner.attach(KVPool(runner.layout, pages, slots, *[pages] * self._windows, device=device))
        runner.kernels.use_cores(sorted(os.sched_getaffinity(0)))

    def _input(self, number: int, tokens: list[int], start: int) -> SeqInput:
        pages = list(range(number * _PAGES_EACH, number * _PAGES_EACH - -len(tokens) // _PAGE_SIZE))
        # An input that starts at 0 is a prompt. Any other input is part of an answer.
        setup = SeqSetup(_GREEDY, start or len(tokens))
        requests, windows = [SampleRequest(len(tokens) - start - 1)], [pages] * self._windows
        return SeqInput(number, start, tokens[start:], pages, number, requests, setup, windows=windows)

    def answer(self, prompts: list[list[int]], max_tokens: int, ends: tuple[int, ...]) -> list[list[int]]:
        """Returns each prompt followed by its greedy answer, which stops at a token of `ends`."""
        texts, going = [list(prompt) for prompt in prompts], list(range(len(prompts)))
        for count in range(max_tokens):
            inputs = [self._input(n, texts[n], len(texts[n]) - 1 if count else 0) for n in going]
            for number, output in zip(going, self._runner.launch(Step(inputs))(), strict=True):
                texts[number].append(output.drawn[0].token)
            going = [number for number in going if texts[number][-1] not in ends]
        return texts

    @torch.inference_mode()
    def logprobs(self, text: list[int], first: int) -> torch.Tensor:
        """Returns the logprobs over the vocabulary at each position of `text` from `first` on."""
        runner, item, fields = self._runner, self._input(0, text[:-1], 0), Fields()
        fields.add(0, item.slot, 0, item.tokens, answer=False)
        flat = torch.from_numpy(fields.shape.pack(fields)).to(runner.kernels.device)
        pages = flat.new_tensor([[own] for own in (item.pages, *item.windows)])
        tables = PageTables(runner.layout.groups.windows, pages)
        hidden = runner.model.forward(fields.shape.view(flat, tables, drafts=False))
        return runner.model.logits(hidden[first - 1 :]).log_softmax(1)


def command(
    model: Annotated[
        str, Argument(help="An unquantized chat model: a Hugging Face name or a folder.")
    ] = SMOLLM,
    quantization: Quantize = None,
    kv_cache_dtype: Pages = "auto",
    checkpoint: Annotated[
        str | None, Option(help="A quantized checkpoint of MODEL, to compare with it.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, max=512, help="The max number of tokens in each answer.")] = 160,
    device: Annotated[Literal["cpu", "cuda"], Option(help="The device that runs both models.")] = "cpu",
) -> None:
    """Give the mean KL divergence of a quantized model from MODEL, over the tokens of MODEL's own answers."""
    formats = Formats(quantization, kv_cache_dtype == "fp8")
    if formats == Formats() and not checkpoint:
        raise DisaggError("nothing to compare: give --quantization, --kv-cache-dtype fp8 or --checkpoint")
    folder = fetch(model)
    other, tokenizer = fetch(checkpoint) if checkpoint else folder, Tokenizer.load(folder)
    facts = read_facts(resolve(str(folder)), end_ids(tokenizer))
    if read_facts(resolve(str(other))).vocab_size != facts.vocab_size:
        raise DisaggError(f"{checkpoint} has another vocabulary than {model}")
    prompts = [tokenizer.encode_chat([{"role": "user", "content": each}]) for each in OPEN + EDIT]
    exact, quantized = _Model(folder, len(prompts), Formats(), device), _Model(other, 1, formats, device)
    divergences, agreements = [], []
    for prompt, text in zip(
        prompts, exact.answer(prompts, max_tokens, tuple(facts.eos_token_ids)), strict=True
    ):
        ours, theirs = (each.logprobs(text, len(prompt)) for each in (exact, quantized))
        divergences.append((ours.exp() * (ours - theirs)).sum(1))
        agreements.append(ours.argmax(1) == theirs.argmax(1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float().mean()
    print(f"Mean KL divergence {divergence.mean():.4f} over {len(divergence):,} tokens")
    print(f"The likeliest token is the same for {agreement:.1%} of them")
