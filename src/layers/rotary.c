#include "layers/rotary.h"

#include <math.h>
#include <xxhash.h>

static double clamp_to_unit(double x) {
    return fmin(fmax(x, 0), 1);
}

/* Pairs that turn only a few times over the original length are slowed by `factor`; fast ones are left alone. */
static void scale_as_llama3(Settings *settings, double *frequencies, int64_t pairs) {
    const double factor = setting_number(settings, "rope-scaling-factor", 0);
    const double low = setting_number(settings, "rope-low-freq-factor", 0);
    const double high = setting_number(settings, "rope-high-freq-factor", 0);
    const double length = (double)setting_int(settings, "original-max-position-embeddings", 8192);
    settings_check(settings, high > low, "--rope-high-freq-factor must be above --rope-low-freq-factor.");
    for (int64_t i = 0; i < pairs; i++) {
        const double unchanged = clamp_to_unit((length * frequencies[i] / (2 * M_PI) - low) / (high - low));
        frequencies[i] *= unchanged + (1 - unchanged) / factor;
    }
}

double yarn_magnitude(double factor, double mscale) {
    return factor <= 1 ? 1 : 1 + 0.1 * mscale * log(factor);
}

/* YaRN (Peng et al., 2023) ramps between the pairs that turn beta_fast and beta_slow times. */
static void scale_as_yarn(Settings *settings, double *frequencies, int64_t pairs, double base) {
    const double factor = setting_number(settings, "rotary-scaling-factor", 0);
    const double length = (double)setting_int(settings, "original-max-position-embeddings", 4096);
    const double pairs_per_log = (double)pairs / log(base);
    double low = pairs_per_log * log(length / (2 * M_PI * setting_number(settings, "yarn-beta-fast", 0)));
    double high = pairs_per_log * log(length / (2 * M_PI * setting_number(settings, "yarn-beta-slow", 0)));
    if (!setting_switch(settings, "yarn-no-truncate")) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, 2.0 * (double)pairs - 1);
    if (high == low) high += 0.001;
    for (int64_t i = 0; i < pairs; i++) {
        const double slowed = clamp_to_unit(((double)i - low) / (high - low));
        frequencies[i] *= 1 - slowed + slowed / factor;
    }
}

Rotary rotary_frequencies(Settings *settings, int64_t head_dim, double share, double base, bool yarn) {
    Rotary rotary = {.channels = (int64_t)((double)head_dim * share), .magnitude = 1};
    settings_check(settings, rotary.channels > 0 && rotary.channels % 2 == 0,
                   "the rotary embedding has %lld of a head's %lld channels, but they turn in pairs.\n"
                   "Change --rotary-percent or the head's size, so that the count is even and above 0.",
                   (long long)rotary.channels, (long long)head_dim);

    const int64_t pairs = rotary.channels / 2;
    const double stretch = setting_number(settings, "rotary-seq-len-interpolation-factor", 0);
    double *frequencies = ARENA_ARRAY(settings->arena, double, pairs);
    for (int64_t i = 0; i < pairs; i++) frequencies[i] = pow(base, -(double)i / (double)pairs) / stretch;
    if (setting_switch(settings, "use-rope-scaling")) {
        settings_check(settings, !yarn,
                       "--use-rope-scaling and YaRN exclude each other.\nPass rope to --position-embedding-type, or "
                       "for + to --rope-type.");
        scale_as_llama3(settings, frequencies, pairs);
    }
    if (yarn) scale_as_yarn(settings, frequencies, pairs, base);
    rotary.frequencies = frequencies;
    return rotary;
}

Rotary rotary_angles(Settings *settings, int64_t head_dim, double share, double base, bool yarn) {
    Rotary rotary = rotary_frequencies(settings, head_dim, share, base, yarn);
    if (!yarn) return rotary;
    const double factor = setting_number(settings, "rotary-scaling-factor", 0);
    const double ratio = yarn_magnitude(factor, setting_number(settings, "mscale", 0)) /
                         yarn_magnitude(factor, setting_number(settings, "mscale-all-dim", 0));
    rotary.magnitude = setting_number(settings, "yarn-attention-factor", ratio);
    return rotary;
}

Rotary rotary_configure(Settings *settings, int64_t head_dim, const char *base_option) {
    const bool yarn = setting_is(settings, "position-embedding-type", "yarn");
    if (!yarn && !setting_is(settings, "position-embedding-type", "rope")) return (Rotary){0};
    const double share = setting_number(settings, "rotary-percent", 0);
    Rotary rotary = rotary_angles(settings, head_dim, share, setting_number(settings, base_option, 0), yarn);
    rotary.interleaved = setting_switch(settings, "rotary-interleaved");
    return rotary;
}

static void fill_turns(const Buffer *buffer, void *host) {
    const Rotary *rotary = buffer->context;
    const int64_t pairs = rotary->channels / 2, positions = (int64_t)(buffer->bytes / sizeof(float)) / rotary->channels;
    for (int64_t position = 0; position < positions; position++) {
        float *row = (float *)host + position * rotary->channels;
        for (int64_t i = 0; i < pairs; i++) {
            const double angle = (double)position * rotary->frequencies[i];
            row[i] = (float)(rotary->magnitude * cos(angle));
            row[pairs + i] = (float)(rotary->magnitude * sin(angle));
        }
    }
}

Tensor *rotary_turns(Scope *s, const Rotary *rotary, const Batch *batch) {
    if (rotary->channels == 0) return NULL;
    const XXH64_hash_t angles = XXH3_64bits(rotary->frequencies, (size_t)(rotary->channels / 2) * sizeof(double));
    const char *name =
        arena_printf(s->graph->arena, "rotary table %llx %a", (unsigned long long)angles, rotary->magnitude);
    Tensor *turns = buffer_tensor(scope_root(s->graph), name, batch->shape.max_positions, rotary->channels, DTYPE_F32);
    turns->buffer->fill = fill_turns;
    turns->buffer->context = rotary;
    return turns;
}
