# Builds that stop at the first memory error or undefined behaviour. scripts/test --sanitised and scripts/fuzz use them.
option(BRAID_SANITISE "Compile the C code under AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(BRAID_FUZZ "The same, with libFuzzer's coverage and the program tests/fuzz; needs clang" OFF)
if(NOT BRAID_SANITISE AND NOT BRAID_FUZZ)
  return()
endif()

set(CMAKE_C_FLAGS_RELEASE "-O1 -g1")
set(sanitisers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${sanitisers};-DBRAID_SANITISED>")
add_link_options(${sanitisers})
if(BRAID_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link -Wno-pass-failed # checked loops cannot be vectorised
    -fsanitize-coverage-ignorelist=${PROJECT_SOURCE_DIR}/tests/fuzz/unwatched.txt)
endif()
