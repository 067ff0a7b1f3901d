"""Trains the stand-in's acoustic model, and exports it as icefall would.

One small encoder serves a CTC head and a stateless transducer. The stand-in's
characters are evenly spaced within a unit, so both learn from that fixed alignment.
"""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn

from lwrnnlm_plugin.acoustic.features import compute_fbank
from lwrnnlm_plugin.acoustic.torch_model import find_jit_function
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import atomic_path
from lwrnnlm_plugin.experiments.recipes.tools.csj_sets import MODES, read_manifest
from lwrnnlm_plugin.experiments.recipes.tools.csj_stand_in_onnx import export_onnx

HIDDEN_SIZE = 96
MEL_BIN_COUNT = 80
# The encoder's subsampling factor, and the resulting frame shift in seconds.
STRIDE = 4
FRAME_SHIFT = 0.04
BATCH_SIZE = 16
WINDOW_FRAMES = 40


class Encoder(nn.Module):
    """Two convolutions. The parameters of ``forward`` have icefall's names."""

    mean: Tensor

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.layers = nn.Sequential(
            nn.Conv1d(MEL_BIN_COUNT, HIDDEN_SIZE, 2 * STRIDE, STRIDE, STRIDE // 2),
            nn.ReLU(),
            nn.Conv1d(HIDDEN_SIZE, HIDDEN_SIZE, 3, padding=1),
            nn.ReLU(),
        )

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        # Values below the mean, which include the padding, count as silence.
        x = self.layers((x - self.mean).relu().transpose(1, 2)).transpose(1, 2)
        return x, torch.full_like(x_lens, x.size(1))


class Decoder(nn.Module):
    """The stateless prediction network: the embeddings of the last two tokens."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size, self.context_size = vocab_size, 2
        self.embedding = nn.Embedding(vocab_size, HIDDEN_SIZE // 2)

    def forward(self, y: Tensor, need_pad: bool = False) -> Tensor:
        return self.embedding(y).flatten(1)[:, None]


class Joiner(nn.Module):
    """The transducer's joint network."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.encoder_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.decoder_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.output_linear = nn.Linear(HIDDEN_SIZE, vocab_size)

    def forward(
        self, encoder_out: Tensor, decoder_out: Tensor, project_input: bool = True
    ) -> Tensor:
        if project_input:
            encoder_out = self.encoder_proj(encoder_out)
            decoder_out = self.decoder_proj(decoder_out)
        return self.output_linear(torch.tanh(encoder_out + decoder_out))


class Model(nn.Module):
    """A transducer with a CTC head, under the attribute names of icefall's model."""

    def __init__(self, vocab_size: int, mean: Tensor) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(mean), Decoder(vocab_size)
        self.joiner = Joiner(vocab_size)
        self.ctc_output = nn.Linear(HIDDEN_SIZE, vocab_size)


def compute_frame_labels(
    units: list[Any], frame_count: int, tokens: list[str], mode: str
) -> np.ndarray:
    """Returns each frame's CTC label, its transducer label, and the decoder context."""
    token_ids = {token: i for i, token in enumerate(tokens)}
    labels = np.zeros((frame_count, 4), int)
    end = 0.0
    for unit in sorted(units, key=lambda unit: unit.start):
        if unit.start - end > 1:
            labels[int(unit.start / FRAME_SHIFT) - 1 :, 2:] = 0
        frames_per_character = unit.duration / len(unit.text) / FRAME_SHIFT
        end = unit.end
        for i, tags in enumerate(unit.custom["disfluent_tag"].split(",")):
            if MODES[mode].keys().isdisjoint(tags.split("/")):
                label = token_ids.get(unit.text[i], token_ids["<unk>"])
                center_frame = (
                    unit.start / FRAME_SHIFT + (i + 0.5) * frames_per_character
                )
                labels[round(center_frame) - 1 : round(center_frame) + 1, 0] = label
                labels[int(center_frame), 1] = label
                labels[int(center_frame) + 1 :, 2:] = (
                    labels[int(center_frame), 3],
                    label,
                )
    return labels


def train_model(features: Tensor, labels: Tensor, vocab_size: int, steps: int) -> Model:
    """Trains both heads for ``steps`` updates, on random windows of the frames."""
    torch.manual_seed(0)
    model = Model(vocab_size, features.mean(0))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        starts = torch.randint(len(labels) - WINDOW_FRAMES, (BATCH_SIZE, 1))
        targets = labels[starts + torch.arange(WINDOW_FRAMES)].flatten(0, 1)
        batch_features = features[
            STRIDE * starts + torch.arange(STRIDE * WINDOW_FRAMES)
        ]
        encoded = model.encoder(batch_features, starts)[0].flatten(0, 1)
        # Random contexts keep the decoder from memorizing the few patterns. The
        # frame after a token keeps its context, which shows that the token was emitted.
        contexts = targets[:, 2:]
        is_randomized = (torch.rand(contexts.shape) < 0.6) & (
            targets[:, 1:2].roll(1, 0) == 0
        )
        contexts = contexts.where(
            ~is_randomized, torch.randint_like(contexts, vocab_size)
        )
        logits = model.joiner(encoded, model.decoder(contexts)[:, 0])
        loss = nn.functional.cross_entropy(logits, targets[:, 1])
        loss += nn.functional.cross_entropy(model.ctc_output(encoded), targets[:, 0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


@click.command()
@click.argument("manifests", type=click.Path(path_type=Path))
@click.option("--mode", type=click.Choice(list(MODES)), default="disfluent")
@click.option("--steps", type=click.IntRange(min=10), required=True)
@click.option(
    "--model-format", type=click.Choice(["onnx", "torchscript"]), default="onnx"
)
@click.option("--out", required=True)
def main(manifests: Path, mode: str, steps: int, model_format: str, out: str) -> None:
    script = find_jit_function("script", "_script")
    if model_format == "torchscript" and not script:
        raise LwrnnlmError(
            f"torch {torch.__version__} cannot write TorchScript. Use "
            "--stand-in-format onnx."
        )
    torch.set_num_threads(1)
    recordings: list[Any] = []
    units = defaultdict(list)
    for part in ("core", "noncore"):
        recordings += read_manifest(manifests / f"csj_recordings_{part}.jsonl.gz")
        for unit in read_manifest(manifests / f"csj_supervisions_{part}.jsonl.gz"):
            units[unit.recording_id].append(unit)
    characters = {
        character for talk in units.values() for unit in talk for character in unit.text
    }
    tokens = ["<blk>", *sorted(characters - {"×"}), "<unk>", "<sos/eos>"]
    features, labels = [], []
    for recording in sorted(recordings, key=lambda recording: recording.id):
        fbank = compute_fbank(recording.to_cut(), recording.sampling_rate)
        labels.append(
            compute_frame_labels(
                units[recording.id], len(fbank) // STRIDE, tokens, mode
            )
        )
        features.append(fbank[: STRIDE * len(labels[-1])])
    model = train_model(
        torch.from_numpy(np.concatenate(features)),
        torch.from_numpy(np.concatenate(labels)),
        len(tokens),
        steps,
    )
    with atomic_path(out) as directory:
        directory.mkdir()
        if model_format == "onnx":
            state = {
                name: tensor.numpy() for name, tensor in model.state_dict().items()
            }
            export_onnx(state, STRIDE, directory)
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                script(model).save(str(directory / "cpu_jit.pt"))
        table = "\n".join(f"{token}\t{i}" for i, token in enumerate(tokens))
        (directory / "tokens.txt").write_text(table, "utf-8")
