# tonsor-mpi: the command's own objects, but for the one that knows MPI.
option(TONSOR_MPI "Also build tonsor-mpi, which shares a job among machines" OFF)
if(NOT TONSOR_MPI)
  return()
endif()

find_package(MPI 3.0 REQUIRED COMPONENTS C)
add_executable(tonsor-mpi src/cli/mpi.c "$<FILTER:$<TARGET_OBJECTS:tonsor>,EXCLUDE,/mpi\\.c\\.o$>")
target_compile_definitions(tonsor-mpi PRIVATE TONSOR_MPI)
target_link_libraries(tonsor-mpi PRIVATE $<TARGET_PROPERTY:tonsor,LINK_LIBRARIES> MPI::MPI_C)
target_link_options(tonsor-mpi PRIVATE $<TARGET_PROPERTY:tonsor,LINK_OPTIONS>)
add_dependencies(tonsor-mpi tonsor)

# A component of its own, so that the packages need no MPI.
include(GNUInstallDirs)
install(TARGETS tonsor-mpi COMPONENT mpi)
