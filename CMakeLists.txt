cmake_minimum_required(VERSION 3.22)
project(graftfs VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Mount a changed model as real files without copying it")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The program and the library share their objects. Hidden symbols keep those as quick as a program's.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

# Parsing the libraries' headers takes most of a file's time, so a release is built in batches.
if(NOT DEFINED CMAKE_UNITY_BUILD AND CMAKE_BUILD_TYPE STREQUAL "Release")
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 48 CACHE STRING "Files compiled together; 0 is a whole layer")

option(GRAFTFS_MOUNT "Build the commands that mount, which need libfuse" ON)
option(BUILD_TESTING "Build the tests" ON)
option(GRAFTFS_BENCHMARKS "Build the benchmark programs" OFF)
option(GRAFTFS_CODEC_ONLY "Build only the codec and its tests, as for a cross build" OFF)
option(GRAFTFS_WERROR "Treat warnings as errors" OFF)
set(GRAFTFS_CARRIED "" CACHE PATH "The prefix of the libraries that scripts/wheel puts in the wheel")
set(GRAFTFS_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

set(deps "${PROJECT_SOURCE_DIR}/.deps")
if(DEFINED ENV{GRAFTFS_DEPS})
  set(deps "$ENV{GRAFTFS_DEPS}")
endif()
# The tests and benchmarks load this oracle when they run.
set(libggml_definition GRAFTFS_LIBGGML="${deps}/llama.cpp/lib/libggml-base.so")

# Output bytes must not depend on whether the CPU can fuse a multiply and an add.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(GRAFTFS_WERROR)
  add_compile_options(-Werror)
endif()
if(GRAFTFS_SANITIZE)
  add_compile_options(-fsanitize=${GRAFTFS_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${GRAFTFS_SANITIZE})
  # The sanitizers' tables need many relocations, which a movable program applies at every start.
  string(APPEND CMAKE_EXE_LINKER_FLAGS " -no-pie")
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

# Every .cpp file below the calling folder.
macro(graftfs_sources variable)
  file(GLOB_RECURSE ${variable} CONFIGURE_DEPENDS *.cpp)
endmacro()

add_subdirectory(codec)
if(NOT GRAFTFS_CODEC_ONLY)
  add_subdirectory(base)
  add_subdirectory(overlay)
  add_subdirectory(fs)
  if(GRAFTFS_MOUNT)
    add_subdirectory(preload)
  endif()
  add_subdirectory(cli)
  add_subdirectory(api)
  add_subdirectory(packaging)
endif()
if(GRAFTFS_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
