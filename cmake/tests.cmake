# Each tests/FOLDER/test_NAME.c is a program, build/tests/test_NAME. The other C files under tests/ make one library,
# which all of them link.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB helper_sources CONFIGURE_DEPENDS tests/*/*.c)
file(GLOB test_sources CONFIGURE_DEPENDS tests/*/test_*.c)
list(FILTER helper_sources EXCLUDE REGEX "/test_[^/]*$")

add_library(braid_test_helpers STATIC ${helper_sources})
target_include_directories(braid_test_helpers PUBLIC tests)
target_link_libraries(braid_test_helpers PUBLIC braid_core PkgConfig::CMOCKA)

foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE braid_test_helpers)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()

add_executable(braid_resident tests/support/resident.c tests/support/staged_exchange.c
  $<TARGET_OBJECTS:braid_commands>)
target_link_libraries(braid_resident PRIVATE braid_core)
target_link_options(braid_resident PRIVATE LINKER:--wrap=main,--wrap=nccl_open,--wrap=nccl_connect,--wrap=nccl_queue)
set_target_properties(braid_resident PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# A program looks for the MPI plug-in beside itself.
if(TARGET braid_mpi)
  add_dependencies(test_context_ranks braid_mpi)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  file(CREATE_LINK ../libbraid_mpi.so ${PROJECT_BINARY_DIR}/tests/libbraid_mpi.so SYMBOLIC)
endif()

if(BRAID_FUZZ)
  add_executable(fuzz tests/fuzz/libfuzzer.c)
  target_link_libraries(fuzz PRIVATE braid_test_helpers -fsanitize=fuzzer)
  set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
