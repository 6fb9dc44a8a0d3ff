"""--help shows the few options that most people need first, and every other one in a group."""

import re
from dataclasses import fields

import pytest

from bertsmith.cli import VERBS, main


@pytest.fixture
def sections(capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    def read(verb):
        """Return the flags under each heading, in the order shown."""
        with pytest.raises(SystemExit) as stop:
            main([verb, "--help"])
        assert stop.value.code == 0
        groups = re.findall(r"^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)
        return {title: re.findall(r"^  (?:-h, )?(--[\w-]+)", body, re.MULTILINE) for title, body in groups}

    return read


@pytest.mark.parametrize("verb", VERBS)
def test_a_few_common_options_come_first_and_each_option_is_shown_once(verb, sections):
    shown = sections(verb)
    declared = [f"--{field.name.replace('_', '-')}" for field in fields(VERBS[verb]) if field.kw_only]
    assert list(shown)[:2] == ["positional arguments", "common options"]
    assert 2 <= len(shown["common options"]) <= 10
    assert ("--out" in shown["common options"]) == ("--out" in declared)
    assert "options" not in shown  # argparse's heading for what has no group
    assert sorted(flag for flags in shown.values() for flag in flags) == sorted([*declared, "--json", "--help"])


def test_the_groups_of_build(sections):
    shown = sections("build")
    common = "--out --test --text --label --model --max-drop --speedup --method --overwrite"
    assert " ".join(shown["common options"]) == common
    assert {"--lr", "--batch-size", "--epochs"} <= set(shown["training"])
    assert {"--recipe", "--compress-minutes"} <= set(shown["compression"])
    assert {"--workers", "--exchange"} <= set(shown["distributed training"])
