"""Token tables of several toolkits, each with utterances that have one transcript."""

import json
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np
from acoustic_helpers import save_onnx
from graph_helpers import write_table

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
ENGLISH = ["the cat sat", "a dog ran"]


class TokenCase(NamedTuple):
    """`utterances` maps each transcript to its space-separated tokens."""

    tokens: list[str]
    blank: str
    utterances: dict[str, str]
    file_format: str = "table"

    def write_tokens(self, directory):
        path = directory / "tokens.txt"
        if self.file_format == "json":
            path = directory / "vocab.json"
            path.write_text(json.dumps({x: i for i, x in enumerate(self.tokens)}))
        elif self.file_format == "list":
            path.write_text("\n".join(self.tokens), "utf-8")
        else:
            write_table(path, self.tokens)
        return path

    def get_ids(self, tokens):
        names = ["<space>" if token == " " else token for token in self.tokens]
        return [names.index(token) for token in tokens.split()]

    def create_log_probs(self, tokens, repeat_count=2):
        """Returns frames in which each token, and then the blank, is certain."""
        blank_id = self.tokens.index(self.blank)
        frames = [blank_id]
        for token_id in self.get_ids(tokens):
            frames += [token_id] * repeat_count + [blank_id]
        logits = 20 * np.eye(len(self.tokens), dtype=np.float32)[frames]
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def save_constant_encoder(path, frames):
    """Writes a non-streaming ONNX encoder that outputs `frames` for any audio."""
    graph = f"""(float[N, T, 80] x, int64[N] x_lens)
        => (float[N, U, {frames.shape[1]}] encoder_out, int64[N] encoder_out_lens) {{
        encoder_out = Identity(frames)
        encoder_out_lens = Identity(length)
    }}"""
    weights = {"frames": frames[None], "length": np.array([len(frames)])}
    return save_onnx(path, graph, {"model_type": "zipformer2"}, **weights)


def tokenize_characters(sentences, boundary, has_last_boundary=True):
    tokenized = (f" {boundary} ".join(map(" ".join, x.split())) for x in sentences)
    suffix = f" {boundary}" * has_last_boundary
    return {x: tokens + suffix for x, tokens in zip(sentences, tokenized, strict=True)}


CASES = {
    "byte-fallback": TokenCase(
        ["<blk>", "<sos/eos>", "<unk>", *BYTE_TOKENS, "▁", *ascii_lowercase],
        "<blk>",
        {
            "the café": "▁ t h e ▁ c a f <0xC3> <0xA9>",
            "a señor": "▁ a ▁ s e <0xC3> <0xB1> o r",
        },
    ),
    "chinese-bytes": TokenCase(
        ["<blk>", "<sos/eos>", "<unk>", *BYTE_TOKENS, "▁", "▁我", "▁爱", "猫"],
        "<blk>",
        {"我 爱 猫": "▁我 ▁爱 ▁ 猫", "我 爱 狗": "▁我 ▁爱 ▁ <0xE7> <0x8B> <0x97>"},
    ),
    "bracketed-tokens": TokenCase(
        ["[PAD]", "|", *ascii_lowercase, "[UNK]"],
        "[PAD]",
        tokenize_characters(ENGLISH, "|"),
    ),
    "blank-last": TokenCase(
        ["|", *ascii_lowercase, "<blk>"], "<blk>", tokenize_characters(ENGLISH, "|")
    ),
    "vocab-json": TokenCase(
        [*ascii_lowercase, "|", "[UNK]", "[PAD]"],
        "[PAD]",
        tokenize_characters(ENGLISH, "|"),
        "json",
    ),
    "nemo-space": TokenCase(
        [" ", *ascii_lowercase, "<blk>"],
        "<blk>",
        tokenize_characters(ENGLISH, "<space>", has_last_boundary=False),
    ),
    "nemo-wordpiece": TokenCase(
        ["[UNK]", "the", "a", "c", "s", "##at", "##s", "<blk>"],
        "<blk>",
        {"the cat sat": "the c ##at s ##at", "a cats": "a c ##at ##s"},
    ),
    "espnet": TokenCase(
        ["<blank>", "<unk>", "<space>", *ascii_lowercase, "<sos/eos>"],
        "<blank>",
        tokenize_characters(ENGLISH, "<space>", has_last_boundary=False),
        "list",
    ),
    "japanese": TokenCase(
        ["<blk>", *"今日は晴れです猫が好き", "<unk>", "<sos/eos>"],
        "<blk>",
        {"今日 は 晴れ です": "今 日 は 晴 れ で す", "猫 が 好き": "猫 が 好 き"},
    ),
}
