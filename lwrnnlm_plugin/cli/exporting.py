"""Commands that write models for other programs."""

import json

import click

from lwrnnlm_plugin.cli import options

_tokens = click.option(
    "--tokens",
    type=options.EXISTING_PATH,
    required=True,
    help="The acoustic model's tokens.txt.",
)


@click.group()
def export() -> None:
    """Write models for icefall's and sherpa-onnx's decoders.

    For sherpa-onnx's HLG.fst, use `lwrnnlm compile --out HLG.fst`.
    """


@export.command()
@options.model
@_tokens
@click.option(
    "--out", type=click.Path(), required=True, help="*.fst (binary) or *.fst.txt."
)
@options.encoding
@options.as_json
def lodr(model: str, tokens: str, out: str, encoding: str, as_json: bool) -> None:
    """Write a token bigram for LODR, and print its back-off id."""
    from lwrnnlm_plugin.integrations.lodr import export_lodr
    from lwrnnlm_plugin.lm.loading import load_model

    backoff_id = export_lodr(
        load_model(model, encoding=encoding), out, tokens, encoding
    )
    summary = f"{out}: use it with --backoff-id {backoff_id}"
    click.echo(json.dumps({"backoff_id": backoff_id}) if as_json else summary)


@export.command()
@options.model
@_tokens
@click.option("--streaming", is_flag=True, help="For streaming recognizers.")
@click.option(
    "--out", type=click.Path(), required=True, help="The .onnx file to write."
)
@options.encoding
def onnx(model: str, tokens: str, streaming: bool, out: str, encoding: str) -> None:
    """Write a token-level network for sherpa-onnx's --lm option."""
    from lwrnnlm_plugin.integrations.onnx_export import export_onnx
    from lwrnnlm_plugin.lm.loading import load_model

    export_onnx(load_model(model), out, tokens, streaming, encoding)
