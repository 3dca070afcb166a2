/* The table of options as text for people. */
#pragma once

#include "options/options.h"

/* Whether --help or -h is among a command's arguments. */
bool options_ask_for_help(int count, const char *const *arguments);

/* The flags of one command, by topic, each topic after an empty line. The caller writes the usage and examples. */
void options_write_help(FILE *stream, Command command);

/* The Markdown reference page of all flags. */
void options_write_reference(FILE *stream);

/* Every flag of a training run as a Markdown table: honoured, refused or ignored. */
void options_write_megatron_table(FILE *stream);
