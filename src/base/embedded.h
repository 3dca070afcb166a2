/* The scripts and pages under src/ that the build puts into the binary, so that it needs no file beside it. */
#pragma once

/* The text of a file, by its path from src/, such as "text/chat.py". */
const char *embedded_text(const char *path);

/* cmake/embed.cmake defines the list, which ends with a zeroed entry. */
typedef struct EmbeddedFile {
    const char *path, *text;
} EmbeddedFile;

extern const EmbeddedFile embedded_files[];
