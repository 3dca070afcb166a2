"""Writes a small tokenizer.json of each style, and in expected.json the ids that `tokenizers` gives with each."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3 = LLAMA3.replace("{1,3}", "")
QWEN3_5 = QWEN3.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMOTRON = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
MARK = "\u2581"

TEXTS = {
    "nothing": "",
    "prose": "The cat isn't there; they'LL see the other cats in 12345 years, it'\u017f said.",
    "code": "if (getHTTPName(x)) {\r\n\treturn a[10]/2;  \n\n  }/\n",
    "spaces": "  a   b\u00a0\u180e c \u180ed\u3000\u0085\x1c e  ",
    "dashes": "-a--b---the-cat--",
    "scripts": "\u4e2d\u6587\u3067\u3059 \u0645\u0631\u062d\u0628\u0627 \u0663\u00b2\u2167 \U0001f469\u200d\U0001f4bb",
    "normal forms": "e\u0301 a\u0307\u0323 \u212b \ufb01 \u1100\u1161\u11a8 \uac00\u11a7 \u0958",
    "newer than the normalizers": "a\u1df6\u0334 \U00011935\U00011930 \u32ff",
    "newer than PCRE2": "a\U00031350a a\U00010d4aa 1\U00011f501 a\U00011de0a",
    "control bytes": "a\x00b\x04\x06 the\x13\x1d cat\x7f",
    "added tokens": "<s>a</s></s> b <pad<s>> c  <left>  d <right>   \te cat, cats _cat caf\u00e9 cafe\u0301 x",
}


def byte_level(*steps: pre.PreTokenizer, regex: bool = False, space: bool = False) -> pre.PreTokenizer:
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=space, use_regex=regex)])


def splits(*patterns: str) -> pre.PreTokenizer:
    return byte_level(*(pre.Split(Regex(pattern), "isolated") for pattern in patterns))


def template(single: str) -> processors.PostProcessor:
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 0), ("</s>", 1)])


def train(corpus: list[str], size: int, cuts: pre.PreTokenizer, alphabet: list[str]) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cuts
    special = ["<s>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, max_token_length=8, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def without(trained: dict[str, Any], letters: str) -> dict[str, Any]:
    tokens = [token for token in trained["vocab"] if not set(token) & set(letters)]
    merges = [pair for pair in trained["merges"] if not set("".join(pair)) & set(letters)]
    return {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}


def with_tokens(trained: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    return trained | {"vocab": {token: i for i, token in enumerate(dict.fromkeys([*trained["vocab"], *tokens]))}}


def assemble(model: dict[str, Any], cuts: pre.PreTokenizer | None, **parts: object) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(**model))
    for name, part in ({"pre_tokenizer": cuts, "decoder": decoders.ByteLevel()} | parts).items():
        setattr(tokenizer, name, part)
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    return tokenizer


def byte_level_styles(corpus: list[str], size: int) -> dict[str, Tokenizer]:
    # Trained on uncut text, its merges cross every kind of border, so that a wrong cut shows in the ids.
    model = train(corpus, size, byte_level(), pre.ByteLevel.alphabet())
    whole_words = with_tokens(model, ["\u0120years", "return"]) | {"ignore_merges": True}
    bos = processors.Sequence([processors.ByteLevel(), template("<s> $A")])
    lacking = without(model, "\u0104\u0106\u0113\u011d\u00f1")
    added = assemble(model, byte_level(regex=True, space=True), normalizer=normalizers.Sequence([normalizers.NFKC()]))
    added.post_processor = template("<s> <s> $A </s>")
    added.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True, normalized=False)])
    added.add_tokens([AddedToken("cat", single_word=True), AddedToken("cafe\u0301"), AddedToken("</s></s>")])
    added.add_tokens([AddedToken("<pad<s>", normalized=False), AddedToken("\t", normalized=False)])
    styles = {
        "gpt2": assemble(model, pre.ByteLevel(add_prefix_space=False), post_processor=processors.ByteLevel()),
        "smollm2": assemble(lacking, byte_level(pre.Digits(individual_digits=True), regex=True)),
        "unknown": assemble(lacking | {"unk_token": "<unk>"}, byte_level(pre.Digits(), space=True)),
        "llama3": assemble(whole_words, splits(LLAMA3), post_processor=bos),
        "qwen3": assemble(model, splits(QWEN3), normalizer=normalizers.NFC()),
        "qwen3_5": assemble(model, splits(QWEN3_5), normalizer=normalizers.NFC()),
        "nemotron": assemble(whole_words, splits(NEMOTRON)),
        "deepseek_v3": assemble(model, splits(*DEEPSEEK_V3), normalizer=normalizers.Sequence([])),
        "added": added,
    }
    for behavior in BEHAVIORS:
        steps = pre.Split("-", behavior), pre.Split(Regex(r"[^\s\d]{1,4}|\s$"), behavior, invert=True)
        styles[behavior] = assemble(model, byte_level(*steps))
    return styles


def sentencepiece_styles(corpus: list[str], size: int) -> dict[str, Tokenizer]:
    latin = [text.encode("ascii", "ignore").decode() for text in corpus]
    unknown = {"unk_token": "<unk>", "fuse_unk": True}
    words = with_tokens(train(latin, size // 2, pre.Metaspace(), []), [f"<0x{byte:02X}>" for byte in range(256)])
    words |= unknown | {"byte_fallback": True}
    phrases = train(latin, size // 2, pre.Metaspace(split=False), []) | unknown
    spaces = normalizers.Sequence([normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)])
    decoder = decoders.Sequence([decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()])
    first = pre.Metaspace(prepend_scheme="first", split=False)
    return {
        "llama2": assemble(words, None, normalizer=spaces, decoder=decoder, post_processor=template("<s> $A")),
        "mistral": assemble(words, first, decoder=decoder),
        "phrases": assemble(phrases, first, decoder=decoders.Metaspace()),
        "metaspace": assemble(phrases, pre.Metaspace(), decoder=decoders.Metaspace()),
    }


def make_styles(corpus: list[str], size: int) -> dict[str, Tokenizer]:
    return byte_level_styles(corpus, size) | sentencepiece_styles(corpus, size)


def main() -> None:
    folder = Path(__file__).parent
    expected = {}
    for style, tokenizer in make_styles(list(TEXTS.values()), 480).items():
        file = json.loads(tokenizer.to_str())
        if style == "gpt2":  # the older spelling
            file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
        text = json.dumps(file, ensure_ascii=False, separators=(",", ":"))
        (folder / f"{style}.json").write_text(text + "\n", encoding="utf-8")
        loaded = Tokenizer.from_str(text)
        ids = {name: loaded.encode(text).ids for name, text in TEXTS.items()}
        expected[style] = {"size": loaded.get_vocab_size(), "ids": ids}
    (folder / "expected.json").write_text(json.dumps({"texts": TEXTS, "styles": expected}) + "\n")


if __name__ == "__main__":
    main()
