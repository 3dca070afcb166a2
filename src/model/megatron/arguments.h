/* Megatron saves every flag of a run in a Namespace, under the flag's name with underscores, but for a few. */
#pragma once

#include "formats/pickle.h"
#include "formats/safetensors.h"
#include "options/options.h"

/* Where braid adds, to the arguments that it writes, a dict of the options that Megatron has no flag for. */
#define OWN_OPTIONS_ARGUMENT "braid_options"

/* The model that the arguments describe. `names` are the checkpoint's weights, and `vocabulary` the rows of their
 * embedding, or 0. An argument that makes it a model which braid cannot compute is refused. */
Options *options_of_args(Arena *arena, const Pickle *args, const TensorSet *names, int64_t vocabulary, Error *err);

/* Sets one option from the argument of the same name, if there is one. */
bool option_from_args(Arena *arena, Options *options, const char *name, const Pickle *args, Error *err);

/* "num_layers" for "num-layers". */
char *argument_name(Arena *arena, const char *flag);
