graftfs_sources(sources)
list(FILTER sources EXCLUDE REGEX "/fs/(handover|fuse|keeper)/[^/]*$")
add_library(graftfs_fs STATIC ${sources})
target_link_libraries(graftfs_fs PUBLIC graftfs_overlay)

if(GRAFTFS_MOUNT)
  add_subdirectory(fuse)
endif()
