"""The load that a plan is for, and the prompts that make it up."""

import itertools
import random
from dataclasses import dataclass, replace

from disagg.planning.scale import Scale

# The token id of the shared prefix. Each conversation repeats a higher id of its own, and answers repeat 0.
_SHARED_TOKEN = 1
_GOLDEN_RATIO = 0.618034  # the fractional parts of its multiples are evenly spread
_EARLIER_TURNS = 3  # a conversation's mean number of turns that fill the caches before the start
_PICKS = 20  # the max number of tries to find a conversation that is not waiting for an answer


@dataclass(frozen=True)
class Workload:
    """The requests that a plan is for, and their latency targets.

    They are Poisson arrivals at `rate`, or else come from `streams` clients, each of which sends two
    requests, one after the other. A prompt is the shared prefix, then its conversation's earlier prompts and
    answers, then its new tokens.
    """

    prompt: tuple[int, int]  # the min and max of a prompt's new tokens
    output: tuple[int, int]  # the min and max of an answer's tokens
    rate: float
    streams: int
    first_token: float  # the target for the time to first token, in seconds
    gap: float  # the target for a request's p99 gap between tokens, in seconds
    prefix: int = 0  # tokens that all prompts begin with
    turns: int = 1  # requests in a conversation
    conversations: int = 1  # how many conversations are open at once

    @property
    def shares_prefixes(self) -> bool:
        return self.prefix > 0 or self.turns > 1

    @property
    def mean_output(self) -> float:
        return sum(self.output) / 2

    @property
    def turn_tokens(self) -> int:
        """The tokens by which a turn lengthens its conversation, on average."""
        return (sum(self.prompt) + sum(self.output)) // 2

    @property
    def own_tokens(self) -> int:
        """A prompt's tokens after the shared prefix, on average."""
        return ((self.turns - 1) * self.turn_tokens + sum(self.prompt)) // 2

    @property
    def fresh_tokens(self) -> int:
        """A prompt's tokens that no earlier prompt had, on average: its new ones, and the last answer."""
        return int(sum(self.prompt) / 2 + self.mean_output * (self.turns - 1) / self.turns)

    @property
    def context(self) -> int:
        """A running stream's tokens, on average."""
        return self.prefix + self.own_tokens + sum(self.output) // 4

    @property
    def longest(self) -> int:
        """The tokens of the longest prompt and answer. The turns before the last are of average length."""
        return self.prefix + (self.turns - 1) * self.turn_tokens + self.prompt[1] + self.output[1]

    def part(self, share: float) -> "Workload":
        """Returns the part of the load that falls on the fraction `share` of the workers."""
        conversations = max(1, round(self.conversations * share))
        return replace(self, rate=self.rate * share, conversations=conversations if self.turns > 1 else 1)


@dataclass
class Conversation:
    token: int  # the token id that all of this conversation's text repeats
    turns_done: int
    history: int  # real tokens after the shared prefix
    answering: int = 0  # the number of its requests that have not ended


class Conversations:
    """Makes the prompts of a load. The conversations start at evenly spread turns, as on a busy server."""

    def __init__(self, load: Workload, scale: Scale) -> None:
        self._load, self._scale, self._rng = load, scale, random.Random(0)
        self._tokens = itertools.count(_SHARED_TOKEN + 1)
        # The open conversations, by seat number. A conversation that has ended gives its seat to a new one.
        self._seats: dict[int, Conversation] = {}
        self.prefix = [_SHARED_TOKEN] * scale.whole_pages(load.prefix)

    def next_turn(self, new_tokens: int, output_tokens: int) -> tuple[Conversation, list[int]]:
        """Returns a conversation that is picked at random, and its next prompt."""
        for _ in range(_PICKS):
            seat = self._rng.randrange(self._load.conversations)
            if not self._seated(seat).answering:
                break
        if self._seats[seat].turns_done == self._load.turns:
            self._seats[seat] = Conversation(next(self._tokens), 0, 0)
        conversation = self._seats[seat]
        prompt = self._prompt(conversation.token, conversation.history + new_tokens)
        conversation.turns_done += 1
        conversation.history += new_tokens + output_tokens
        return conversation, prompt

    def earlier_prompts(self, workers: int, room: int) -> list[tuple[int, list[int]]]:
        """Returns the prompts that came before the start, oldest first, each with the number of its worker.

        The prompts stop once they fill `room` tokens of the caches. A busy cluster moves conversations
        between workers, and the copies that they leave take room too. So an earlier turn may be given to any
        worker.
        """
        count = self._load.conversations if self._load.turns > 1 and workers else 0
        latest_first = (self._rng.randrange(count) for _ in range(_EARLIER_TURNS * count))
        prompts: dict[tuple[int, int], list[int]] = {}  # by seat and worker
        seen = set[int]()
        unseen = (seat for seat in range(count) if seat not in seen)
        for turn, seat in enumerate(itertools.chain(latest_first, unseen)):
            if room <= 0:
                break
            seen.add(seat)
            if (seat, turn % workers) not in prompts:
                conversation = self._seated(seat)
                prompt = self._prompt(conversation.token, conversation.history - int(self._load.mean_output))
                prompts[seat, turn % workers] = prompt
                room -= len(prompt) - len(self.prefix)
        return [(worker, prompt) for (_, worker), prompt in reversed(prompts.items())]

    def _seated(self, seat: int) -> Conversation:
        """Returns the conversation in a seat. An empty seat first gets one that has had some turns."""
        if seat not in self._seats:
            done = 1 + int((0.5 + seat * _GOLDEN_RATIO) % 1 * self._load.turns)
            self._seats[seat] = Conversation(next(self._tokens), done, done * self._load.turn_tokens)
        return self._seats[seat]

    def _prompt(self, token: int, own_tokens: int) -> list[int]:
        """Returns a simulated prompt: the shared prefix, then `token` for about `own_tokens` real tokens."""
        if self._load.turns == 1:
            return self.prefix + [token] * self._scale.tokens(own_tokens)
        # The prompt ends just after a page, so that the next turn loses no hits to the scale's large pages.
        return self.prefix + [token] * (self._scale.whole_pages(own_tokens) + 1)
