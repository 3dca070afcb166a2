# build/tests/braid_extended: the program with the layer of docs/extending.md, compiled from that page's code blocks.
set(page ${PROJECT_SOURCE_DIR}/docs/extending.md)
set(kinds ${PROJECT_SOURCE_DIR}/src/layers/kinds.c)
set(extended ${PROJECT_BINARY_DIR}/extended)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page} ${kinds})

file(READ ${page} text)
foreach(name kernels/running_mean.h kernels/running_mean.c kernels/cuda/running_mean.cu layers/pooling.c)
  string(REGEX MATCH "<!-- ${name} -->\n```[a-z]+\n([^`]*)```" block "${text}")
  set(code "${CMAKE_MATCH_1}")
  file(CONFIGURE OUTPUT ${extended}/${name} CONTENT "@code@" @ONLY)
endforeach()

file(READ ${kinds} code)
string(REPLACE "extern const LayerKind " "extern const LayerKind pooling_layer, " code "${code}")
string(REPLACE "layer_kinds[] = {" "layer_kinds[] = {&pooling_layer," code "${code}")
file(CONFIGURE OUTPUT ${extended}/layers/kinds.c CONTENT "@code@" @ONLY)

add_executable(braid_extended $<TARGET_OBJECTS:braid_commands>
  ${extended}/kernels/running_mean.c ${extended}/layers/pooling.c ${extended}/layers/kinds.c)
target_include_directories(braid_extended PRIVATE ${extended})
target_link_libraries(braid_extended PRIVATE braid_core)
set_target_properties(braid_extended PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(COMMAND add_cuda_objects)
  add_cuda_objects(braid_extended_cuda ${extended}/kernels/cuda/running_mean.cu)
  target_include_directories(braid_extended_cuda PRIVATE ${extended})
  target_sources(braid_extended PRIVATE $<TARGET_OBJECTS:braid_extended_cuda>)
endif()
