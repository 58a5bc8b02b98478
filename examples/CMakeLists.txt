# A project of its own, against an installed Tonsor:
#
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples

cmake_minimum_required(VERSION 3.18)
project(outliers LANGUAGES C)

find_package(tonsor 0.1 REQUIRED)

add_executable(outliers outliers.c)
target_link_libraries(outliers PRIVATE tonsor::tonsor)
