"""Writes src/text/unicode_table.inc: what the installed `tokenizers` package takes each code point to be.

Its regular expressions, its Digits, its added tokens and its normalizers each know another version of Unicode, so the
table records what they are seen to do. The columns are those of src/text/unicode.h.
"""

from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

CATEGORY_NAMES = "CnCcCfCoLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZp"
SPACE, NUMERIC, WORD, NORMALIZED, NFC_UNSTABLE, NFKC_UNSTABLE = (1 << bit for bit in range(5, 11))
LAST_MARK = "\u0345"  # has the highest combining class, so any other mark moves before it
RANGES_A_LINE = 6


def matching(pattern: str, text: str) -> set[str]:
    pieces = pre_tokenizers.Split(Regex(pattern + "+"), "removed", invert=True).pre_tokenize_str(text)
    return {c for piece, _ in pieces for c in piece}


def numeric(characters: list[str]) -> set[str]:
    digits = pre_tokenizers.Digits(individual_digits=True)
    return {c for c in characters if len(digits.pre_tokenize_str("a" + c)) == 2}


def in_words(characters: list[str]) -> set[str]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_tokens([AddedToken("<>", single_word=True, normalized=False)])
    return {c for c in characters if not tokenizer.encode("<>" + c).ids}


def normalization_flags(characters: list[str]) -> dict[int, set[str]]:
    nfd, nfc, nfkc = (form().normalize_str for form in (normalizers.NFD, normalizers.NFC, normalizers.NFKC))
    decomposed = {c: parts for c in characters if (parts := nfd(c)) != c}
    marks = {c for c in characters if nfd(LAST_MARK + c)[0] != LAST_MARK} | {LAST_MARK}
    followers = marks | {c for parts in decomposed.values() for c in parts[1:]}
    unstable = followers | {c for c, parts in decomposed.items() if parts[0] in followers or nfc(c) != c}
    compatible = unstable | {c for c in characters if nfkc(c) != c}
    known = compatible | set(decomposed) | {parts[0] for parts in decomposed.values()}
    return {NORMALIZED: known, NFC_UNSTABLE: unstable, NFKC_UNSTABLE: compatible}


def main() -> None:
    characters = [chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000]
    text = "".join(characters)
    sets = {i // 2: matching(rf"\p{{{CATEGORY_NAMES[i : i + 2]}}}", text) for i in range(2, len(CATEGORY_NAMES), 2)}
    sets |= {SPACE: matching(r"\s", text), NUMERIC: numeric(characters), WORD: in_words(characters)}
    sets |= normalization_flags(characters)
    properties = [0] * 0x110000
    for value, members in sets.items():
        for c in members:
            properties[ord(c)] |= value

    ranges = [f"{{0x{c:05x}, 0x{p:03x}}}," for c, p in enumerate(properties) if c == 0 or p != properties[c - 1]]
    lines = [f"/* Written by scripts/make_unicode_table.py from tokenizers {tokenizers.__version__}. */"]
    lines += [" ".join(ranges[i : i + RANGES_A_LINE]) for i in range(0, len(ranges), RANGES_A_LINE)]
    (Path(__file__).parents[1] / "src/text/unicode_table.inc").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
