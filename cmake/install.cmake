# What `cmake --install` installs, and what a wheel holds.
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries go, under the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Libraries that were found outside the system's folders, such as those in .deps/, are used where they are.
set_target_properties(braid braid_shared PROPERTIES INSTALL_RPATH "${CMAKE_INSTALL_RPATH};${CMAKE_BUILD_RPATH}"
  INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD) # pip is building a wheel
  set(program_folder ${SKBUILD_SCRIPTS_DIR})
  set(library_folder braid)
  set(program_plugin_folder ${SKBUILD_DATA_DIR}/lib)
  set(data_folder ${SKBUILD_DATA_DIR}/share)
else()
  set(program_folder ${CMAKE_INSTALL_BINDIR})
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
  set(program_plugin_folder ${CMAKE_INSTALL_BINDIR}/../lib)
  set(data_folder ${CMAKE_INSTALL_DATADIR})
endif()

install(TARGETS braid RUNTIME DESTINATION ${program_folder})
install(TARGETS braid_shared EXPORT braid LIBRARY DESTINATION ${library_folder}
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

if(TARGET braid_mpi) # the library looks for it beside itself, and the program in ../lib
  set_target_properties(braid_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  cmake_path(NORMAL_PATH program_plugin_folder)
  set(plugin_folders ${library_folder} ${program_plugin_folder})
  list(REMOVE_DUPLICATES plugin_folders)
  foreach(folder ${plugin_folders})
    install(TARGETS braid_mpi LIBRARY DESTINATION ${folder})
  endforeach()
endif()

if(NOT CMAKE_CROSSCOMPILING)
  add_custom_command(TARGET braid POST_BUILD
    COMMAND braid completion bash > completion.bash
    COMMAND braid completion zsh > completion.zsh
    BYPRODUCTS completion.bash completion.zsh)
  install(FILES ${PROJECT_BINARY_DIR}/completion.bash DESTINATION ${data_folder}/bash-completion/completions RENAME braid)
  install(FILES ${PROJECT_BINARY_DIR}/completion.zsh DESTINATION ${data_folder}/zsh/site-functions RENAME _braid)
endif()

if(SKBUILD)
  return()
endif()

install(FILES include/braid.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# Both descriptions find the prefix from their own place, so it may be chosen when installing, or moved.
set_target_properties(braid_shared PROPERTIES EXPORT_NAME braid)
install(EXPORT braid NAMESPACE braid:: FILE braidConfig.cmake DESTINATION ${library_folder}/cmake/braid)
write_basic_package_version_file(braidConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/braidConfigVersion.cmake DESTINATION ${library_folder}/cmake/braid)

file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/braid.pc.in braid.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/braid.pc DESTINATION ${library_folder}/pkgconfig)
