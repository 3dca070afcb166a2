#include "layers/limits.h"

enum { MOST_SUGGESTED = 1024 };

typedef struct SizeFlag {
    Axes axis;
    const char *name;
    size_t offset; /* in a RankLayout */
} SizeFlag;

static const SizeFlag size_flags[] = {
    {AXIS_TENSOR, "tensor-model-parallel-size", offsetof(RankLayout, tensor)},
    {AXIS_CONTEXT, "context-parallel-size", offsetof(RankLayout, context)},
    {AXIS_EXPERT_TENSOR, "expert-tensor-parallel-size", offsetof(RankLayout, expert_tensor)},
    {AXIS_EXPERT, "expert-model-parallel-size", offsetof(RankLayout, expert)},
};

static int *size_in(RankLayout *layout, const SizeFlag *flag) {
    return (int *)((char *)layout + flag->offset);
}

/* The first limit that the layout breaks, among those whose last axis is `axis`. */
static const Limit *first_broken(const Limits *limits, RankLayout layout, Axes axis) {
    for (int64_t i = 0; i < limits->list.count; i++) {
        const Limit *limit = &limits->list.items[i];
        if (!(limit->axes & axis) || limit->axes >= 2 * axis) continue;
        int64_t ranks = 1;
        for (size_t f = 0; f < COUNT(size_flags); f++) {
            if (limit->axes & size_flags[f].axis) ranks *= *size_in(&layout, &size_flags[f]);
        }
        if (limit->count % ranks != 0 && !(limit->or_multiple && ranks % limit->count == 0)) return limit;
    }
    return NULL;
}

static const char *working_sizes(const Limits *limits, const SizeFlag *flag) {
    RankLayout layout = *limits->layout;
    const char *text = NULL, *last = "1";
    for (int size = 2; size <= MOST_SUGGESTED; size++) {
        *size_in(&layout, flag) = size;
        if (first_broken(limits, layout, flag->axis)) continue;
        text = text ? arena_printf(limits->arena, "%s, %s", text, last) : last;
        last = arena_printf(limits->arena, "%d", size);
    }
    return text ? arena_printf(limits->arena, "%s or %s", text, last) : "only 1";
}

bool limits_check(const Limits *limits, Error *err) {
    RankLayout layout = *limits->layout;
    for (const SizeFlag *flag = size_flags; flag < size_flags + COUNT(size_flags); flag++) {
        const Limit *limit = first_broken(limits, layout, flag->axis);
        if (!limit) continue;
        const bool with_tensor = limit->axes != flag->axis && layout.tensor > 1;
        return user_error(err, "--%s is %d, which%s does not divide %s, %lld.\nThis model can take %s.", flag->name,
                          *size_in(&layout, flag), with_tensor ? " times the tensor size" : "", limit->what,
                          (long long)limit->count, working_sizes(limits, flag));
    }
    return true;
}
