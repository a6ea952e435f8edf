"""A request with its document and what is known of the right reply, and how a row of data becomes one."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import regex
from transformers import PreTrainedTokenizerBase

from longreach.common.errors import InputError
from longreach.common.sentences import SCRIPT_STOP
from longreach.data.chat import THINKING, ChatPrompt, Conversation, conversation_prompts, with_document
from longreach.data.messages import Message, Tool, as_text, clean_messages, clean_tools, trim
from longreach.data.rows import Row, read_rows
from longreach.data.tables import CONVERSATION_KEYS

# Each part of a case, and the columns that it is looked for in.
COLUMNS = {
    "instruction": ("instruction", "question"),
    "context": ("context", "input", "document", "passage", "text"),
    "response": ("response", "output"),
    "answers": ("answers", "answer"),
    "messages": CONVERSATION_KEYS,
    "system": ("system",),
    "tools": ("tools",),
}
# Columns that describe a row, whatever they hold.
LABEL_COLUMNS = ("id", "title", "source", "url", "category", "license")
# What a cell must have to count as text that a model should read: a sentence, or so many characters.
SENTENCE = regex.compile(rf"\w+\W+\w+\W+\w.*?[.!?](\s|\Z)|\w{SCRIPT_STOP}", regex.DOTALL)
MIN_PROSE_CHARACTERS = 100
# How a spreadsheet's cell holds SQuAD's answers, or a list of them.
PRINTED_ANSWERS = re.compile(r"""\{.*['"]text['"]: .*\}|\[['"].*['"]\]""", re.DOTALL)


@dataclass(frozen=True)
class Case:
    messages: list[Message]  # without the document
    document: str = ""
    document_at: int = -1  # the message that it goes before
    request: str = ""  # the last message, unless a document is part of that
    response: str = ""  # a good reply
    answers: list[list[str]] = field(default_factory=list)  # for each thing asked, its accepted forms
    is_question: bool = False  # it needs only parts of the document
    is_exact: bool = False  # the response is right, so no teacher can better it
    accepts_paraphrase: bool = False  # the answers are free text, which few right replies give word for word
    evidence: str = ""  # the part of the document that holds the answers
    tools: list[Tool] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # that the reply makes

    def conversation(self, document: str | None = None) -> Conversation:
        """With its own document, or another in that place."""
        messages, holder = list(self.messages), self.messages[self.document_at]
        content = with_document(self.document if document is None else document, holder["content"])
        messages[self.document_at] = holder | {"content": content}
        return Conversation(messages, self.request, self.tools, think=bool(THINKING.match(self.response)))

    def reply(self) -> Message:
        message: Message = {"role": "assistant", "content": self.response}
        return message | {"tool_calls": self.tool_calls} if self.tool_calls else message

    def prompt(self, tokenizer: PreTrainedTokenizerBase, document: str | None = None) -> ChatPrompt:
        return conversation_prompts(tokenizer, [self.conversation(document)])[0]


def ask(request: str, document: str = "", earlier: list[Message] | None = None, **known: Any) -> Case:
    messages = [*(earlier or []), {"role": "user", "content": trim(request)}]
    return Case(messages, document, request=request.strip(), **known)


def check_columns(columns: dict[str, str], found: set[str]) -> None:
    """A part may be missing from some rows, but a column that no row has is a slip."""
    if missing := [name for part, name in columns.items() if part != "ignore" and name.lower() not in found]:
        raise InputError(f"no row has a column {missing[0]!r}, only {', '.join(sorted(found))}")


def read_cases(sources: list[str], split: str, columns: dict[str, str]) -> list[Case]:
    rows = [row for source in sources for row in read_rows(source, split)]
    check_columns(columns, {name for row in rows for name in row.values})
    return [row_case(row, columns) for row in rows]


def row_case(row: Row, columns: dict[str, str]) -> Case:
    """`columns` names the column of a part, in place of the usual ones. Plain text gives a case with no message."""
    values = {name: value for name, value in row.values.items() if value is not None}
    for name in columns.get("ignore", "").split(","):
        values.pop(name.strip().lower(), None)
    parts: dict[str, Any] = {}
    passed_over = set(LABEL_COLUMNS)
    for part, usual in COLUMNS.items():
        names = [columns[part].lower()] if part in columns else usual
        parts[part] = next((values[name] for name in names if name in values), None)
        if part in columns:  # the user has chosen another in their place
            passed_over.update(usual)
    try:
        if _is_whole_row(values.get("text"), parts):
            if "context" not in columns and parts["context"] == values["text"]:
                parts["context"] = None
            del values["text"]
        case = _row_conversation(parts) if parts["messages"] is not None else _row_request(parts, list(row.values))
        _check_nothing_is_lost({name: values[name] for name in values if name not in passed_over}, parts, case)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
    return case


def _is_whole_row(text: Any, parts: dict[str, Any]) -> bool:
    """Many data sets have a `text` that is the other columns in some template, with the reply at its end."""
    instruction, response = parts["instruction"], parts["response"]
    if not (isinstance(text, str) and isinstance(instruction, str) and isinstance(response, str)):
        return False
    return response.strip() in text.partition(instruction.strip())[2]


def _check_nothing_is_lost(values: dict[str, Any], parts: dict[str, Any], case: Case) -> None:
    answers = (form for forms in case.answers for form in forms)
    read = [case.document, case.response, *(message["content"] for message in case.messages), *answers]
    unused = [
        name
        for name, value in values.items()
        if isinstance(value, str)
        and value is not parts["tools"]
        and not any(value.strip() in text for text in read)
        and (len(value) >= MIN_PROSE_CHARACTERS or SENTENCE.search(value) or name in COLUMNS["context"])
    ]
    if unused:
        raise InputError(
            f"the text in {', '.join(unused)} would go unused: give its part, as in --columns context={unused[0]}, "
            f"or --columns ignore={','.join(unused)}"
        )


def _system_turn(parts: dict[str, Any]) -> list[Message]:
    system = as_text(parts["system"], "system")
    return [{"role": "system", "content": system}] if system else []


def _row_request(parts: dict[str, Any], names: list[str]) -> Case:
    instruction, context, response = (as_text(parts[part], part) for part in ("instruction", "context", "response"))
    if not instruction and (response or parts["answers"] or not context):
        raise InputError(f"no instruction and no messages, among the columns {', '.join(names) or '(none)'}")
    if not instruction:
        return Case([], context)
    case = ask(instruction, context, _system_turn(parts), response=trim(response), tools=clean_tools(parts["tools"]))
    if parts["answers"] is None:
        return case
    forms = _answer_forms(parts["answers"])
    # Without a context nothing is grouped, and there the model is to stay as the teacher is.
    has_context = bool(context)
    return replace(
        case, response=case.response or forms[0], answers=[forms], is_question=has_context, is_exact=has_context
    )


def _answer_forms(answers: Any) -> list[str]:
    if isinstance(answers, str) and PRINTED_ANSWERS.fullmatch(answers.strip()):
        raise InputError("the column of answers holds a printed list or object: save one plain answer, or use JSON")
    forms = answers.get("text") if isinstance(answers, dict) else answers  # as in SQuAD
    forms = [as_text(form, "an answer").strip() for form in (forms if isinstance(forms, list) else [forms])]
    if not forms or not all(forms):
        raise InputError("an answer is empty")
    return forms


def _row_conversation(parts: dict[str, Any]) -> Case:
    messages = clean_messages(parts["messages"])
    if messages[0]["role"] != "system":
        messages = [*_system_turn(parts), *messages]
    reply: Message = messages.pop() if messages[-1]["role"] == "assistant" else {"content": ""}
    if not any(message["role"] == "user" for message in messages):
        raise InputError("messages has no user turn")
    response = trim(reply["content"])
    if "reasoning_content" in reply:
        response = f"<think>\n{reply['reasoning_content'].strip()}\n</think>\n\n{response}"
    return Case(messages, response=response, tools=clean_tools(parts["tools"]), tool_calls=reply.get("tool_calls", []))
