graftfs_sources(sources)
add_library(graftfs_api SHARED ${sources})
target_link_libraries(graftfs_api PRIVATE graftfs_arguments graftfs_highway_runtime)
target_include_directories(graftfs_api INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

# It stays loaded, since it has handlers for fork. See graftfs.cpp for __cxa_atexit.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(graftfs_api PRIVATE
                    LINKER:--version-script=${exports},-z,nodelete,--wrap=__cxa_atexit)
set_target_properties(graftfs_api PROPERTIES OUTPUT_NAME graftfs LINK_DEPENDS ${exports}
  PUBLIC_HEADER ${CMAKE_CURRENT_SOURCE_DIR}/graftfs.h LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# A wheel cannot hold the link from one name to the other.
if(NOT SKBUILD)
  set_target_properties(graftfs_api PROPERTIES SOVERSION 0)
endif()
