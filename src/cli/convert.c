#include "base/log.h"
#include "cli/commands.h"
#include "model/export.h"
#include "model/megatron/export.h"

bool command_convert(Arena *arena, Options *options, Error *err) {
    const char *output = options_text(options, "output");
    if (!output || !options_has(options, "model")) return user_error(err, "convert needs --model and --output.");
    if (!directory_check_unused(output, err)) return error_context(err, "--output");
    const bool to_megatron = options_is(options, "to", "megatron");
    if (!to_megatron && (options_given(options, "megatron-model") || options_given(options, "mtp-spelling")))
        return user_error(err, "--megatron-model and --mtp-spelling need --to megatron.");
    if (options_switch(options, "bf16") || options_switch(options, "fp16")) {
        log_warning("convert keeps every tensor's dtype; the precision is for computing only.");
    }

    /* Nothing is computed, and fp32 on the host holds every stored value exactly. */
    if (!options_set(options, "device", "cpu", SOURCE_FLAG, err) ||
        !options_set(options, "fp32", "true", SOURCE_FLAG, err)) {
        return false;
    }
    Model *model = model_load(arena, options, NEED_WEIGHTS, err);
    if (!model) return false;
    return to_megatron ? model_export_megatron(model, options, output, err) : model_export(model, output, err);
}
