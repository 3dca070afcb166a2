/* The run files of presets/, which the build embeds. */
#pragma once

typedef struct Preset {
    const char *name, *yaml;
} Preset;

extern const Preset presets[]; /* ends with a zeroed entry */
