# The CUDA back end: compiled by nvcc, or for the emulator, or absent.
set(BRAID_CUDA_ARCHITECTURES "90a-real;80-virtual" CACHE STRING
  "GPUs to compile for: 90a-real is machine code for Hopper, 80-virtual is PTX for any other; native is the local GPU")
option(BRAID_CUDA_EMULATOR "Run the CUDA kernels on the CPU, slowly, to debug them" OFF)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/kernels/cuda/*.cu)

if(BRAID_CUDA_EMULATOR)
  include(cmake/emulator.cmake)
  return()
endif()

if(BRAID_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
endif()
if(NOT BRAID_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Building without CUDA")
  target_sources(braid_core PRIVATE src/kernels/cuda/absent.c)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 80) # for CMake's own test of the compiler
enable_language(CXX CUDA)

if(BRAID_CUDA_ARCHITECTURES STREQUAL "native")
  set(architecture_flags -arch=native)
else()
  # Spelled out here because CMake before 3.26 may not know the suffix of 90a.
  set(architecture_flags "")
  foreach(architecture ${BRAID_CUDA_ARCHITECTURES})
    string(REGEX REPLACE "-.*" "" number ${architecture})
    if(NOT architecture MATCHES "-virtual$")
      list(APPEND architecture_flags -gencode=arch=compute_${number},code=sm_${number})
    endif()
    if(NOT architecture MATCHES "-real$")
      list(APPEND architecture_flags -gencode=arch=compute_${number},code=compute_${number})
    endif()
  endforeach()
endif()

get_filename_component(cuda_toolkit ${CMAKE_CUDA_COMPILER} REALPATH)
get_filename_component(cuda_toolkit ${cuda_toolkit}/../.. ABSOLUTE)
find_library(CUDART_STATIC cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${cuda_toolkit}/lib64 REQUIRED)
get_filename_component(cuda_library_folder ${CUDART_STATIC} DIRECTORY)

function(add_cuda_objects target)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES
    CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE src)
  target_compile_options(${target} PRIVATE ${architecture_flags} -Xcompiler=-Wall -Xfatbin=-compress-all)
endfunction()

# The driver and cuBLASLt are opened at run time, so the program starts on a machine that has neither.
add_cuda_objects(braid_cuda ${cuda_sources})
target_compile_definitions(braid_cuda PRIVATE CUDA_LIBRARY_FOLDER="${cuda_library_folder}")
set_target_properties(braid_core PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
target_compile_definitions(braid_core PUBLIC BRAID_WITH_CUDA)
target_sources(braid_core PRIVATE $<TARGET_OBJECTS:braid_cuda>)
target_link_libraries(braid_core PUBLIC ${CUDART_STATIC} stdc++ rt pthread)

option(BRAID_RACECHECK_ONCE "Let scripts/sanitise-gpu give racecheck only the first launch of each kernel" OFF)
if(BRAID_RACECHECK_ONCE)
  add_cuda_objects(braid_first_launches tests/support/first_launches.cu)
  target_sources(braid_core PRIVATE $<TARGET_OBJECTS:braid_first_launches>)
  target_link_options(braid_core PUBLIC LINKER:--wrap=cudaLaunchKernelExC,--wrap=cuda_device_open)
endif()
