find_package(CLI11 REQUIRED)

graftfs_sources(sources)
add_executable(graftfs ${sources})
target_link_libraries(graftfs PRIVATE graftfs_fs CLI11::CLI11)
set_target_properties(graftfs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
