"""The stand-in's text: model-written patterns, filled in at random and tagged."""

import zlib
from random import Random
from typing import NamedTuple

# Words are CSJ's short units. A slot's entry may be several words, joined by "+".
SLOTS = {
    "時": ["朝", "昼", "夜", "今朝", "春", "夏", "秋", "冬"],
    "所": ["町", "駅", "山", "海", "川", "家", "村", "森", "島"],
    "獣": ["猫", "犬", "鳥", "馬", "牛", "熊"],
    "食": ["魚", "肉", "米", "飴", "卵", "パン", "うどん"],
    "物": ["本", "紙", "箸", "花", "飴", "傘", "靴", "ノート"],
    "数": ["二", "三", "五", "八", "十", "二十", "二十+五", "三十+八"],
    "分野": ["音声", "言語", "会話", "音声+言語", "文字"],
    "項目": ["実験", "研究", "問題", "方法", "結果", "モデル"],
    "頭": ["", "", "", "そして", "また", "それ+で", "でも"],
    "尾": ["", "", "", "ね", "よ", "けれど+も", "から"],
}
TALK_PATTERNS = (
    "{時} は {所} で {獣} を 見 まし た",
    "{時} に {所} で {食} を 食べ まし た",
    "{所} の 店 で {物} を {数} 個 買い まし た",
    "{時} の {所} は 雨 が 降る でしょ う",
    "{所} の 橋 を 渡っ て {所} へ 行き ましょ う",
    "{時} は 箸 で {食} を 食べ ます",
    "{所} の 花 は {時} に 咲き ます",
    "{所} の {獣} の 鼻 は 大きい と 思い ます",
    "{時} に {所} で 髪 を 切り まし た",
    "紙 に {分野} の {項目} を 書き ます",
    "{分野} の {項目} に つい て 話し ます",
    "この {項目} で は {数} 個 の {分野} を 使い まし た",
    "{分野} の {項目} は ＣＤ に あり ます",
)
SHOP_PATTERNS = (
    "はい、{物}は{所}の店にあります。",
    "{食}を3個ですね？{時}に買いましょう！",
    "{所}へは、橋を渡って行きます。",
    "{時}の{食}は25個でしょうか。",
    "すみません、{物}はありますか？",
)
FILLERS = ("えー", "えーと", "あのー", "まー")
DIGITS = {"二": "２", "三": "３", "五": "５", "八": "８", "十": "１０", "二十": "２０"}
DIGITS |= {"二十+五": "２５", "三十+八": "３８"}
# These sound alike, so that only their context tells them apart.
HOMOPHONES = {"飴": "雨", "箸": "橋", "鼻": "花", "髪": "紙", "を": "お", "へ": "え"}


class Word(NamedTuple):
    """A word in the SDB file's orthography, with its tags, and as it is spoken."""

    orthography: str
    spoken: str


def _split_entry(entry: str) -> list[Word]:
    parts = entry.split("+")
    if entry == "ＣＤ":
        return [Word("(A シーディー;ＣＤ)", entry)]
    orthographies = (
        f"(A {entry};{DIGITS[entry]})".split("+") if entry in DIGITS else parts
    )
    return list(map(Word, orthographies, parts)) if entry else []


def _fill_pattern(rng: Random, pattern: str) -> list[str]:
    return [
        rng.choice(SLOTS[item[1:-1]]) if item[0] == "{" else item
        for item in pattern.split()
    ]


def generate_talk_sentence(rng: Random, is_held_out: bool) -> list[Word]:
    """Returns a sentence with disfluencies, from the held-out or training split."""
    while True:
        entries = _fill_pattern(rng, rng.choice(TALK_PATTERNS))
        if (zlib.crc32("".join(entries).encode()) % 4 == 0) == is_held_out:
            break
    words = []
    for entry in [rng.choice(SLOTS["頭"]), *entries, rng.choice(SLOTS["尾"])]:
        draw, entry_words = rng.random(), _split_entry(entry)
        if draw < 0.05:
            filler = rng.choice(FILLERS)
            words.append(Word(f"(F {filler})", filler))
        elif draw < 0.1 and len(entry) > 1:
            words.append(Word(f"(D {entry[0]})", entry[0]))
        elif draw < 0.14 and entry_words == [(entry, entry)]:
            tags = ("(? {})", "(? {},え)", "(笑 {})", "(K え;{})", "{}<H>")
            entry_words = [Word(rng.choice(tags).format(entry), entry)]
        words += entry_words
    return words


def generate_shop_sentence(rng: Random) -> str:
    """Returns a sentence of another domain, unsegmented and punctuated."""
    slot_values = {name: rng.choice(entries) for name, entries in SLOTS.items()}
    return rng.choice(SHOP_PATTERNS).format_map(slot_values)
