"""The docs' commands and links. Their Python runs in the tests of its subject."""

import re
import shlex

import pytest
from samples import ROOT

from longreach.cli.main import build_parser

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def commands():
    for text in PAGES.values():
        lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ").splitlines()
        for line in lines + re.findall(r"\| `(longreach bench [^`]+)` \|", text):
            if found := re.search(r"(?:^|-m )longreach (.*)", line):
                yield re.sub(r"[\[\]]|&&", "", found[1])


@pytest.mark.parametrize("command", list(commands()))
def test_a_command_is_one_that_the_program_takes(command):
    assert callable(build_parser().parse_args(shlex.split(command, comments=True)).run)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
