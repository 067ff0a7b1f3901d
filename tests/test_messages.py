"""Library errors name Python parameters, and commands name their options."""

import pytest
from fixtures import run_cli_expecting_error

from lwrnnlm_plugin import LwrnnlmError, NetworkSettings
from lwrnnlm_plugin.cli.messages import collect_options, translate_parameters
from lwrnnlm_plugin.cli.training import train


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`hidden_size` is 0.", "--hidden-size is 0."),
        ('Use `device="cpu"` or `max_size=3`.', "Use --device cpu or --vocab-size 3."),
        ("`tied=False`, `tied=True`", "--no-tied, --tied"),
        ("`checkpoint_dir` and `lwrnnlm mix`", "`checkpoint_dir` and `lwrnnlm mix`"),
    ],
)
def test_parameters_are_translated_to_options(message, expected):
    assert translate_parameters(message, collect_options(train)) == expected


def test_each_interface_names_its_own_setting(tmp_path):
    with pytest.raises(LwrnnlmError, match="`hidden_size` is 0"):
        NetworkSettings(hidden_size=0)
    texts = "--text", __file__, "--valid", __file__
    assert "--hidden-size is 0" in run_cli_expecting_error(
        "train", "rnn", *texts, "--hidden-size", 0, "--out", tmp_path / "rnn"
    )
