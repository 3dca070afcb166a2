cmake_minimum_required(VERSION 3.20)
project(braid VERSION 0.1.0 LANGUAGES C)

option(BRAID_CUDA "Build the CUDA back end where nvcc is found" ON)
option(BRAID_TESTS "Build the tests and benchmarks" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(cmake/sanitisers.cmake)

# Libraries that the scripts took from conda-forge. The run path also serves what is opened at run time.
if(EXISTS ${PROJECT_SOURCE_DIR}/.deps/libraries/conda-meta)
  list(APPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/.deps/libraries)
  list(APPEND CMAKE_BUILD_RPATH ${PROJECT_SOURCE_DIR}/.deps/libraries/lib)
endif()

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LINKED REQUIRED IMPORTED_TARGET json-c yaml-0.1 libpcre2-8 libutf8proc zlib libzstd libxxhash sleef)
find_path(CURL_HEADERS curl/curl.h REQUIRED) # the library itself is opened at run time

# What every C file of the project is compiled and linked with.
add_library(braid_settings INTERFACE)
target_include_directories(braid_settings INTERFACE include src)
target_include_directories(braid_settings SYSTEM INTERFACE ${CURL_HEADERS})
target_compile_definitions(braid_settings INTERFACE _GNU_SOURCE BRAID_VERSION="${PROJECT_VERSION}")
target_compile_options(braid_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wno-unused-parameter;-Wno-missing-field-initializers;-ffp-contract=off>")
target_link_libraries(braid_settings INTERFACE PkgConfig::LINKED OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER core_sources EXCLUDE REGEX "/src/(cli|comm/mpi|kernels/cpu|kernels/cuda)/")
add_library(braid_core STATIC ${core_sources})
target_link_libraries(braid_core PUBLIC braid_settings)
include(cmake/embed.cmake)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_library(braid_commands OBJECT ${cli_sources})
target_link_libraries(braid_commands PRIVATE braid_settings)
add_executable(braid $<TARGET_OBJECTS:braid_commands>)
target_link_libraries(braid PRIVATE braid_core)

file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.c)
add_library(braid_shared SHARED ${api_sources})
set_target_properties(braid_shared PROPERTIES OUTPUT_NAME braid C_VISIBILITY_PRESET default)
target_link_libraries(braid_shared PRIVATE braid_core)
target_link_options(braid_shared PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)

include(cmake/mpi.cmake)
include(cmake/version.cmake)
include(cmake/install.cmake)

if(BRAID_TESTS)
  include(cmake/tests.cmake)
  include(cmake/extending.cmake)
  include(cmake/bench.cmake)
endif()
