/* Turns one piece of a file into tokens. This is where the kinds of JSON record are defined. */
#pragma once

#include "data/pieces.h"
#include "data/records.h"

/* What records are read for. */
typedef struct Encoding {
    Vocabulary vocabulary;
    StringList keys; /* of the texts of a JSON line; each gives a document */
    bool keys_only;  /* other kinds of record are not looked for */
    bool specials;   /* a text gets what the tokenizer puts around it, such as a BOS */
    bool end_texts;  /* a text gets the end token, if there is one */
    bool prompts;    /* as in records_open */
    bool chat;       /* a text is a message of the user's, and gets the chat template */
    int threads;
    int64_t parts, part; /* with `parts` above 1, only the records whose number leaves `part` when divided by it */
} Encoding;

/* Leaves `end_texts`, `prompts` and `chat` off. */
Encoding encoding_from_options(const Options *options, Vocabulary vocabulary);

/* The keys that are passed over, with a warning, when they have another form than the one that is read. */
typedef enum IgnoredKey {
    IGNORED_LABELS,
    IGNORED_ATTENTION_MASK,
    IGNORED_COMPLETION_MASK,
    IGNORED_ASSISTANT_MASKS,
    IGNORED_SYSTEM,
    IGNORED_KEYS,
} IgnoredKey;

/* Some tokens of a document. A document is one sequence, unless its text is a JSON list of strings. */
typedef struct Fragment {
    int32_t *ids;
    uint8_t *loss_mask; /* NULL: all are learnt. A fragment with a mask is a whole document. */
    int32_t *routes;    /* optional, and likewise: [length, route width] */
    int64_t length;
    int64_t file, line; /* line 0: the document is a text file */
    int64_t key;        /* its index in Encoding.keys */
    bool ends_sequence, ends_document;
    bool ignored[IGNORED_KEYS]; /* of its record */
} Fragment;

typedef LIST(Fragment) FragmentList;

/* Fills an empty list from `arena`. Threads may call it at once. An error's message lacks the place. */
bool encode_piece(const Encoding *encoding, Arena *arena, const Piece *piece, FragmentList *fragments, Error *err);

/* Whether it has a key that older caches were made without: a mask of transformers or TRL, or a "system" that is no
 * string. */
bool piece_has_revised_key(const Piece *piece);

/* "file:line", or the file alone for line 0. */
const char *place_of(Arena *arena, const char *path, int64_t line);
