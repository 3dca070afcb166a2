/* PEFT's adapter_model.safetensors. For E experts (1 for any other module) it has lora_A as [E, rank, columns] and
 * lora_B as [rows, rank, E], each flattened to a matrix. Adapters from before transformers stacked its experts have two
 * plain matrices for each expert instead. */
#include "formats/quantised.h"
#include "graph/adapters.h"
#include "model/lora/adapters.h"
#include "model/shared_output.h"

typedef enum Factor { FACTOR_A, FACTOR_B, FACTORS } Factor;

static const char *const factor_names[FACTORS] = {"lora_A.weight", "lora_B.weight"};

static int64_t expert_count(const LinearModule *module) {
    return max_i64(1, module->weight->spec.stacked);
}

static Param *factor_of(const AdaptedModule *adapted, int part, Factor factor) {
    return factor == FACTOR_A ? adapted->parts[part].adapter.a : adapted->parts[part].adapter.b;
}

/* Where both of the experts' parameters are adapted, PEFT's wrapper of the second holds that of the first. */
static const char *wrapper_name(Arena *arena, const LinearModule *module, bool inner) {
    return inner ? arena_printf(arena, "%s.base_layer", module->name) : module->name;
}

static bool is_inner(const AdaptedList *all, const AdaptedModule *adapted) {
    for (int64_t i = 0; i < all->count && adapted->module->weight->spec.rows.count > 0; i++) {
        const LinearModule *other = all->items[i].module;
        if (other != adapted->module && strcmp(other->name, adapted->module->name) == 0) return true;
    }
    return false;
}

/* A factor as the file has it, without data. Its name is as module_path gives it. */
static StoredTensor file_tensor(Arena *arena, const AdaptedList *all, const AdaptedModule *adapted, Factor factor) {
    const LinearModule *module = adapted->module;
    const int64_t *shape = module->weight->spec.shape, ranks = adapted_rank(adapted) * expert_count(module);
    const int64_t rows = module->weight->spec.stacked > 0 ? shape[0] : adapted->parts[0].adapter.b->spec.shape[0];
    const char *name = wrapper_name(arena, module, is_inner(all, adapted));
    return (StoredTensor){arena_printf(arena, "%s.%s", name, factor_names[factor]), stored_type(DTYPE_F32), .rank = 2,
                          .shape = {factor == FACTOR_A ? ranks : rows, factor == FACTOR_A ? shape[1] : ranks}};
}

/* Where element `index` of one part's factor, with its rows in the file's order, lies in the file's tensor. */
static int64_t file_index(const AdaptedModule *adapted, int part, Factor factor, int64_t index) {
    const LinearModule *module = adapted->module;
    const int64_t *shape = factor_of(adapted, part, factor)->spec.shape, all_ranks = adapted_rank(adapted);
    const int64_t first_rank = part > 0 ? adapted->parts[0].rank : 0;
    const int64_t expert = index / (shape[0] * shape[1]), row = index / shape[1] % shape[0], column = index % shape[1];
    if (factor == FACTOR_A) {
        const int64_t place = module->swapped_halves ? (column + shape[1] / 2) % shape[1] : column;
        return (expert * all_ranks + first_rank + row) * shape[1] + place;
    }
    const bool stacked = module->weight->spec.stacked > 0;
    const int64_t first_row = stacked ? adapter_first_row(&module->weight->spec, &adapted->parts[part].adapter) : 0;
    return ((first_row + row) * all_ranks + first_rank + column) * expert_count(module) + expert;
}

static MappedTensor map_factor(Arena *arena, const AdaptedModule *adapted, int part, Factor factor) {
    Param *param = factor_of(adapted, part, factor);
    return map_rows(arena, param->name, param, NULL, adapted->module->interleave);
}

typedef struct Saving {
    Model *model;
    ParamArray array;
    const AdaptedModule **modules; /* each has FACTORS tensors */
    const TensorSet *tensors;
} Saving;

static bool produce_factor(void *context, int64_t index, void *data, Error *err) {
    const Saving *saving = context;
    const AdaptedModule *adapted = saving->modules[index / FACTORS];
    const Factor factor = (Factor)(index % FACTORS);
    float *file = memset(data, 0, stored_bytes(&saving->tensors->items[index]));
    Arena *arena = arena_new();
    bool ok = true;
    for (int part = 0; part < adapted->part_count && ok; part++) {
        const MappedTensor tensor = map_factor(arena, adapted, part, factor);
        const int64_t count = stored_count(&tensor.stored);
        float *own = ARENA_ARRAY(arena, float, count);
        ok = map_read(saving->model->params, &tensor, saving->array, own, err);
        for (int64_t i = 0; i < count; i++) file[file_index(adapted, part, factor, i)] = own[i];
    }
    arena_free(arena);
    return ok;
}

bool lora_save_array(Model *model, ParamArray array, const char *path, Error *err) {
    const AdaptedList *all = &model->lora->adapted;
    Arena *arena = arena_new();
    TensorSet tensors = {0};
    Saving saving = {model, array, ARENA_ARRAY(arena, const AdaptedModule *, all->count), &tensors};
    for (int64_t i = 0; i < all->count; i++) {
        const AdaptedModule *adapted = &all->items[i];
        if (array != ARRAY_MASTER && name_is_in_mtp(adapted->module->weight->name)) continue;
        saving.modules[tensors.count / FACTORS] = adapted;
        for (Factor factor = 0; factor < FACTORS; factor++) {
            StoredTensor tensor = file_tensor(arena, all, adapted, factor);
            tensor.name = arena_printf(arena, PEFT_KEY_PREFIX "%s%s", adapted->module->prefix, tensor.name);
            LIST_PUSH(arena, tensors, tensor);
        }
    }
    const bool ok = shared_tensors_write(model->mesh, path, &tensors, produce_factor, &saving, err);
    arena_free(arena);
    return ok;
}

/* The file's tensors by the names that module_path gives, and which of them have found a place. */
typedef struct Reading {
    Arena *arena;
    TensorSet tensors;
    bool *used;
    const char *prefix; /* that the decoder's had, as the config's patterns know them */
} Reading;

static Reading reading_new(Arena *arena, const Lora *lora, const TensorSet *tensors) {
    Reading reading = {arena, .used = ARENA_ARRAY(arena, bool, tensors->count), .prefix = ""};
    for (int64_t i = 0; i < tensors->count; i++) {
        StoredTensor tensor = tensors->items[i];
        const char *prefix;
        if (text_starts_with(tensor.name, PEFT_KEY_PREFIX)) tensor.name += strlen(PEFT_KEY_PREFIX);
        tensor.name = module_path(arena, lora->modules.family, tensor.name, &prefix);
        if (*prefix) reading.prefix = prefix;
        LIST_PUSH(arena, reading.tensors, tensor);
    }
    tensor_set_sort(&reading.tensors);
    return reading;
}

static const StoredTensor *take(const Reading *reading, const char *name) {
    const StoredTensor *found = tensor_set_find(&reading->tensors, name);
    if (found) reading->used[found - reading->tensors.items] = true;
    return found;
}

static const StoredTensor *take_factor(const Reading *reading, const char *module, Factor factor) {
    return take(reading, arena_printf(reading->arena, "%s.%s", module, factor_names[factor]));
}

/* The name of one expert's own module, if the file has it. `sections` is "gate", "up", or NULL for all the rows. */
static const char *expert_module(const Reading *reading, const LinearModule *module, const char *sections, int expert) {
    const char *spellings = module->weight->spec.rows.count > 0 ? "up_proj w3" : "down_proj w2";
    if (sections && strcmp(sections, "gate") == 0) spellings = "gate_proj w1";
    const StringList words = words_of(reading->arena, spellings);
    for (int64_t i = 0; i < words.count; i++) {
        const char *name = arena_printf(reading->arena, "%s.%d.%s", module->name, expert, words.items[i]);
        if (take_factor(reading, name, FACTOR_A)) return name;
    }
    return NULL;
}

static const char *name_in_config(const Reading *reading, const LinearModule *module, const char *name) {
    return arena_printf(reading->arena, "%s%s", *module->prefix ? reading->prefix : "", name);
}

/* Adds a part to `adapted`, as large as the lora_A of `name` says. */
static bool add_part(const Reading *reading, const Lora *lora, const char *name, int64_t experts, const char *sections,
                     AdaptedModule *adapted, Error *err) {
    enum { LARGEST_RANK = 1 << 17 };
    const StoredTensor *a = take_factor(reading, name, FACTOR_A);
    const int64_t rank = a->rank == 2 ? a->shape[0] / experts : 0;
    if (rank < 1 || rank > LARGEST_RANK || a->shape[1] != adapted->module->weight->spec.shape[1]) {
        return user_error(err,
                          "%s has the shape %s, but that map of the model has %lld inputs.\n"
                          "Name the model that the adapter was made for with --base-model.",
                          a->name, stored_shape_text(reading->arena, a),
                          (long long)adapted->module->weight->spec.shape[1]);
    }
    const LinearModule *module = adapted->module;
    if (experts == expert_count(module)) name = module_full_name(reading->arena, module);
    double scale;
    if (!peft_config_scale(lora->config, name_in_config(reading, module, name), rank, &scale, err)) return false;
    if (adapted->part_count > 0 && scale != adapted->alpha / (double)adapted_rank(adapted))
        return user_error(err, "the gates and the ups of %s have different scales.", module->name);
    adapted->parts[adapted->part_count].sections = sections;
    adapted->parts[adapted->part_count++].rank = rank;
    adapted->alpha = scale * (double)adapted_rank(adapted);
    return true;
}

static bool find_separate_experts(const Reading *reading, const Lora *lora, AdaptedModule *adapted, Error *err) {
    const bool halved = module_is_gated_stack(adapted->module);
    const char *const halves[] = {halved ? "gate" : NULL, "up"};
    for (int half = 0; half < 1 + halved; half++) {
        const char *name = NULL;
        for (int expert = 0; expert < adapted->module->weight->spec.stacked && !name; expert++) {
            name = expert_module(reading, adapted->module, halves[half], expert);
        }
        if (name && !add_part(reading, lora, name, 1, halves[half], adapted, err)) return false;
    }
    return true;
}

/* The name under which the file has the module's two factors, or NULL. */
static const char *find_module(const Reading *reading, const Lora *lora, const LinearModule *module) {
    Arena *arena = reading->arena;
    const bool has_outer = take_factor(reading, module->name, FACTOR_A) != NULL;
    if (module->weight->spec.stacked == 0 || !has_outer) return has_outer ? module->name : NULL;
    const char *inner = wrapper_name(arena, module, true);
    if (take_factor(reading, inner, FACTOR_A)) return module->weight->spec.rows.count > 0 ? inner : module->name;
    const char *full = name_in_config(reading, module, module_full_name(arena, module));
    return peft_config_wraps(lora->config, full) ? module->name : NULL;
}

bool adapters_of_directory(Arena *arena, const Lora *lora, AdaptedList *adapted, Error *err) {
    Arena *scratch = arena_new();
    const Reading reading = reading_new(scratch, lora, &lora->tensors);
    bool ok = true;
    for (int64_t i = 0; i < lora->modules.list.count && ok; i++) {
        AdaptedModule one = {&lora->modules.list.items[i]};
        const char *name = find_module(&reading, lora, one.module);
        ok = name ? add_part(&reading, lora, name, expert_count(one.module), one.module->sections, &one, err)
                  : find_separate_experts(&reading, lora, &one, err);
        if (one.part_count > 0) LIST_PUSH(arena, *adapted, one);
    }
    arena_free(scratch);
    return ok && (adapted->count > 0 || user_error(err, "it has no tensor for any linear map of the model.\n"
                                                        "Name the model that it was made for with --base-model."));
}

static bool load_one(ParamStore *store, MappedTensor tensor, const StoredTensor *found, const char *file, Error *err) {
    StoredTensor named = *found;
    tensor.stored.name = named.name;
    return map_load(store, &(WeightMap){&tensor, 1}, ARRAY_MASTER, &(TensorSet){&named, 1}, file, err);
}

static bool load_factor(Model *model, const AdaptedModule *adapted, Factor factor, const StoredTensor *found,
                        const StoredTensor *wanted, Error *err) {
    Arena *arena = arena_new();
    DType dtype;
    bool ok = found->rank == 2 && memcmp(found->shape, wanted->shape, 2 * sizeof *found->shape) == 0 &&
              stored_float_dtype(found->type, &dtype);
    if (!ok) {
        error_set(err, ERROR_USER, "%s is %s of the shape %s, but must be F32, BF16 or F16 of the shape %s.",
                  found->name, found->type, stored_shape_text(arena, found), stored_shape_text(arena, wanted));
    }
    float *file = ARENA_ARRAY(arena, float, stored_count(wanted));
    if (ok) stored_floats(found, 0, stored_count(wanted), file);
    for (int part = 0; part < adapted->part_count && ok; part++) {
        const MappedTensor tensor = map_factor(arena, adapted, part, factor);
        StoredTensor arranged = tensor.stored;
        const int64_t count = stored_count(&arranged);
        float *own = ARENA_ARRAY(arena, float, count);
        for (int64_t i = 0; i < count; i++) own[i] = file[file_index(adapted, part, factor, i)];
        arranged.data = own;
        ok = load_one(model->params, tensor, &arranged, found->file, err);
    }
    arena_free(arena);
    return ok;
}

static bool missing_factor(const char *module, Factor factor, Error *err) {
    return user_error(err, "it has no %s for %s.", factor_names[factor], module);
}

/* An expert that the file lacks keeps its fresh adapter, which adds nothing. */
static bool load_separate_experts(Model *model, const Reading *reading, const AdaptedModule *adapted, int part,
                                  Error *err) {
    for (int expert = 0; expert < adapted->module->weight->spec.stacked; expert++) {
        const char *name = expert_module(reading, adapted->module, adapted->parts[part].sections, expert);
        for (Factor factor = 0; factor < FACTORS && name; factor++) {
            const StoredTensor *found = take_factor(reading, name, factor);
            if (!found) return missing_factor(name, factor, err);
            const MappedTensor tensor =
                map_expert(reading->arena, name, factor_of(adapted, part, factor), expert, NULL, NULL);
            if (!load_one(model->params, tensor, found, found->file, err)) return false;
        }
    }
    return true;
}

static bool load_module(Model *model, const Reading *reading, const AdaptedModule *adapted, bool separate, Error *err) {
    for (int part = 0; part < adapted->part_count && separate; part++) {
        if (!load_separate_experts(model, reading, adapted, part, err)) return false;
    }
    for (Factor factor = 0; factor < FACTORS && !separate; factor++) {
        const StoredTensor wanted = file_tensor(reading->arena, &model->lora->adapted, adapted, factor);
        const StoredTensor *found = take(reading, wanted.name);
        if (!found) return missing_factor(module_full_name(reading->arena, adapted->module), factor, err);
        if (!load_factor(model, adapted, factor, found, &wanted, err)) return false;
    }
    return true;
}

static bool same_values(const StoredTensor *a, const StoredTensor *b) {
    enum { BLOCK = 4096 };
    DType dtype;
    const int64_t count = stored_count(a);
    if (count != stored_count(b) || !stored_float_dtype(a->type, &dtype)) return false;
    for (int64_t first = 0; first < count; first += BLOCK) {
        float left[BLOCK], right[BLOCK];
        const int64_t length = min_i64(BLOCK, count - first);
        stored_floats(a, first, length, left);
        stored_floats(b, first, length, right);
        for (int64_t i = 0; i < length; i++) {
            if (left[i] != round_to_dtype(right[i], dtype)) return false;
        }
    }
    return true;
}

/* Beside an adapter on the head, PEFT saves the head and the embedding themselves. */
static bool repeats_base(const Model *model, const StoredTensor *tensor) {
    const TensorSet *base = &model->source.weights;
    for (int64_t i = 0; i < base->count && !strstr(tensor->name, "lora_"); i++) {
        const StoredTensor *own = &base->items[i];
        if (own->rank == 2 && own->shape[0] == model->config->vocabulary && same_values(tensor, own)) return true;
    }
    return false;
}

bool peft_tensors_load(Model *model, const TensorSet *tensors, const char *file, Error *err) {
    Arena *arena = arena_new();
    const Reading reading = reading_new(arena, model->lora, tensors);
    bool ok = true;
    for (int64_t i = 0; i < model->lora->adapted.count && ok; i++) {
        const AdaptedModule *adapted = &model->lora->adapted.items[i];
        const bool separate = tensors == &model->lora->tensors && !find_module(&reading, model->lora, adapted->module);
        ok = load_module(model, &reading, adapted, separate, err);
    }
    for (int64_t i = 0; i < reading.tensors.count && ok; i++) {
        const StoredTensor *tensor = &reading.tensors.items[i];
        ok = reading.used[i] || repeats_base(model, tensor) ||
             user_error(err, "it has the tensor %s, which adapts no linear map of the model.", tensor->name);
    }
    arena_free(arena);
    return ok || error_context(err, "%s", file);
}
