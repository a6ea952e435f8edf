"""A conversation about documents, which stand before its first question and are read once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from longreach.data.chat import ChatPrompt, Conversation, conversation_prompts, least_tokens, with_document
from longreach.data.messages import Message, as_text
from longreach.serve.engine import Engine, GenerationResult, Job


@dataclass
class Chat:
    engine: Engine
    document: str
    system: str | None
    think: bool
    max_tokens: int
    sampling: dict[str, Any]
    turns: list[Message] = field(default_factory=list)

    def read_document(self) -> int:
        """Before the first question. Gives the number of tokens."""
        self.engine.check(least_tokens(self.engine.tokenizer, self.document), {}, is_estimate=True)
        return self.engine.reply(Job(self._prompt("Hello"), max_tokens=1), lambda _: None).prompt_tokens

    def ask(self, request: str, show: Callable[[str], None]) -> GenerationResult:
        """A turn that fails or is interrupted is forgotten."""
        pieces = []

        def hear(piece: str) -> None:
            pieces.append(piece)
            show(piece)

        outcome = self.engine.reply(Job(self._prompt(request), self.max_tokens, self.sampling), hear)
        self.turns += [{"role": "user", "content": request}, {"role": "assistant", "content": "".join(pieces)}]
        return outcome

    def _prompt(self, request: str) -> ChatPrompt:
        first, *later = *self.turns, {"role": "user", "content": as_text(request, "the request")}
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, first | {"content": with_document(self.document, first["content"])}, *later]
        return conversation_prompts(self.engine.tokenizer, [Conversation(messages, request, think=self.think)])[0]
