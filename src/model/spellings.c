#include "model/spellings.h"

#include <stdlib.h>

#include "layers/layer.h"
#include "model/names.h"

enum { WHOLE = -1, MAX_DIGITS = 6 };

typedef struct Reader {
    Arena *arena;
    const ParamStore *store;
    bool in_blocks; /* a GPT model: decoder.layers.i has an attention and an MLP, which are layers 2i and 2i + 1 */
    Json *filled;   /* a parameter's name -> how many of its elements have a tensor */
    Json *taken;    /* the parts that have one */
} Reader;

/* What a tensor holds of a parameter. */
typedef struct Part {
    Param *param;        /* NULL: nothing */
    int expert;          /* or WHOLE */
    const char *section; /* NULL: all */
} Part;

/* What follows `prefix` in `name`; NULL if it does not start so. */
static const char *after(const char *name, const char *prefix) {
    return name && text_starts_with(name, prefix) ? name + strlen(prefix) : NULL;
}

/* What follows "NUMBER." at the start of `name`; NULL if it does not start so. */
static const char *after_number(const char *name, int *number) {
    const size_t digits = name ? strspn(name, "0123456789") : 0;
    if (digits == 0 || digits > MAX_DIGITS || name[digits] != '.') return NULL;
    *number = (int)strtol(name, NULL, 10);
    return name + digits + 1;
}

static Param *find_in(const Reader *reader, const char *scope, const char *start, const char *rest) {
    return rest ? params_find(reader->store, arena_printf(reader->arena, "%s%s%s", scope, start, rest)) : NULL;
}

/* A layer's norm stands apart or inside the product that follows it, whichever its kind does in braid. */
static Param *find_norm(const Reader *reader, const char *scope, const char *name) {
    static const char *const spellings[] = {"input_layernorm.", "norm.", "pre_mlp_layernorm.",
                                            "mlp.linear_fc1.layer_norm_"};
    Param *param = NULL;
    for (size_t i = 0; i < COUNT(spellings); i++) {
        for (const LayerKind *const *kind = layer_kinds; *kind && !param; kind++) {
            param = find_in(reader, scope, (*kind)->norm_prefix, after(name, spellings[i]));
        }
    }
    return param;
}

static Param *find_whole(const Reader *reader, const char *scope, const char *name) {
    static const struct {
        const char *stored, *own;
    } spellings[] = {
        {"", ""},
        {"decoder.final_layernorm.", "decoder.final_norm."},
        {"mixer.conv1d_", "mixer.conv1d."},
        {"mlp.experts.experts.", "mlp.experts."},
        {"self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"},
        {"self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"},
    };
    for (size_t i = 0; i < COUNT(spellings); i++) {
        Param *param = find_in(reader, scope, spellings[i].own, after(name, spellings[i].stored));
        if (param) return param;
    }
    return find_norm(reader, scope, name);
}

/* mlp.experts.local_experts.X.linear_fc1.weight, the same with "experts.X", or mlp.experts.linear_fc1.weightX */
static Part find_expert(const Reader *reader, const char *scope, const char *name) {
    Part part = {0};
    const char *rest = after_number(after(name, "mlp.experts.local_experts."), &part.expert);
    if (!rest) rest = after_number(after(name, "mlp.experts.experts."), &part.expert);
    size_t stem = strlen(name);
    while (stem > 0 && strchr("0123456789", name[stem - 1])) stem--;
    if (rest) {
        part.param = find_in(reader, scope, "mlp.experts.", rest);
    } else if (name[stem] && strlen(name + stem) <= MAX_DIGITS) {
        part.expert = (int)strtol(name + stem, NULL, 10);
        part.param = find_in(reader, scope, "", arena_strndup(reader->arena, name, stem));
    }
    return part.param && part.expert < part.param->spec.stacked ? part : (Part){0};
}

/* mixer.in_proj.weight.z */
static Part find_section(const Reader *reader, const char *scope, const char *name) {
    const char *dot = strrchr(name, '.');
    Param *param = dot ? find_whole(reader, scope, arena_strndup(reader->arena, name, (size_t)(dot - name))) : NULL;
    for (int i = 0; param && i < param->spec.rows.count; i++) {
        const Section *section = &param->spec.rows.items[i];
        if (section->size > 0 && strcmp(section->name, dot + 1) == 0) return (Part){param, WHOLE, section->name};
    }
    return (Part){0};
}

static Part find_part(const Reader *reader, const char *scope, const char *name) {
    Part part = {find_whole(reader, scope, name), WHOLE};
    if (!part.param) part = find_expert(reader, scope, name);
    return part.param ? part : find_section(reader, scope, name);
}

/* Of the two layers in a GPT model's block, the one that has this tensor. */
static int half_of(const char *name) {
    return text_starts_with(name, "mlp.") || text_starts_with(name, "pre_mlp_layernorm.");
}

static Part find_in_decoder(const Reader *reader, int number, const char *name) {
    const int layer = reader->in_blocks ? 2 * number + half_of(name) : number;
    return find_part(reader, arena_printf(reader->arena, DECODER_PREFIX "%d.", layer), name);
}

/* The inner module of an MTP depth has had two names. In a GPT model it is one block, with no "layers.J". */
static Part find_named(const Reader *reader, const char *name) {
    int number = 0, layer = 0;
    const char *rest = after_number(after(name, DECODER_PREFIX), &number);
    if (rest) return find_in_decoder(reader, number, rest);

    rest = after_number(after(name, MTP_PREFIX), &number);
    const char *inner = after(rest, "transformer_layer.");
    if (!inner) inner = after(rest, "mtp_model_layer.");
    if (!inner) return find_part(reader, "", name);
    rest = after_number(after(inner, "layers."), &layer);
    const char *scope = arena_printf(reader->arena, MTP_PREFIX "%d.transformer_layer.layers.%d.", number,
                                     rest ? layer : half_of(inner));
    return find_part(reader, scope, rest ? rest : inner);
}

static int64_t filled_elements(const Reader *reader, const Param *param) {
    return json_object_get_int64(json_get(reader->filled, param->name));
}

/* The result has no pieces if the part is nothing, or has a tensor already. */
static MappedTensor take_part(Reader *reader, const char *name, Part part) {
    if (!part.param) return (MappedTensor){0};
    Arena *arena = reader->arena;
    const char *interleave = part.param->spec.interleave;
    const MappedTensor tensor = part.expert == WHOLE ? map_rows(arena, name, part.param, part.section, interleave)
                                                     : map_expert(arena, name, part.param, part.expert, NULL, NULL);
    const char *key = arena_printf(arena, "%s %d %s", part.param->name, part.expert, part.section ? part.section : "");
    const int64_t filled = filled_elements(reader, part.param) + stored_count(&tensor.stored);
    const bool cut_two_ways = part.section && part.param->spec.stacked > 0;
    if (cut_two_ways || filled > part.param->count || json_get(reader->taken, key)) return (MappedTensor){0};
    json_set_bool(reader->taken, key, true);
    json_set_int(reader->filled, part.param->name, filled);
    return tensor;
}

/* Where all blocks are alike, a GPT model leaves their number out and stacks them on a new first axis. */
static MappedTensor take_blocks(Reader *reader, const char *name, const char *rest) {
    MappedTensor stack = take_part(reader, name, find_in_decoder(reader, 0, rest));
    if (stack.pieces.count == 0) return stack;
    StoredTensor *stored = &stack.stored;
    memmove(stored->shape + 1, stored->shape, (size_t)stored->rank++ * sizeof *stored->shape);
    for (stored->shape[0] = 1;; stored->shape[0]++) {
        const MappedTensor next = take_part(reader, name, find_in_decoder(reader, (int)stored->shape[0], rest));
        if (next.pieces.count == 0) return stack;
        if (stored_count(&next.stored) * stored->shape[0] != stored_count(stored)) return (MappedTensor){0};
        for (int64_t p = 0; p < next.pieces.count; p++) LIST_PUSH(reader->arena, stack.pieces, next.pieces.items[p]);
    }
}

/* What follows "decoder.layers." where no number does. */
static const char *in_stacked_blocks(const char *name) {
    int number;
    const char *rest = after(name, DECODER_PREFIX);
    return after_number(rest, &number) ? NULL : rest;
}

static bool has_blocks(const TensorSet *files) {
    bool first_has[2] = {false, false};
    for (int64_t i = 0; i < files->count; i++) {
        const char *name = name_without(files->items[i].name, WRAPPER_PREFIX);
        const char *rest = after(name, DECODER_PREFIX "0.");
        if (!rest) rest = in_stacked_blocks(name);
        first_has[0] |= after(rest, "self_attention.") != NULL;
        first_has[1] |= after(rest, "mlp.") != NULL;
    }
    return first_has[0] && first_has[1];
}

WeightMap map_megatron_files(Arena *arena, const ParamStore *store, const TensorSet *files) {
    Reader reader = {arena, store, has_blocks(files), json_owned(arena, json_object_new_object()),
                     json_owned(arena, json_object_new_object())};
    WeightMap map = {0};
    for (int64_t i = 0; i < files->count; i++) {
        const char *name = files->items[i].name, *plain = name_without(name, WRAPPER_PREFIX);
        const char *rest = in_stacked_blocks(plain);
        const MappedTensor tensor =
            rest ? take_blocks(&reader, name, rest) : take_part(&reader, name, find_named(&reader, plain));
        if (tensor.pieces.count > 0) LIST_PUSH(arena, map, tensor);
    }
    const WeightMap own = map_megatron(arena, store);
    for (int64_t i = 0; i < own.count; i++) {
        const Param *param = own.items[i].pieces.items[0].param;
        if (filled_elements(&reader, param) < param->count) LIST_PUSH(arena, map, own.items[i]);
    }
    return map;
}

const StoredTensor *megatron_embedding(const TensorSet *files) {
    for (int64_t i = 0; i < files->count; i++) {
        if (strcmp(name_without(files->items[i].name, WRAPPER_PREFIX), WORD_EMBEDDING) == 0) return &files->items[i];
    }
    return NULL;
}
