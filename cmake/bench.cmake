# build/bench/kernels times the kernels one by one.
file(GLOB kernel_bench_sources CONFIGURE_DEPENDS bench/kernels/*.c)
add_executable(bench_kernels bench/kernels.c ${kernel_bench_sources})
target_link_libraries(bench_kernels PRIVATE braid_core)
set_target_properties(bench_kernels PROPERTIES OUTPUT_NAME kernels RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
