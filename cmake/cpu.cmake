# The CPU kernels are written once, over src/kernels/cpu/vector.h, and compiled once for each instruction set.
# cpu_device_open picks among their tables.
set(cpu_folder ${PROJECT_SOURCE_DIR}/src/kernels/cpu)
set(cpu_shared_sources ${cpu_folder}/device.c ${cpu_folder}/tasks.c)
file(GLOB cpu_kernel_sources CONFIGURE_DEPENDS ${cpu_folder}/*.c)
list(REMOVE_ITEM cpu_kernel_sources ${cpu_shared_sources})
target_sources(braid_core PRIVATE ${cpu_shared_sources})

# Contraction is safe here: loop tails lie along columns, so every token meets the same instructions.
function(add_cpu_kernels isa)
  add_library(braid_cpu_${isa} OBJECT ${cpu_kernel_sources})
  target_link_libraries(braid_cpu_${isa} PRIVATE braid_settings)
  target_compile_definitions(braid_cpu_${isa} PRIVATE CPU_ISA="${isa}" CPU_KERNELS=cpu_kernels_${isa})
  target_compile_options(braid_cpu_${isa} PRIVATE -fno-math-errno ${ARGN})
  target_sources(braid_core PRIVATE $<TARGET_OBJECTS:braid_cpu_${isa}>)
endfunction()
# As a property of the sources, this comes after the project's own -ffp-contract=off.
set_source_files_properties(${cpu_kernel_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

# Checks of scopes and of pointers' arithmetic keep a product's sums out of registers, which makes a sanitised step five
# times as long. AddressSanitizer still checks each load and store of these files.
if(BRAID_SANITISE AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  set_property(SOURCE ${cpu_folder}/tile.c ${cpu_folder}/method_plain.c ${cpu_folder}/method_paired.c APPEND PROPERTY
    COMPILE_OPTIONS -O2 -fno-sanitize-address-use-after-scope -fno-sanitize=pointer-overflow,null,alignment,object-size)
endif()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)
endif()
