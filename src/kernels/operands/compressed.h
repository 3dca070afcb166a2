/* Operands of DeepSeek-V4's attention, which sees a window of tokens and entries that each stand for several.
 * The backward passes take no document with a past. kernels/series.h has the index arithmetic. */
#pragma once

#include "kernels/borders.h"
#include "kernels/operands/dense.h"

/* A vector for every `ratio` tokens of each document: its tokens themselves, or its compressed entries. Item i is
 * closed by the token at place (i + 1) * ratio - 1 of the document, and that token and later ones may see it.
 * If that is token t of the batch, the item is row t / spacing of `rows`; some rows then hold no item. The spacing is
 * the ratio, or 1, which it must be if a document has a past.
 * An item closed in an earlier batch is row slot * cached + i % cached of `cache`: a ring of the latest. */
typedef struct Series {
    int ratio, spacing;
    Matrix rows; /* [ceil(tokens / spacing), the vector's size] */
    Matrix cache;
    int cached;
} Series;

/* Puts the batch's items into the rings of their documents' slots. It follows the kernels that read the series. */
typedef struct SeriesStore {
    Borders borders;
    Series series;
} SeriesStore;

/* A token of x is [values | gates], each of `windows` (1 or 2) runs as wide as an entry. For each channel,
 *     entry w = sum of value * softmax(gate + bias[place % ratio])
 * over the last run of tokens [w * ratio, (w + 1) * ratio) and, with 2 windows and w > 0, the first run of the `ratio`
 * tokens before them. An entry's position is that of the token which closes it, less ratio - 1, and at least 0.
 * Rows without an entry get zeros, and position 0. */
typedef struct Compress {
    Borders borders;
    int windows;
    int64_t size;             /* of an entry */
    const float *bias;        /* [ratio, windows * size] */
    const int32_t *positions; /* [tokens]; the backward pass reads no positions */
    Series x;                 /* of tokens; its ring holds windows * ratio */
    Series entries;           /* only its rows are written */
    int32_t *entry_positions; /* [the rows of `entries`] */
    Matrix d_entries, dx;
    float *d_bias;
} Compress;

/* Of the entries w that a token may see, chooses the `count` with the largest
 *     sum over heads i of weights[t, i] * max(q[t, i] . keys[w], 0)
 * where the earlier entry wins a tie. They are listed in ascending order; if there are fewer, zeros follow them. */
typedef struct SelectEntries {
    Borders borders;
    int count;
    Matrix q, weights;
    Series keys;
    int32_t *chosen; /* [tokens, count] */
} SelectEntries;

/* Attention in which one vector is both key and value, for all heads. A query's keys are the last `window` tokens, its
 * own included, and the entries that it may see: all of them, or those chosen. With s_j = scale * q . key_j,
 *     log_sum = log(sum of exp(s_j) + exp(sink));    o = sum of exp(s_j - log_sum) key_j
 * Dropout acts on those weights, at the column 2 * place for a token and 2 * w + 1 for an entry. */
typedef struct SparseAttention {
    Borders borders;
    int heads, head_dim, window;
    float scale;
    const float *sinks; /* [heads] */
    DropoutSite dropout;
    Matrix q;
    Series tokens;         /* its ring holds `window` */
    Series entries;        /* optional */
    const int32_t *chosen; /* optional: SelectEntries' */
    int chosen_count;
    Matrix o;       /* kept */
    float *log_sum; /* kept; [tokens, heads] */

    Matrix d_o, dq, d_tokens, d_entries;
    float *d_sinks;
} SparseAttention;
