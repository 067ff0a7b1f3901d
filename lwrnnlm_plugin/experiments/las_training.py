"""Training the small attention decoder: alone, with cold fusion, or for deep fusion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lwrnnlm_plugin.acoustic.outputs import find_outputs, load_outputs
from lwrnnlm_plugin.acoustic.speech import read_speech
from lwrnnlm_plugin.core.errors import LwrnnlmError, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.experiments.driver import split_batches
from lwrnnlm_plugin.experiments.las import LasNetwork, compress_frames, load_las
from lwrnnlm_plugin.experiments.las_settings import LasSettings
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.symbol_table import SymbolTable
from lwrnnlm_plugin.text.units import Units

_MAX_GRADIENT_NORM = 1.0


class _Batch(NamedTuple):
    inputs: list[torch.Tensor]
    targets: list[torch.Tensor]
    lm_features: torch.Tensor | None


def _load_batches(
    directory: PathLike, network: LasNetwork, encoding: str
) -> list[_Batch]:
    """Groups utterances of similar length, and runs the frozen LM only once."""
    speech = read_speech(directory, encoding)
    if not (texts := speech.references):
        raise create_file_error(
            directory, None, "training needs transcripts. Add a text file."
        )
    table = SymbolTable(network.tokens)
    ids, units = table.ids, Units("char", table.boundary)
    transcripts = dict(zip(texts, units.split([*texts.values()]), strict=True))
    for key, tokens in transcripts.items():
        if unknown := sorted(set(tokens).difference(ids)):
            raise create_file_error(
                directory,
                None,
                f"{key} has {unknown[0]!r}, which is not a token. Write the "
                "transcripts in the acoustic model's characters and case.",
            )
    outputs = find_outputs({"": speech}, None, directory)[""]
    by_length = dict(sorted(transcripts.items(), key=lambda item: len(item[1])))
    batches, lm = [], network.lm
    for batch in split_batches(by_length, network.settings.batch_size):
        log_probs = load_outputs([outputs[key] for key in batch], len(network.tokens))
        token_ids = [[ids[token] for token in tokens] for tokens in batch.values()]
        lm_features = lm.read(token_ids, network.compute_lm_features) if lm else None
        targets = [torch.tensor([*tokens, network.end]) for tokens in token_ids]
        inputs = [compress_frames(frames, network.end) for frames in log_probs]
        batches.append(_Batch(inputs, targets, lm_features))
    return batches


def _initialize_deep_fusion(base: LasNetwork, network: LasNetwork) -> None:
    """Copies the weights of ``base``, and freezes all layers below the fusion layer."""
    weights = network.state_dict() | base.state_dict()
    extra_size = network.output_hidden.in_features - base.output_hidden.in_features
    weights["output_hidden.weight"] = torch.nn.functional.pad(
        base.output_hidden.weight, (0, extra_size)
    )
    network.load_state_dict(weights)
    for name, weight in network.named_parameters():
        weight.requires_grad_(name.startswith(("fusion.", "output_hidden.", "output.")))


def _create_network(
    tokens: list[str],
    settings: LasSettings,
    lm: LanguageModel | PathLike | None,
    init: PathLike | None,
) -> LasNetwork:
    if (init is None) == (settings.fusion == "deep"):
        raise LwrnnlmError(
            f"`fusion` is {settings.fusion!r}. Deep fusion, and only it, takes a "
            "decoder as `init`."
        )
    if init is None:
        return LasNetwork(tokens, settings, lm)
    base = load_las(init)
    if base.lm or base.tokens != tuple(tokens):
        raise create_file_error(
            init, None, "give a decoder of these `tokens`, trained with no fusion."
        )
    # The default `hidden_size` selects that of the decoder in `init`.
    if settings.hidden_size not in (base.settings.hidden_size, LasSettings.hidden_size):
        raise create_file_error(
            init,
            None,
            f"this decoder has hidden size {base.settings.hidden_size}, not "
            f"{settings.hidden_size}. Remove `hidden_size`.",
        )
    base_sized = replace(settings, hidden_size=base.settings.hidden_size)
    _initialize_deep_fusion(base, network := LasNetwork(tokens, base_sized, lm))
    return network


def _count_tokens(batches: Sequence[_Batch]) -> int:
    return sum(len(target) for batch in batches for target in batch.targets)


def _train_network(
    network: LasNetwork, train: list[_Batch], valid: list[_Batch]
) -> None:
    settings, best_loss, best_state = network.settings, math.inf, None
    parameters = [tensor for tensor in network.parameters() if tensor.requires_grad]
    optimizer = torch.optim.Adam(parameters, settings.learning_rate)
    update_count, token_count = settings.epochs * len(train), _count_tokens(train)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 1 - step / update_count
    )
    rng = np.random.default_rng(settings.seed)
    for epoch in range(1, settings.epochs + 1):
        network.train()
        total_loss = 0.0
        for index in rng.permutation(len(train)):
            inputs, targets, lm_features = train[index]
            masked = [
                frames * (torch.rand(len(frames), 1) >= settings.masking)
                for frames in inputs
            ]
            loss = -network(masked, targets, lm_features).sum()
            optimizer.zero_grad()
            (loss * len(train) / token_count).backward()
            torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
            optimizer.step()
            schedule.step()
            total_loss += loss.item()
        network.eval()
        with torch.no_grad():
            valid_score = sum(network(*batch).sum().item() for batch in valid)
        train_loss = total_loss / token_count
        valid_loss = -valid_score / _count_tokens(valid)
        network.history.append({"train": train_loss, "valid": valid_loss})
        log.info("Epoch %d: loss %.4f, validation %.4f", epoch, train_loss, valid_loss)
        if valid_loss < best_loss:
            best_loss, best_state = valid_loss, deepcopy(network.state_dict())
    if best_state is None:
        raise LwrnnlmError("Training diverged. Lower `learning_rate`.")
    network.load_state_dict(best_state)


@track_inputs("train", "valid", "tokens", "lm", "init")
def train_las(
    train: PathLike,
    valid: PathLike,
    tokens: PathLike,
    settings: LasSettings | None = None,
    *,
    lm: LanguageModel | PathLike | None = None,
    init: PathLike | None = None,
    encoding: str = "utf-8",
) -> LasNetwork:
    """Trains a listen-attend-spell decoder on the CPU.

    Args:
        train: A directory with ``text`` and a CTC model's ``logprobs.npz``.
        valid: A directory like ``train``, with other speakers.
        tokens: That model's ``tokens.txt``, which lists characters.
        settings: The size, the kind of fusion, and the training settings.
        lm: For deep or cold fusion, an LM of those characters. It does not change.
        init: For deep fusion, a decoder trained with none. Only the gate and the
            output layers are then trained.
        encoding: The encoding of the text files.

    Returns:
        The network, with the weights of its best epoch on ``valid``.
    """
    settings, table = settings or LasSettings(), SymbolTable.from_file(tokens, encoding)
    if table.kind != "char":
        raise create_file_error(
            tokens,
            None,
            f"this table has {table.kind}s, but the decoder spells characters. Give "
            "the tokens of a character model.",
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        network = _create_network(list(table.symbols), settings, lm, init)
        batches = [_load_batches(path, network, encoding) for path in (train, valid)]
        _train_network(network, *batches)
    return network
