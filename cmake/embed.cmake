# Puts presets, Python scripts and the report's page into the binary, so that it needs no file beside it.

function(c_string_of_hex variable)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${${variable}}")
  set(${variable} "\"${escaped}\"" PARENT_SCOPE)
endfunction()

# Sets `variable` to a C initialiser of {name, text} for each file. Its name is the first group of `name_pattern`.
function(table_of_files variable name_pattern)
  file(GLOB_RECURSE paths CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${ARGN})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(rows "")
  foreach(path ${paths})
    string(REGEX REPLACE "^${name_pattern}$" "\\1" name ${path})
    file(READ ${PROJECT_SOURCE_DIR}/${path} text HEX)
    c_string_of_hex(text)
    string(APPEND rows "    {\"${name}\", ${text}},\n")
  endforeach()
  set(${variable} "{\n${rows}    {0},\n}" PARENT_SCOPE)
endfunction()

table_of_files(presets "presets/(.*)\\.yaml" presets/*.yaml)
table_of_files(sources "src/(.*)" src/*.py src/report/page/*)

# pip may build in a temporary folder, where anyone could later put a program of that name.
if(NOT SKBUILD)
  string(HEX "${PROJECT_SOURCE_DIR}/.deps/venv/bin/python" checkout_python)
endif()
c_string_of_hex(checkout_python)

file(GENERATE OUTPUT embedded_files.c CONTENT "#include \"base/embedded.h\"
#include \"base/python.h\"
#include \"options/presets.h\"

const Preset presets[] = ${presets};
const EmbeddedFile embedded_files[] = ${sources};
const char checkout_python[] = ${checkout_python};
")
target_sources(braid_core PRIVATE ${PROJECT_BINARY_DIR}/embedded_files.c)
