# What `braid --version` says of the back ends.
set(cpu_back_end baseline)
foreach(isa avx2 avx512)
  if(TARGET braid_cpu_${isa})
    string(APPEND cpu_back_end ", ${isa}")
  endif()
endforeach()

set(cuda_back_end "not built")
if(BRAID_CUDA_EMULATOR)
  set(cuda_back_end "emulated on the CPU")
elseif(TARGET braid_cuda)
  string(REPLACE ";" ", " cuda_back_end "${CMAKE_CUDA_COMPILER_VERSION}, for ${BRAID_CUDA_ARCHITECTURES}")
endif()

set(mpi_back_end "not built")
if(TARGET braid_mpi)
  set(mpi_back_end "${MPI_C_VERSION}, as a plug-in")
endif()

set_source_files_properties(src/cli/main.c PROPERTIES COMPILE_DEFINITIONS
  "CPU_BACK_END=\"${cpu_back_end}\";CUDA_BACK_END=\"${cuda_back_end}\";MPI_BACK_END=\"${mpi_back_end}\"")
