# Embeds each .py file under src/, so that the binary needs no file beside it. See src/base/python.h.
file(GLOB_RECURSE script_files CONFIGURE_DEPENDS src/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script_files})

function(c_string_of_hex variable)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${${variable}}")
  set(${variable} "\"${escaped}\"" PARENT_SCOPE)
endfunction()

set(script_rows "")
foreach(script_file ${script_files})
  get_filename_component(script_name ${script_file} NAME)
  file(READ ${script_file} script_text HEX)
  c_string_of_hex(script_text)
  string(APPEND script_rows "    {\"${script_name}\", ${script_text}},\n")
endforeach()
string(HEX "${PROJECT_SOURCE_DIR}/.deps/venv/bin/python" checkout_python)
c_string_of_hex(checkout_python)

file(GENERATE OUTPUT python_scripts.c CONTENT "#include \"base/python.h\"

const PythonScript python_scripts[] = {\n${script_rows}    {0},\n};
const char checkout_python[] = ${checkout_python};
")
target_sources(braid_core PRIVATE ${PROJECT_BINARY_DIR}/python_scripts.c)
