"""The commands in docs/paper.md are valid, and its values match the published ones."""

import re
import shlex
from pathlib import Path

import pandas as pd
import typer

from unirank.cli.app import app

PAPER_MARKDOWN = (Path(__file__).parents[2] / "docs/paper.md").read_text(encoding="utf-8")


def test_paper_docs_commands_parse():
    commands = [shlex.split(command) for command in re.findall(r"`unirank (\w+ --[^`]*)`", PAPER_MARKDOWN)]
    assert {arguments[0] for arguments in commands} == {"prepare", "benchmark", "handbook", "scale"}
    for name, *arguments in commands:
        assert typer.main.get_group(app).commands[name].make_context(name, arguments).params["protocol"] == "paper"


def test_paper_docs_leaderboard_matches_published_runs(test_data):
    runs = pd.read_csv(test_data / "published/runs.csv").query("variant == 'main'")
    scores = runs.pivot(index="model", columns="dataset", values="test_mean_auc")
    assert len(scores) == 15
    for model, row in scores[["kuairand", "qk-video", "taac-25", "taobao", "merrec"]].iterrows():
        assert " | ".join([model, *(f"{score:.4f}" for score in row)]) in PAPER_MARKDOWN.replace("**", "")
