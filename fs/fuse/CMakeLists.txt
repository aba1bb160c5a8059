pkg_check_modules(fuse REQUIRED IMPORTED_TARGET GLOBAL fuse3>=3.14)
if(fuse_VERSION VERSION_LESS 3.17)
  message(STATUS "libfuse ${fuse_VERSION}: no kernel passthrough, which needs 3.17")
else()
  message(STATUS "libfuse ${fuse_VERSION}: with kernel passthrough")
endif()

graftfs_sources(sources)
add_library(graftfs_fuse STATIC ${sources})
target_link_libraries(graftfs_fuse PUBLIC graftfs_fs PRIVATE PkgConfig::fuse)

set(GRAFTFS_FUSERMOUNT /usr/bin/fusermount3 CACHE FILEPATH "The system's setuid mount helper")
target_compile_definitions(graftfs_fuse PRIVATE GRAFTFS_FUSERMOUNT="${GRAFTFS_FUSERMOUNT}")
