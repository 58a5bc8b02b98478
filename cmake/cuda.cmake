# libtonsor-cuda.so, the plug-in for NVIDIA GPUs. It is built where a suitable toolkit is found, and
# nothing else links to CUDA. The target `cuda` builds it, or says why it cannot.
#
# cuda_sources, cuda_unit and cuda_definitions are also for tests/cuda, which builds for the host.

set(TONSOR_CUDA AUTO CACHE STRING "Build the CUDA plug-in: AUTO, ON (or else fail) or OFF")
set(TONSOR_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "As CMake's CUDA_ARCHITECTURES")

include(GNUInstallDirs)
set(plugin_folder ${CMAKE_INSTALL_LIBDIR}/tonsor)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/*.cu)

# The sources are compiled as one unit, since CUDA's headers take far longer than they do.
set(cuda_unit ${PROJECT_BINARY_DIR}/generated/cuda_plugin.cu)
set(includes "")
foreach(source ${cuda_sources})
  get_filename_component(name ${source} NAME)
  string(APPEND includes "#include \"backend/cuda/${name}\"\n")
endforeach()
file(CONFIGURE OUTPUT ${cuda_unit} CONTENT "${includes}")

# The library refuses a plug-in that was built from other declarations than its own.
set(declarations "")
foreach(header backend/adamw.h backend/backend.h backend/delta_rule.h backend/mask.h
               backend/matrix.h backend/ops.h backend/training.h backend/cuda/cuda.h
               backend/cuda/plugin.h model/specs.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/${header})
  file(READ src/${header} text)
  string(APPEND declarations "${text}")
endforeach()
string(SHA256 hash "${declarations}")
string(SUBSTRING ${hash} 0 12 hash)
set(cuda_definitions TSR_CUDA_INTERFACE="${PROJECT_VERSION}-${hash}")

file(RELATIVE_PATH from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/tonsor)
set_property(SOURCE src/backend/cuda/cuda.c APPEND PROPERTY COMPILE_DEFINITIONS
             ${cuda_definitions} TSR_CUDA_FROM_COMMAND="${from_command}")
target_link_libraries(tonsor_dependencies INTERFACE ${CMAKE_DL_LIBS})

# Sets `obstacle` to what keeps the plug-in from being built, or to nothing.
macro(look_for_cuda)
  set(obstacle "")
  if(NOT TONSOR_CUDA)
    set(obstacle "TONSOR_CUDA is off")
  elseif(TONSOR_CUDA STREQUAL AUTO AND (SKBUILD OR TONSOR_SANITIZE OR CMAKE_CROSSCOMPILING))
    set(obstacle "a wheel, a sanitized build or a cross build needs TONSOR_CUDA=ON for it")
  else()
    find_package(CUDAToolkit 12 QUIET)
    if(NOT TARGET CUDA::cublas OR NOT TARGET CUDA::cusolver OR NOT CUDAToolkit_NVCC_EXECUTABLE)
      set(obstacle "CUDA 12 or later was not found, with nvcc, cuBLAS and cuSOLVER")
    elseif(NOT nvcc_works STREQUAL CUDAToolkit_NVCC_EXECUTABLE)
      try_nvcc()
    endif()
  endif()
endmacro()

# A toolkit may refuse the host's compiler or C library, or lack a header. enable_language would
# then stop the whole build.
macro(try_nvcc)
  set(probe ${PROJECT_BINARY_DIR}/generated/probe.cu)
  file(WRITE ${probe} "#include <cublas_v2.h>\n#include <cusolverDn.h>\nint main() {}\n")
  set(host_compiler "")
  if(CMAKE_CUDA_HOST_COMPILER)
    set(host_compiler -ccbin ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${host_compiler} -std=c++17 -arch=sm_90
                          ${probe} -o ${probe}.out
                  RESULT_VARIABLE status OUTPUT_FILE ${probe}.log ERROR_FILE ${probe}.log)
  if(status EQUAL 0)
    set(nvcc_works ${CUDAToolkit_NVCC_EXECUTABLE} CACHE INTERNAL "")
  else()
    set(obstacle "nvcc cannot build a small program, for the reason in ${probe}.log")
  endif()
endmacro()

look_for_cuda()
if(obstacle)
  if(TONSOR_CUDA AND NOT TONSOR_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "The CUDA plug-in cannot be built: ${obstacle}")
  endif()
  add_custom_target(cuda COMMAND ${CMAKE_COMMAND} -E echo "No CUDA plug-in: ${obstacle}" VERBATIM)
  return()
endif()

set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_ARCHITECTURES ${TONSOR_CUDA_ARCHITECTURES})
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE -O2) # Assertions stay on.

add_library(tonsor-cuda MODULE ${cuda_unit})
add_custom_target(cuda DEPENDS tonsor-cuda)
if(TONSOR_CUDA STREQUAL AUTO)
  set_target_properties(tonsor-cuda PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# These replace the project's options, which are for C. As there, nothing is fused unless it says so.
set(options --extended-lambda -fmad=false -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(TONSOR_WERROR)
  list(APPEND options -Werror=all-warnings -Xcompiler=-Werror -Xptxas=-warn-spills)
endif()
get_filename_component(library_folder ${CUDA_cublas_LIBRARY} DIRECTORY)
set_target_properties(tonsor-cuda PROPERTIES
  COMPILE_OPTIONS "${options}" LINK_OPTIONS "" CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static INSTALL_RPATH ${library_folder} BUILD_WITH_INSTALL_RPATH ON)
target_compile_definitions(tonsor-cuda PRIVATE ${cuda_definitions})
target_include_directories(tonsor-cuda PRIVATE include src)
target_link_libraries(tonsor-cuda PRIVATE CUDA::cublas CUDA::cusolver)
target_link_options(tonsor-cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs=ALL)

# A component of its own, so that the packages need no CUDA.
if(SKBUILD)
  set(plugin_folder tonsor)
endif()
install(TARGETS tonsor-cuda DESTINATION ${plugin_folder} COMPONENT cuda OPTIONAL)
