"""Times `longreach serve` over HTTP, beside stock transformers with a reused prefix and beside another server."""

import json
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import NamedTuple
from urllib.request import Request, urlopen

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.data.chat import chat_prompt, with_document
from longreach.evals.speed.grouping import WHOLE_TEXT_REQUESTS
from longreach.evals.speed.race import LONGREACH, Figures, race, spread
from longreach.evals.speed.timing import timed_generate

MIXED_REQUESTS = (
    *("Who is the first person named?", "Where do these people live?", "What problem has to be solved?"),
    *("Which events took place at night?", "Why was a journey made?", "Was any money paid, and to whom?"),
    *("List all the names.", "Give this text a title.", *WHOLE_TEXT_REQUESTS),
)
LONG_REPLY_REQUEST = "Write a long story about a lighthouse."
SECONDS_TO_WAIT = 3600
CPU = torch.device("cpu")  # where the client runs


class Server(NamedTuple):
    url: str  # up to and with /v1
    key: str = "none"

    def stream(self, text: str, tokens: int) -> list[float]:
        """When each piece of the reply to one user turn arrives."""
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0, "stream": True}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        request = Request(f"{self.url.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers)
        with urlopen(request, timeout=SECONDS_TO_WAIT) as lines:
            chunks = (json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data: {"))
            choices = (choice for chunk in chunks for choice in chunk["choices"])
            return [time.perf_counter() for choice in choices if choice["delta"].get("content")]

    def ask_all(self, document: str) -> None:
        for request in MIXED_REQUESTS:
            self.stream(with_document(document, request), 1)

    def pieces_per_second(self, tokens: int) -> float:
        """In English a piece is a token."""
        if len(times := self.stream(LONG_REPLY_REQUEST, tokens)) < 2:
            raise InputError(f"the reply of {self.url} is too short to time")
        return (len(times) - 1) / (times[-1] - times[0])


@contextmanager
def own_server(*arguments: object) -> Iterator[Server]:
    key = secrets.token_hex()
    command = [*LONGREACH, "serve", *map(str, arguments), "--port", "0", "--api-key", key]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            for line in process.stderr or ():
                if line.startswith("Serving"):
                    yield Server(line.split()[-1], key)
                    return
                said.append(line)
            raise InputError(f"the server did not start: {''.join(said[-1:])}")
        finally:
            process.terminate()


def ask_stock(stock: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, document: str) -> None:
    """One cache, cropped to what each request shares with the one before."""
    cache, earlier = DynamicCache(), list[int]()
    for request in MIXED_REQUESTS:
        ids = chat_prompt(tokenizer, request, document).input_ids
        pairs = zip(earlier, earlier := ids[0].tolist(), strict=False)
        if shared := len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))):
            cache.crop(shared - cache.get_seq_length())
        timed_generate(stock, ids, max_new_tokens=1, do_sample=False, cache=cache)


def time_first_tokens(ours: Server, rival: Callable[[str], None], document: str, rounds: int) -> Figures:
    """Each time the document has another first line, so that it is read anew."""
    copies = (f"{secrets.token_hex(4)}\n\n{document}" for _ in count())
    for ask in (ours.ask_all, rival):
        ask("Warm up.")
    figures = race(lambda: ours.ask_all(next(copies)), lambda: rival(next(copies)), rounds, CPU, warm_up=False)
    del figures["peak_memory_bytes"]  # this process's
    return figures


def time_decoding(ours: Server, rival: Server, tokens: int, rounds: int) -> Figures:
    rates = [(ours.pieces_per_second(tokens), rival.pieces_per_second(tokens)) for _ in range(rounds + 1)][1:]
    own, theirs = (spread(column)["median"] for column in zip(*rates, strict=True))
    return {"speedup": spread(a / b for a, b in rates), "tokens_per_second": {"ours": own, "rival": theirs}}
