/* Times the kernels one by one, at the shapes of real models, beside their bounds and the peers' recorded figures. */
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/open.h"
#include "kernels/problems.h"

static const char usage[] =
    "usage: kernels [OPTION...] [TEXT...]\n"
    "Times the problems whose names contain any TEXT: on a host those that end in /small, on a GPU the others.\n"
    "  --device KIND       auto (the default), cpu, cuda or reference\n"
    "  --precision NAME    bf16 (a GPU's default), fp16 or fp32 (a host's only one)\n"
    "  --threads N         of a host\n"
    "  --gb-per-s X        the memory's speed, for the bounds (on a GPU 3000, as measured on an H100)\n"
    "  --tflop-per-s X     the products' speed, likewise (793)\n"
    "  --any-size          also the problems that are meant for the other kind of device\n"
    "  --once              one cold call of each kernel, for a profiler\n"
    "  --cpu-time          CPU time over threads in place of the clock, for a shared host\n"
    "  --list              print the names\n";

typedef struct Settings {
    const char *device, *precision;
    double threads, gb_per_s, tflop_per_s;
    bool any_size, once, cpu_time, list, help;
    char **texts; /* ends with NULL */
} Settings;

static bool parse_positive(const char *flag, const char *text, double *value, Error *err) {
    char *end;
    *value = strtod(text, &end);
    if (*end == '\0' && *value > 0 && *value <= 1e6) return true;
    return user_error(err, "--%s takes a positive number up to a million, not \"%s\".", flag, text);
}

static bool parse_settings(int argc, char **argv, Settings *s, Error *err) {
    static const struct option options[] = {
        {"device", required_argument, NULL, 'd'},
        {"precision", required_argument, NULL, 'p'},
        {"threads", required_argument, NULL, 't'},
        {"gb-per-s", required_argument, NULL, 'b'},
        {"tflop-per-s", required_argument, NULL, 'f'},
        {"any-size", no_argument, NULL, 'a'},
        {"once", no_argument, NULL, 'o'},
        {"cpu-time", no_argument, NULL, 'c'},
        {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool ok = true;
    for (int code, i = 0; ok && (code = getopt_long(argc, argv, "", options, &i)) != -1;) {
        switch (code) {
        case 'd': s->device = optarg; break;
        case 'p': s->precision = optarg; break;
        case 't': ok = parse_positive(options[i].name, optarg, &s->threads, err); break;
        case 'b': ok = parse_positive(options[i].name, optarg, &s->gb_per_s, err); break;
        case 'f': ok = parse_positive(options[i].name, optarg, &s->tflop_per_s, err); break;
        case 'a': s->any_size = true; break;
        case 'o': s->once = true; break;
        case 'c': s->cpu_time = true; break;
        case 'l': s->list = true; break;
        case 'h': s->help = true; break;
        default: return user_error(err, "see --help.");
        }
    }
    s->texts = argv + optind;
    return ok;
}

/* Fills in what depends on the kind of device. */
static bool settle(Settings *s, const Device *device, DType *precision, Error *err) {
    static const char *const names[] = {[DTYPE_F32] = "fp32", [DTYPE_BF16] = "bf16", [DTYPE_F16] = "fp16"};
    if (!s->precision) s->precision = names[device->is_host ? DTYPE_F32 : DTYPE_BF16];
    size_t index = 0;
    while (index < COUNT(names) && strcmp(names[index], s->precision) != 0) index++;
    if (index == COUNT(names)) return user_error(err, "--precision is bf16, fp16 or fp32, not \"%s\".", s->precision);
    *precision = (DType)index;
    if (device->is_host) return *precision == DTYPE_F32 || user_error(err, "a host computes in fp32 only.");
    if (s->cpu_time) return user_error(err, "--cpu-time says nothing about a GPU.");
    if (s->gb_per_s == 0) s->gb_per_s = 3000;
    if (s->tflop_per_s == 0) s->tflop_per_s = 793;
    return true;
}

static bool is_chosen(const Settings *s, const Device *device, const Problem *p) {
    if (!s->any_size && device->is_host != (p->batch == BATCH_SMALL)) return false;
    for (char **text = s->texts; *text; text++) {
        if (strstr(p->name, *text)) return true;
    }
    return !s->texts[0];
}

/* 0 stands for no figure. */
static void print_figure(double value, int decimals) {
    if (value > 0) {
        printf(" %9.*f", decimals, value);
    } else {
        printf(" %9s", "");
    }
}

static void print_row(const Settings *s, const Problem *p, const Timing *t) {
    Cost all = t->cost[FORWARD];
    const Cost *backward = &t->cost[BACKWARD];
    if (backward->seconds > 0) {
        all = (Cost){all.seconds + backward->seconds, all.bytes + backward->bytes, all.flops + backward->flops};
    }
    const double memory_ms = s->gb_per_s > 0 ? all.bytes / s->gb_per_s / 1e6 : 0;
    const double tensor_ms = s->tflop_per_s > 0 ? all.flops / s->tflop_per_s / 1e9 : 0;
    printf("%-35s", p->name);
    print_figure(t->cost[FORWARD].seconds * 1e3, 3);
    print_figure(backward->seconds * 1e3, 3);
    print_figure(all.seconds * 1e3, 3);
    print_figure(all.bytes / all.seconds / 1e9, 1);
    print_figure(all.flops / all.seconds / 1e12, 3);
    print_figure(fmax(memory_ms, tensor_ms), 3);
    if (memory_ms > 0 || tensor_ms > 0) printf(" %s", memory_ms > tensor_ms ? "memory" : "tensor");
    if (p->peer.name && !t->device->is_host) {
        printf("  %.2f, %.2f (%s)", p->peer.forward_ms, p->peer.both_ms, p->peer.name);
    }
    printf("\n");
}

static bool time_problems(const Settings *s, Device *device, DType precision, Error *err) {
    printf("%s, %s; milliseconds\n", device->description, s->precision);
    printf("%-35s %9s %9s %9s %9s %9s %16s  %s\n", "", "forward", "backward", "both", "GB/s", "TFLOP/s",
           "bound of both", device->is_host ? "" : "a peer's forward and both, in bf16 on an H100");
    int chosen = 0, failed = 0;
    for (size_t i = 0; i < problem_count; i++) {
        const Problem *p = &problems[i];
        if (!is_chosen(s, device, p)) continue;
        Timing t = {arena_new(), device, precision, .once = s->once, .cpu_time = s->cpu_time};
        use_batch(&t, p->batch);
        p->time(&t, p);
        chosen++;
        if (t.error.kind == ERROR_NONE) {
            print_row(s, p, &t);
        } else {
            printf("%-35s %s\n", p->name, t.error.message);
            failed++;
        }
        arena_free(t.arena);
    }
    if (chosen == 0) return user_error(err, "no problem for this device has such a name. See --list and --any-size.");
    return failed == 0 || system_error(err, "%d of %d problems failed.", failed, chosen);
}

static bool run(int argc, char **argv, Error *err) {
    Settings s = {.device = "auto"};
    if (!parse_settings(argc, argv, &s, err)) return false;
    if (s.help) fputs(usage, stdout);
    for (size_t i = 0; s.list && i < problem_count; i++) puts(problems[i].name);
    if (s.help || s.list) return true;

    Device *device = device_open(s.device, &(DeviceRequest){.threads = (int)ceil(s.threads)}, err);
    if (!device) return false;
    DType precision = DTYPE_F32;
    const bool ok = settle(&s, device, &precision, err) && time_problems(&s, device, precision, err);
    device->close(device);
    return ok;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    Error err = {0};
    if (run(argc, argv, &err)) return 0;
    fprintf(stderr, "kernels: %s\n", err.message);
    return (int)err.kind;
}
