"""`lwrnnlm doctor`, with a k2 that works, is absent or is broken."""

import json
import sys
from importlib.util import find_spec

from click.testing import CliRunner
from fixtures import run

from lwrnnlm_plugin.cli.main import main
from lwrnnlm_plugin.experiments import doctor


def test_every_step_passes_or_lacks_k2():
    report = json.loads(run("doctor", "--json"))
    k2_outcome = "ok" if find_spec("k2") else "skipped"
    assert [step["outcome"] for step in report["steps"]] == ["ok"] * 3 + [
        k2_outcome
    ] * 3
    assert report["versions"]["torch"][0].isdigit()


def test_a_k2_built_for_another_torch_is_reported(tmp_path, monkeypatch):
    (tmp_path / "k2.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "k2", raising=False)
    result = CliRunner().invoke(main, ["doctor"], catch_exceptions=False)
    assert result.exit_code == 1 and result.output.count("\nok ") == 3
    assert "undefined symbol" in result.output and "version of torch" in result.output


def test_a_wrong_answer_fails(monkeypatch):
    monkeypatch.setattr(doctor, "_TEXT", ["THE BAT SAT", "A CAT ATE"] * 10)
    finding = list(doctor.check_installation())[1]
    assert finding.outcome == "failed" and "should be" in finding.detail
