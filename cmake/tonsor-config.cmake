# find_package(tonsor) gives the target tonsor::tonsor.

# The prefix is worked out from this folder, which may have been reached as /lib, a link to /usr/lib.
get_filename_component(_tonsor_dir "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
include("${_tonsor_dir}/tonsor-targets.cmake")
unset(_tonsor_dir)
