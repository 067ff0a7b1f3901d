"""An option that takes one value never drops the first of two."""

import click
import pytest
from fixtures import run, run_cli_expecting_error
from test_output_commands import list_leaf_commands

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.cli.main import main


def test_every_single_valued_option_refuses_a_second_value():
    checked_count = 0
    for names, command in [([], main), *list_leaf_commands(main)]:
        for option in command.params:
            if not isinstance(option, click.Option) or option.multiple:
                continue
            flag = option.opts[0]
            if option.secondary_opts:
                message = run_cli_expecting_error(
                    *names, flag, option.secondary_opts[0]
                )
                assert f"{flag} and {option.secondary_opts[0]} are both" in message
            elif not option.is_flag:
                message = run_cli_expecting_error(*names, flag, "1", f"{flag}=2")
                assert f"{flag} takes one value, but got '1' and '2'" in message
            checked_count += 1
    assert checked_count > 200


def test_the_same_value_may_repeat(tmp_path):
    (text := tmp_path / "text.txt").write_text("a b c\nb c\n")
    options = "--order", 2, "--text", text, "--order=2", "--out", tmp_path / "lm"
    run("train", "ngram", *options)
    assert lwrnnlm.load_model(tmp_path / "lm").order == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("prune --no-such-option", "No such option"),
        ("train no-such-command", "No such command"),
        ("prune --out", "requires an argument"),
    ],
)
def test_usage_errors_are_still_reported(arguments, expected):
    assert expected in run_cli_expecting_error(*arguments.split())


def test_help_is_shown_whatever_the_other_options():
    assert "Usage:" in run("prune", "--out", __file__, "--out", "other", "-h")
