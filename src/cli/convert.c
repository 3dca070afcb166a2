#include "cli/commands.h"
#include "cli/output.h"
#include "model/export.h"

bool command_convert(Arena *arena, Options *options, Error *err) {
    const char *output = options_text(options, "output");
    if (!output || !options_has(options, "model")) return user_error(err, "convert needs --model and --output.");
    if (!directory_check_unused(output, err)) return error_context(err, "--output");
    if (options_switch(options, "bf16") || options_switch(options, "fp16")) {
        log_warning("convert keeps every tensor's dtype; the precision is for computing only.");
    }

    /* Nothing is computed, and fp32 on the host holds every stored value exactly. */
    if (!options_set(options, "device", "cpu", SOURCE_FLAG, err) ||
        !options_set(options, "fp32", "true", SOURCE_FLAG, err)) {
        return false;
    }
    Model *model = model_load(arena, options, NEED_WEIGHTS, err);
    return model && model_export(model, output, err);
}
