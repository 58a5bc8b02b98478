# What `cmake --install` puts in place. Nothing in the tree knows its prefix, so it can be moved.
# The target `installable` builds all that this needs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(generated ${PROJECT_BINARY_DIR}/generated)

install(TARGETS tonsor)
install(DIRECTORY include/tonsor TYPE INCLUDE)

# ---- The library, and the files by which find_package and pkg-config know it

set_target_properties(tonsor_shared PROPERTIES EXPORT_NAME tonsor)
write_basic_package_version_file(${generated}/tonsor-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)

# install_library(FOLDER COMPONENT [EXCLUDE_FROM_ALL])
function(install_library folder component)
  set(part COMPONENT ${component} ${ARGN})
  install(TARGETS tonsor_shared EXPORT ${component} LIBRARY DESTINATION ${folder} ${part}
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT ${component} NAMESPACE tonsor:: FILE tonsor-targets.cmake
          DESTINATION ${folder}/cmake/tonsor ${part})
  install(FILES cmake/tonsor-config.cmake ${generated}/tonsor-config-version.cmake
          DESTINATION ${folder}/cmake/tonsor ${part})

  get_filename_component(pc_folder ${folder}/pkgconfig ABSOLUTE BASE_DIR ${CMAKE_INSTALL_PREFIX})
  file(RELATIVE_PATH pc_to_include ${pc_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/tonsor.pc.in ${generated}/${component}/tonsor.pc @ONLY)
  install(FILES ${generated}/${component}/tonsor.pc DESTINATION ${folder}/pkgconfig ${part})
endfunction()

install_library(${CMAKE_INSTALL_LIBDIR} library)

# ---- The manual

install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)

# install_printed(FILE FOLDER ARGUMENT...): what the program prints for these arguments.
macro(install_printed name folder)
  add_custom_command(OUTPUT ${generated}/${name} DEPENDS tonsor
                     COMMAND tonsor ${ARGN} > ${generated}/${name} VERBATIM)
  install(FILES ${generated}/${name} DESTINATION ${folder})
  list(APPEND printed ${generated}/${name})
endmacro()

set(printed "")
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  message(STATUS "No man page or completions: set CMAKE_CROSSCOMPILING_EMULATOR to have them")
else()
  install_printed(tonsor.1 ${CMAKE_INSTALL_MANDIR}/man1 manpage)
  install_printed(tonsor ${CMAKE_INSTALL_DATADIR}/bash-completion/completions completions bash)
  install_printed(_tonsor ${CMAKE_INSTALL_DATADIR}/zsh/site-functions completions zsh)
  install_printed(tonsor.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d completions fish)
endif()

add_custom_target(installable ALL DEPENDS ${printed})
add_dependencies(installable tonsor tonsor_shared)
if(TARGET tonsor-mpi)
  add_dependencies(installable tonsor-mpi)
endif()

# Only Debian and its kin name the architecture. The package describes the machine that builds it.
if(CMAKE_LIBRARY_ARCHITECTURE AND NOT CMAKE_CROSSCOMPILING
   AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
  include(cmake/deb.cmake)
endif()
