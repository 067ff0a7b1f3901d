"""The command that tests an installation."""

import json

import click

from lwrnnlm_plugin.cli import options


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Compile, decode and rescore a tiny case with your torch and k2.

    It exits with 1 if a step fails. The first run also compiles kernels.
    """
    import logging

    from lwrnnlm_plugin.core.progress import configure_logging
    from lwrnnlm_plugin.experiments.doctor import check_installation, get_versions

    configure_logging(logging.WARNING)
    versions, findings = get_versions(), []
    if not as_json:
        click.echo("".join(f"{name:<16}{value}\n" for name, value in versions.items()))
    for finding in check_installation():
        findings.append(finding)
        if not as_json:
            click.echo(f"{finding.outcome:<9}{finding.step}. {finding.detail}".strip())
    if as_json:
        steps = [
            {"step": step, "outcome": outcome, "detail": detail}
            for step, outcome, detail in findings
        ]
        click.echo(json.dumps({"versions": versions, "steps": steps}))
    if any(finding.outcome == "failed" for finding in findings):
        raise SystemExit(1)
