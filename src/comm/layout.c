#include "comm/layout.h"

enum { MAX_RANKS = 1 << 20 };

int64_t greatest_common_divisor(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

const char *divisors_text(Arena *arena, int64_t number) {
    const char *text = "1";
    for (int64_t d = 2; d <= number; d++) {
        if (number % d == 0) text = arena_printf(arena, "%s%s%lld", text, d == number ? " or " : ", ", (long long)d);
    }
    return text;
}

static bool resolve_sharding(const Options *options, RankLayout *layout, Error *err) {
    static const char strategy[] = "data-parallel-sharding-strategy";
    static const char *const names[] = {"no_shard", "optim", "optim_grads", "optim_grads_params"};
    const bool fsdp = options_switch(options, "use-megatron-fsdp") || options_switch(options, "use-torch-fsdp2");
    const bool distributed =
        options_switch(options, "use-distributed-optimizer") || options_is(options, "optimizer", "dist_muon");
    layout->sharding = distributed ? SHARDS_OPTIMISER : SHARDS_NOTHING;
    for (Sharding level = 0; level < COUNT(names); level++) {
        if (!options_is(options, strategy, names[level])) continue;
        if (fsdp || (options_given(options, strategy) && level > layout->sharding)) layout->sharding = level;
    }
    layout->instances = (int)options_int(options, "num-distributed-optimizer-instances");
    return layout->instances == 1 || layout->sharding > SHARDS_NOTHING ||
           user_error(
               err, "--num-distributed-optimizer-instances needs --use-distributed-optimizer or --use-megatron-fsdp.");
}

typedef struct Factor {
    const char *flag;
    int size;
} Factor;

/* Divides the ranks by each factor in turn, and leaves what remains in `*rest`. */
static bool divide_ranks(int ranks, const Factor *factors, int count, int *rest, Error *err) {
    Arena *arena = arena_new();
    const char *earlier = "";
    int64_t needed = 1;
    for (int i = 0; i < count; i++) needed *= factors[i].size;
    *rest = ranks;
    int i = 0;
    for (; i < count && *rest % factors[i].size == 0; i++) {
        *rest /= factors[i].size;
        if (factors[i].size > 1)
            earlier = arena_printf(arena, "%s%s --%s %d", earlier, *earlier ? " and" : " with", factors[i].flag,
                                   factors[i].size);
    }
    if (i < count) {
        error_set(err, ERROR_USER,
                  "--%s is %d, but on %d process%s%s it can only be %s.\nChange it, or start a multiple of %lld: "
                  "mpirun -np %lld braid ...",
                  factors[i].flag, factors[i].size, ranks, ranks == 1 ? "" : "es", earlier, divisors_text(arena, *rest),
                  (long long)needed, (long long)needed);
    }
    arena_free(arena);
    return i == count;
}

static Factor factor(const Options *options, const char *flag) {
    return (Factor){flag, (int)options_int(options, flag)};
}

/* A stage's ranks are a multiple of both numberings' sizes. 0 if that takes more than MAX_RANKS. */
static int fewest_ranks(const RankLayout *layout) {
    const int64_t dense = (int64_t)layout->tensor * layout->context;
    const int64_t routed = (int64_t)layout->expert_tensor * layout->expert;
    const int64_t multiple = dense / greatest_common_divisor(dense, routed);
    return multiple > MAX_RANKS / layout->pipeline / routed ? 0 : (int)(multiple * routed) * layout->pipeline;
}

bool layout_resolve(const Options *options, int ranks, bool has_experts, RankLayout *layout, Error *err) {
    const Factor dense[] = {factor(options, "pipeline-model-parallel-size"),
                            factor(options, "tensor-model-parallel-size"), factor(options, "context-parallel-size")};
    Factor routed[] = {dense[0], factor(options, "expert-tensor-parallel-size"),
                       factor(options, "expert-model-parallel-size")};
    if (routed[1].size == 0) routed[1].size = dense[1].size;
    if (!has_experts) routed[1].size = routed[2].size = 1;
    *layout = (RankLayout){
        .pipeline = dense[0].size,
        .tensor = dense[1].size,
        .context = dense[2].size,
        .expert_tensor = routed[1].size,
        .expert = routed[2].size,
        .pipeline_before_data = options_switch(options, "use-tp-pp-dp-mapping"),
        .sequence = options_switch(options, "sequence-parallel") && dense[1].size > 1,
        .headwise = options_is(options, "linear-cp-mode", "headwise"),
    };
    const int fewest = fewest_ranks(layout);
    if (fewest == 0) return user_error(err, "the parallel sizes call for more than %d ranks.", MAX_RANKS);
    layout->ranks = ranks > 0 ? ranks : fewest;
    if (!resolve_sharding(options, layout, err) ||
        !divide_ranks(layout->ranks, dense, COUNT(dense), &layout->data, err) ||
        !divide_ranks(layout->ranks, routed, COUNT(routed), &layout->expert_data, err)) {
        return false;
    }
    const int64_t copies = greatest_common_divisor((int64_t)layout->data * layout->context, layout->expert_data);
    if (copies % layout->instances == 0) return true;
    Arena *arena = arena_new();
    error_set(err, ERROR_USER, "--num-distributed-optimizer-instances is %d, but in this layout it can only be %s.",
              layout->instances, divisors_text(arena, copies));
    arena_free(arena);
    return false;
}

const char *layout_text(Arena *arena, const RankLayout *layout) {
    static const char *const shared[] = {"", ", optimiser sharded", ", optimiser and gradients sharded",
                                         ", fully sharded"};
    const Factor sizes[] = {{layout->sequence ? "tensor and sequence" : "tensor", layout->tensor},
                            {"context", layout->context},
                            {"pipeline", layout->pipeline},
                            {"data", layout->data}};
    const char *text = "";
    for (size_t i = 0; i < COUNT(sizes); i++) {
        if (sizes[i].size > 1)
            text = arena_printf(arena, "%s%s%s %d", text, *text ? " x " : "", sizes[i].flag, sizes[i].size);
    }
    if (layout->expert > 1) text = arena_printf(arena, "%s, expert %d", text, layout->expert);
    if (layout->expert_tensor > 1) text = arena_printf(arena, "%s, expert tensor %d", text, layout->expert_tensor);
    return layout->ranks == 1 ? "one rank" : arena_printf(arena, "%s%s", text, shared[layout->sharding]);
}
