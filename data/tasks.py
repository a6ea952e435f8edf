"""Builds requests about prose, for training and for evaluation. The two never share a wording."""

from dataclasses import dataclass, replace
from random import Random

from longreach.data.cases import Case, ask
from longreach.data.library import Library, answer_clause

# For training, and held out.
WORDINGS = {
    "summarise": (
        (
            "Summarize the text.",
            "Write a short summary of the above.",
            "What are the main points?",
            "Explain what this text says.",
            "Give an outline of this passage.",
            "What happens in the text?",
        ),
        ("Summarise this in a few sentences.", "What is this about?", "Give me the short version.", "TL;DR, please."),
    ),
    "rewrite": (
        ("Rewrite the text in plain language.", "Paraphrase the passage above.", "Simplify this text for a child."),
        ("Rewrite this in a more formal tone.", "Say the same thing in your own words.", "Rephrase the text."),
    ),
    "copy-edit": (
        ("Correct the spelling mistakes in the text.", "Fix any errors, and write out the corrected text."),
        ("Proofread the text above and return it with the typos fixed.", "Copy-edit this text."),
    ),
    "copy": (
        (
            'Write the text out again, from "{}" on.',
            "Repeat the passage word for word. Begin at: {}",
            "Quote the part of the text that opens with: {}",
        ),
        ("Copy out the whole sentence that starts with these words: {}",),
    ),
    "list": (
        ("List the facts that the text gives.", "Extract all names from the passage."),
        ("List every item that was ordered.", "Which items are on this order? Name them all."),
    ),
    "two-part": (("{} {}", "{} And: {}"), ("{} Also: {}", "Two questions. {} {}")),
}
TYPO_SHARE = 0.04
CUE_WORDS, COPIED_WORDS = 5, 100
NOISY_SHARE, NOISE_SHARE = 0.5, 0.15  # of the texts to copy from, and of their words


@dataclass(frozen=True)
class Draw:
    """What one case is built from."""

    library: Library
    random: Random
    tokens: int  # of the document
    held_out: bool
    seed: int = 0  # of the run
    number: int = 0  # of the case
    turns: int = 1  # so many cases in a row draw the same random numbers, and so the same document

    @property
    def turn(self) -> int:
        return self.number % self.turns

    def wording(self, task: str) -> str:
        wordings = WORDINGS[task][self.held_out]
        return wordings[(self.random.randrange(len(wordings)) + self.turn) % len(wordings)]


def question(draw: Draw, pool: list[Case] | None = None) -> Case:
    """The true reply is the answer in its own sentence, which is how the stock models answer when they are right."""
    case = draw.random.choice(pool or draw.library.questions)
    document = "\n\n".join(draw.library.around(case.document, draw.tokens, draw.random))
    return replace(case, document=document, response=answer_clause(case), evidence=case.document)


def _two_questions(draw: Draw) -> tuple[Case, Case]:
    """About different paragraphs of the first one's document, if it has several with questions."""
    first = question(draw)
    paragraphs = set(first.document.split("\n\n")) - {first.evidence}
    others = [case for case in draw.library.questions if case.document in paragraphs]
    second = draw.random.choice(others or [case for case in draw.library.questions if case.document == first.evidence])
    return first, replace(second, response=answer_clause(second), evidence=second.document)


def two_part(draw: Draw) -> Case:
    first, second = _two_questions(draw)
    case = ask(draw.wording("two-part").format(first.request, second.request), first.document)
    return replace(
        first,
        messages=case.messages,
        request=case.request,
        response=f"{first.response} {second.response}",
        answers=first.answers + second.answers,
        evidence=f"{first.evidence}\n\n{second.evidence}",
    )


def follow_up(draw: Draw) -> Case:
    first, second = _two_questions(draw)
    messages = [*first.messages, {"role": "assistant", "content": first.response}, *second.messages]
    return replace(second, messages=messages, document=first.document, document_at=0)


def whole_text(draw: Draw, task: str) -> Case:
    """No reply is known to be right, so a teacher must write one."""
    text = draw.library.passage(draw.tokens, draw.random)
    return ask(draw.wording(task), text, evidence=text)


def copy_passage(draw: Draw, text: str = "") -> Case:
    """From anywhere in a text. Random numbers and words, which cannot be guessed, may be written into it."""
    random, words = draw.random, (text or draw.library.passage(draw.tokens, draw.random)).split(" ")
    if random.random() < NOISY_SHARE:
        for number in random.sample(range(len(words)), int(NOISE_SHARE * len(words))):
            stray_word = random.choice(random.choice(draw.library.paragraphs).split() or [""])
            words[number] += f" {random.choice((stray_word, stray_word, random.randrange(10 ** random.randint(2, 6))))}"
    start = random.randrange(max(len(words) - COPIED_WORDS, 0) + 1)
    passage = " ".join(words[start : start + COPIED_WORDS]).strip()
    request = draw.wording("copy").format(" ".join(passage.split()[:CUE_WORDS]))
    return ask(request, " ".join(words), response=passage, is_exact=True)


def copy_edit(draw: Draw) -> Case:
    case = whole_text(draw, "copy-edit")
    words = case.document.split(" ")
    for number, word in enumerate(words):
        if len(word) > 4 and word.isalpha() and draw.random.random() < TYPO_SHARE:
            place = draw.random.randrange(1, len(word) - 2)
            words[number] = word[:place] + word[place + 1] + word[place] + word[place + 2 :]
    return replace(case, document=" ".join(words))
