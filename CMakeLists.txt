cmake_minimum_required(VERSION 3.18)
project(tonsor VERSION 0.1.0 DESCRIPTION "Open, check, convert and cut LLM checkpoints" LANGUAGES C)

option(TONSOR_TESTS "Build the tests" OFF)
option(TONSOR_FUZZ "Build the fuzzer; needs Clang" OFF)
option(TONSOR_WERROR "Treat warnings as errors" OFF)
set(TONSOR_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1") # Assertions stay on.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes
                    -Wmissing-prototypes -Wvla -ffp-contract=off)
if(TONSOR_WERROR)
  add_compile_options(-Werror)
endif()
if(TONSOR_SANITIZE)
  add_compile_options(-fsanitize=${TONSOR_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TONSOR_SANITIZE})
  if(TONSOR_SANITIZE MATCHES "address")
    add_compile_definitions(TSR_EXACT_ALLOCATIONS)
    string(APPEND CMAKE_EXE_LINKER_FLAGS " -no-pie") # Relocating takes a fifth of a short run.
  endif()
endif()
if(TONSOR_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

include(cmake/dependencies.cmake)

# The loader that `drop --compact` writes is compiled in as a list of characters.
set(loader src/edit/drop/modeling_dropped.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${loader})
file(READ ${loader} loader_bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," loader_bytes "${loader_bytes}")
file(CONFIGURE OUTPUT generated/modeling_dropped.inc CONTENT "${loader_bytes}\n")

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/cli/[^/]*$")
# The CPU back end and the block codecs leave their plainest loops to the compiler's vectoriser.
file(GLOB cpu_sources CONFIGURE_DEPENDS src/backend/cpu/*.c src/kernel/block*.c)
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS
  "-fno-trapping-math;$<$<CONFIG:Release>:-O3>")
if(TONSOR_SANITIZE)
  # Optimising instrumented code takes longer than running it, but for these folders' inner loops.
  add_compile_options(-O0)
  set(hot_sources ${library_sources})
  list(FILTER hot_sources INCLUDE REGEX
       "/src/(backend|base|container|data|kernel|quant|tensor|tokenizer)/")
  set_property(SOURCE ${hot_sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
endif()
add_library(tonsor_objects OBJECT ${library_sources})
target_compile_definitions(tonsor_objects PRIVATE TSR_VERSION="${PROJECT_VERSION}")
target_include_directories(tonsor_objects PRIVATE include src ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(tonsor_objects PRIVATE tonsor_dependencies)

# The command and the tests link the static library; everyone else gets the shared one.
add_library(libtonsor STATIC $<TARGET_OBJECTS:tonsor_objects>)
add_library(tonsor_shared SHARED $<TARGET_OBJECTS:tonsor_objects>)
foreach(library libtonsor tonsor_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME tonsor)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE tonsor_dependencies)
endforeach()
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(tonsor_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                               LINK_DEPENDS ${exports})
target_link_options(tonsor_shared PRIVATE LINKER:--version-script=${exports})

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(tonsor ${command_sources})
target_link_libraries(tonsor PRIVATE libtonsor PkgConfig::JSON PkgConfig::UTF8PROC m)

include(cmake/cuda.cmake)
include(cmake/mpi.cmake)
include(cmake/python.cmake)
if(NOT SKBUILD) # A wheel has a layout of its own.
  include(cmake/install.cmake)
endif()

# For tests/interop, which looks for them beside the program.
foreach(driver logits gradients masks token_ids render_chats)
  add_executable(${driver} EXCLUDE_FROM_ALL tests/interop/${driver}.c)
  target_include_directories(${driver} PRIVATE src)
  target_link_libraries(${driver} PRIVATE libtonsor PkgConfig::JSON)
endforeach()

if(TONSOR_FUZZ)
  # The arithmetic parses nothing, and tracing its loops would slow the tests that share this build.
  set(arithmetic ${library_sources})
  list(FILTER arithmetic INCLUDE REGEX "/src/(backend|compress|engine|eval|kernel|solve)/|/cast\\.c$")
  set_property(SOURCE ${arithmetic} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
  add_executable(fuzzer fuzz/targets.c)
  target_include_directories(fuzzer PRIVATE src)
  target_link_libraries(fuzzer PRIVATE libtonsor PkgConfig::JSON -fsanitize=fuzzer)
endif()

if(TONSOR_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
