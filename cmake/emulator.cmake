# Compiles the .cu files as C++, against the headers of tests/emulator in place of CUDA's.
enable_language(CXX)

list(FILTER cuda_sources EXCLUDE REGEX "/(cublas_lt|[^/]*hopper[^/]*)\\.cu$")
file(GLOB emulator_sources CONFIGURE_DEPENDS tests/emulator/*.cpp)

set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-xc++;-O1;-g1;-fsanitize=alignment,bounds;-fno-sanitize-recover=all")
add_library(braid_cuda OBJECT ${cuda_sources} ${emulator_sources})
set_target_properties(braid_cuda PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(braid_cuda PRIVATE tests/emulator src)
target_compile_options(braid_cuda PRIVATE -Wall -Wno-unknown-pragmas -fno-strict-aliasing -fcf-protection=none)
target_sources(braid_core PRIVATE $<TARGET_OBJECTS:braid_cuda>)
target_link_libraries(braid_core PUBLIC ubsan stdc++)
