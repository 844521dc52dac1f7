"""Drives a runner's streams as the engine does: each step is launched before the last one is read."""

from collections import defaultdict

from disagg.protocol.step import PROPOSED, Growth, Step, Streams
from tests.disagg.models.driving import pages_of, setup, work
from tests.narrow import make_narrow

# The interpreter's time goes with the number of layers and heads.
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
# The family and options of a hybrid whose delta rule has a decay for each channel.
CHANNEL_DECAYS = (
    "kimi_linear",
    {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 2,
        "linear_num_heads": 1,
        "first_k_dense_replace": 2,
    },
)


def small_model(name, folder):
    """Makes a "dense" model, or a "hybrid" one with a prediction layer. Both write little but digits."""
    if name == "dense":
        return make_narrow("llama", folder, **SMALL, num_hidden_layers=1)
    return make_narrow("qwen3_5", folder, **SMALL | _HYBRID)


def sequences_of(step):
    return step.streams.sequences + [item.sequence for item in step.inputs]


class Driver:
    """Plans steps without knowing what the last one kept, so it reserves the most that a stream needs."""

    def __init__(self, runner):
        self.runner, self.outputs = runner, defaultdict(list)  # by sequence
        self._most, self._pages, self._asked, self._in_flight = {}, {}, {}, []

    def plan(self, prompts=None, asked=None, masks=None):
        """Returns a step that starts `prompts`, each (tokens, params), and continues the earlier ones."""
        streams, growth = Streams(list(self._most), asked=asked or {}), []
        streams.drafts = {sequence: [PROPOSED] * count for sequence, count in self._asked.items()}
        streams.masks, self._asked = masks or {}, streams.asked
        for sequence in streams.sequences:
            self._most[sequence] += 1 + len(streams.drafts.get(sequence, ()))
            end = self._most[sequence] + streams.asked.get(sequence, 0)
            if pages := pages_of(sequence)[self._pages[sequence] : -(-end // 16)]:
                growth.append(Growth(sequence, end, pages, sequence))
                self._pages[sequence] += len(pages)
        inputs = []
        for sequence, (tokens, params) in (prompts or {}).items():
            inputs.append(work(sequence, tokens, samples=[0], setup=setup(len(tokens), tokens, **params)))
            self._most[sequence], self._pages[sequence] = len(tokens), len(inputs[-1].pages)
        return Step(inputs, streams=streams, growth=growth)

    def run(self, step):
        """Launches a step, and then collects the one before it."""
        self._in_flight.append((step, self.runner.launch(step)))
        self.collect(leave=1)

    def collect(self, leave=0):
        while len(self._in_flight) > leave:
            step, collect = self._in_flight.pop(0)
            for sequence, output in zip(sequences_of(step), collect(), strict=True):
                self.outputs[sequence].append(output)

    def drawn(self, sequence):
        return [choice for output in self.outputs[sequence] for choice in output.drawn]
