"""Drives a runner through a prompt with images, and gives transformers' logprobs for the same prompt."""

import json
from dataclasses import dataclass
from itertools import pairwise

import torch
from msgspec import structs

from disagg.kernels.images import AXES
from disagg.protocol.images import FIRST_IMAGE_TOKEN, Image, Pixels, TowerWork
from disagg.protocol.step import Growth, Step, Streams
from tests import checkpoints
from tests.adapters import adapted_model
from tests.disagg.models import driving
from tests.disagg.models.driving import PAGES_EACH, pages_of, random_tokens, window_pages_of, work
from tests.tiny.vision import IMAGE_TOKEN, random_pixels, reference_inputs, reference_model

PARAMS = {"seed": 5, "logprobs": 3, "prompt_logprobs": 3, "repetition_penalty": 1.3}
GRIDS = (3, 5), (1, 2), (6, 3)


@dataclass
class Prompt:
    tokens: list[int]
    images: list[Image]
    pixels: list[Pixels]
    params: dict
    adapter: int = 0  # its slot

    @property
    def ids(self):
        return [IMAGE_TOKEN if token >= FIRST_IMAGE_TOKEN else token for token in self.tokens]

    def setup(self, output=()):
        made = driving.setup(len(self.tokens), [*self.tokens, *output], **self.params)
        return structs.replace(made, images=self.images, adapter=self.adapter)

    def tower(self, runner):
        """Returns all of the tower's work on the images."""
        pairs = zip(self.images, self.pixels, strict=True)
        return [
            TowerWork(image.digest, 0, runner.tower_info.stages(image.count), pixels, self.adapter)
            for image, pixels in pairs
        ]

    def chunk(self, runner, sequence, start, end):
        """Returns an input that scores its following tokens, and draws if it ends the prompt."""
        options = {"scored": self.tokens[start + 1 : end + 1], "samples": [0] * (end == len(self.tokens))}
        options |= {"setup": None if start else self.setup(), "windows": runner.layout.groups.windows}
        return work(sequence, self.tokens[start:end], start, **options)


def make_prompt(folder, seed=0, grids=GRIDS, **params):
    """Returns a prompt whose last image ends within an indexer's group, which the answer completes."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    side = 12 if model_type.startswith("gemma4") else 8
    prompt = Prompt(random_tokens(4, seed), [], [], PARAMS | params)
    for number, (rows, columns) in enumerate([(4, 4)] * len(grids) if model_type == "idefics3" else grids):
        prompt.tokens += random_tokens(2, seed + number + 1)
        prompt.pixels.append(pixels := random_pixels(rows * side, columns * side, 10 * seed + number))
        prompt.images.append(image := Image(pixels.digest(), len(prompt.tokens), rows, columns))
        prompt.tokens += image.tokens()
    prompt.tokens.append(7)
    return prompt


def chunk_edges(runner, prompt):
    """Returns edges that lie inside images, unless those cannot be cut, and around the text between them."""
    first, second, third = prompt.images
    if runner.tower_info.bidirectional:
        return [0, 2, first.end, second.start, second.end + 1, third.end, len(prompt.tokens)]
    inside = [first.start + 1, first.start + 2, first.start + 9, first.end, second.start, third.start + 4]
    return [0, 2, *inside, len(prompt.tokens)]


def stream_step(runner, *sequences, inputs=(), **columns):
    """Returns a step in which these sequences go on from their last draw, with all their pages."""
    windows = len(runner.layout.groups.windows)
    growth = [
        Growth(each, PAGES_EACH * 16, pages_of(each), each, [window_pages_of(each)] * windows)
        for each in sequences
    ]
    return Step(list(inputs), streams=Streams(list(sequences), **columns), growth=growth)


def prefill(runner, prompt, sequence=1, edges=None, beside=()):
    """Returns the choices of a prompt's rows. The streams `beside` it have a row in each of its steps."""
    choices = []
    for span in pairwise(edges or [0, len(prompt.tokens)]):
        step = stream_step(runner, *beside, inputs=[prompt.chunk(runner, sequence, *span)])
        output = runner.launch(step)()[-1]
        choices += output.scored + output.drawn
    return choices


def answer(runner, prompt, sequence=1, edges=None, beside=(), count=6):
    """Returns a choice for each position but the first, until `count` tokens are drawn."""
    choices = prefill(runner, prompt, sequence, edges, beside)
    for _ in range(count - 1):
        choices += runner.launch(stream_step(runner, *beside, sequence))()[-1].drawn
    return choices


def encode(runner, *prompts):
    assert (
        runner.launch(Step([], tower=[each for prompt in prompts for each in prompt.tower(runner)]))() == []
    )


def with_prediction_layer(folder):
    """Adds a prediction layer to a Qwen3.5 checkpoint with a tower, and returns the folder."""
    config = json.loads((folder / "config.json").read_text())
    config["hidden_size"] = config["text_config"]["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))
    checkpoints._add_prediction_layer(folder, torch.Generator().manual_seed(0))
    return folder


def check_draft_positions(runner, prompt, monkeypatch):
    """The prediction layer must rotate each stream's drafts as the model will, beside a stream of text."""
    encode(runner, prompt)
    prefill(runner, prompt)
    runner.launch(Step([work(2, [5, 6, 7], samples=[0])]))()
    found, predict = [], runner.prediction.predict

    def watched(batch, hidden):
        found.append((batch.positions[:, None] + batch.rotary_offsets[:, :AXES])[:2].tolist())
        return predict(batch, hidden)

    monkeypatch.setattr(runner.prediction, "predict", watched)
    outputs = runner.launch(stream_step(runner, 2, 1, drafts={2: [1, 2]}, asked={2: 2, 1: 2}))()
    saved = sum(image.count - max(image.rows, image.columns) for image in prompt.images)
    text, pictured = outputs[0].computed, len(prompt.tokens) + 1 - saved
    assert found == [[[text + done] * AXES, [pictured + done] * AXES] for done in range(2)]


def reference_logprobs(folder, prompt, drawn, adapter=None):
    """Returns transformers' logprobs after each token of a prompt, and of its answer `drawn`."""
    tokens = prompt.ids + drawn
    model = adapted_model(folder, adapter) if adapter else reference_model(folder)
    ids = torch.tensor([tokens])
    inputs = reference_inputs(folder, prompt.pixels)
    if model.config.model_type != "idefics3":
        inputs["mm_token_type_ids"] = (torch.arange(len(tokens)) < len(prompt.tokens)) * (
            ids == IMAGE_TOKEN
        ).int()
    if model.config.model_type == "gemma4_unified":
        # Its `forward` makes the full layers bidirectional too, unlike vLLM and these masks of its own.
        rest = torch.empty(1, len(tokens), 0), None, None, torch.arange(len(tokens))[None]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, *rest, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].log_softmax(1)


def worst_error(folder, prompt, choices, adapter=None):
    """Returns how far the logprobs of `answer`'s tokens, and of the likeliest, are from transformers'."""
    drawn = [choice.token for choice in choices[len(prompt.tokens) - 1 :]]
    assert [choice.token for choice in choices] == prompt.ids[1:] + drawn
    logprobs = reference_logprobs(folder, prompt, drawn, adapter)
    return max(
        abs(row[token].item() - logprob)
        for row, choice in zip(logprobs, choices, strict=False)
        for token, (logprob, _) in choice.ranked().items()
    )
