pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ../src)
  target_link_libraries(${name} PRIVATE libtonsor PkgConfig::CMOCKA PkgConfig::JSON z m
                                        Threads::Threads ${CMAKE_DL_LIBS})
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Its oracle goes through millions of elements, so it is optimised under the sanitizers too.
target_compile_options(test_tensor PRIVATE $<$<CONFIG:Release>:-O2>)
# Their references are loops of arithmetic, which a sanitized build would leave unoptimised.
set_source_files_properties(unit/test_quantizers.c unit/test_solvers.c unit/test_tensor.c
                            PROPERTIES COMPILE_OPTIONS -O2)

target_link_options(test_shape PRIVATE LINKER:--wrap=tsr_model_identify)

add_library(test_backends OBJECT backends/broken.c backends/sealed.c)
target_include_directories(test_backends PUBLIC ../src)
target_link_libraries(test_backends PUBLIC libtonsor PkgConfig::JSON)
foreach(name test_conformance test_engine test_quantizers test_solvers)
  target_link_libraries(${name} PRIVATE test_backends)
endforeach()

# The command's own objects, with those back ends as devices. tests/cli/backend looks for it here.
add_executable(tonsor-sealed backends/open.c $<TARGET_OBJECTS:tonsor>)
target_link_libraries(tonsor-sealed PRIVATE test_backends $<TARGET_PROPERTY:tonsor,LINK_LIBRARIES>)
target_link_options(tonsor-sealed PRIVATE LINKER:--wrap=tsr_backend_open,--wrap=tsr_find_devices)
add_dependencies(tonsor-sealed tonsor)

# Preloaded into the program by tests/harness/faults.py, which looks for it here.
add_library(faults MODULE faults/shim.c)
target_compile_options(faults PRIVATE -fno-sanitize=all)
target_link_options(faults PRIVATE -fno-sanitize=all)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})

option(TONSOR_CUDA_STANDINS "Also build the CUDA plug-in for the host; needs a C++ compiler" OFF)
if(TONSOR_CUDA_STANDINS)
  add_subdirectory(cuda EXCLUDE_FROM_ALL)
endif()
