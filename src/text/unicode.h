/* What Hugging Face's tokenizers package takes each code point to be. Ids depend on it, so it comes from a table of
 * ours and not from whichever version of Unicode this machine's libraries know. */
#pragma once

#include "base/common.h"

enum { CODE_POINTS = 0x110000 };

/* Two letters a general category, in the order of their numbers. */
#define UNICODE_CATEGORY_NAMES "CnCcCfCoLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZp"

typedef enum UnicodeProperty {
    UNICODE_CATEGORY = 0x1f, /* a mask */
    UNICODE_SPACE = 1 << 5,
    UNICODE_NUMERIC = 1 << 6,       /* for the Digits pre-tokenizer */
    UNICODE_WORD = 1 << 7,          /* for added tokens that must be a single word */
    UNICODE_NORMALIZED = 1 << 8,    /* it can take part in normalization, which there knows Unicode 9 */
    UNICODE_NFC_UNSTABLE = 1 << 9,  /* NFC may change it, move it or join it to what precedes it */
    UNICODE_NFKC_UNSTABLE = 1 << 10 /* the same for NFKC */
} UnicodeProperty;

/* It ends where the next one starts. */
typedef struct UnicodeRange {
    int32_t first;
    uint16_t properties;
} UnicodeRange;

/* The last range is empty, and starts at CODE_POINTS. */
extern const UnicodeRange unicode_ranges[];

const UnicodeRange *unicode_range_of(int32_t code_point);

static inline bool unicode_has(int32_t code_point, UnicodeProperty property) {
    return unicode_range_of(code_point)->properties & property;
}
