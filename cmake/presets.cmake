# Embeds each presets/NAME.yaml, so that the binary needs no file beside it. See src/options/presets.h.
file(GLOB preset_files CONFIGURE_DEPENDS presets/*.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${preset_files})

set(preset_rows "")
foreach(preset_file ${preset_files})
  get_filename_component(preset_name ${preset_file} NAME_WLE)
  file(READ ${preset_file} preset_text HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" preset_text "${preset_text}")
  string(APPEND preset_rows "    {\"${preset_name}\", \"${preset_text}\"},\n")
endforeach()

file(GENERATE OUTPUT presets.c CONTENT "#include \"options/presets.h\"\n\nconst Preset presets[] = {\n${preset_rows}    {0},\n};\n")
target_sources(braid_core PRIVATE ${PROJECT_BINARY_DIR}/presets.c)
