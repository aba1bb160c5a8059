find_package(CLI11 REQUIRED)

# The library takes the same flags.
add_library(graftfs_arguments STATIC arguments.cpp)
target_link_libraries(graftfs_arguments PUBLIC graftfs_fs PRIVATE CLI11::CLI11)

if(GRAFTFS_MOUNT)
  file(GLOB sources CONFIGURE_DEPENDS mount/*.cpp)
  add_library(graftfs_mount_commands STATIC ${sources})
  target_link_libraries(graftfs_mount_commands PRIVATE graftfs_fuse)
  add_dependencies(graftfs_mount_commands graftfs_preload)
else()
  add_library(graftfs_mount_commands STATIC without_mount.cpp)
  target_link_libraries(graftfs_mount_commands PRIVATE graftfs_fs)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(arguments|without_mount).cpp$")
add_executable(graftfs ${sources})
target_link_libraries(graftfs PRIVATE graftfs_mount_commands graftfs_arguments
                      graftfs_highway_runtime)
set_target_properties(graftfs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
