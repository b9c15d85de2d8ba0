"""The manual's commands, settings and links are those of the product."""

import re
import shlex

import pytest
import typer

from oarlock.cli import build_app
from oarlock.jobs.job_file import ALIASES, fields
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("learner", "reward", "rollout", "scripts", "services", "tests")
SETTINGS = {name for name, _ in fields()} | ALIASES.keys()
SECTIONS = {name.partition(".")[0] for name in SETTINGS if "." in name}
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_in(page):
    """Each line of a block, and each span."""
    prose, *parts = re.split(r"```\w*\n", page.read_text())
    lines = [line.partition(" #")[0] for block in parts[::2] for line in block.splitlines()]
    return lines + re.findall(r"`([^`\n]+)`", "".join([prose, *parts[1::2]]))


def test_its_commands_have_those_options(page):
    root, targets = typer.main.get_command(build_app()), re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    for line in code_in(page):
        if found := re.match(r"make ([\w-]+)", line):
            assert found[1] in targets, line
        if found := re.search(r"(?:^|bin/|-- |orchestrator )oarlock (\w.*)", line):
            command, words = root, shlex.split(re.sub(r"[\[\]]", "", found[1].partition(" -- ")[0]))
            while hasattr(command, "commands") and words:
                assert words[0] in command.commands, line
                command = command.commands[words.pop(0)]
            options = {option for parameter in command.params for option in parameter.opts}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options, line


def test_its_settings_exist(page):
    for name in (found for line in code_in(page) for found in re.findall(r"(?:^| )([a-z]+\.[a-z_]+)(?=[=:]|$)", line)):
        is_file = name.endswith((".jsonl", ".py", ".yaml", ".proto", ".log", ".txt", ".json"))
        assert name in SETTINGS or is_file or name.partition(".")[0] not in SECTIONS


def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_source_and_test_files_that_it_names_exist(page):
    files = [f"/{path.relative_to(ROOT)}" for top in FOLDERS for path in (ROOT / top).rglob("*.py")]
    for name in code_in(page):
        is_ours = page.name in ("developing.md", "extending.md", "guarantees.md") or name.startswith("tests/")
        if is_ours and re.fullmatch(r"[\w/]+\.py", name):
            assert any(file.endswith(f"/{name}") for file in files), name
