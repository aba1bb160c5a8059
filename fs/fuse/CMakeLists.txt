pkg_check_modules(fuse REQUIRED IMPORTED_TARGET GLOBAL fuse3>=3.14)
if(fuse_VERSION VERSION_LESS 3.17)
  message(STATUS "libfuse ${fuse_VERSION}: no kernel passthrough, which needs 3.17")
else()
  message(STATUS "libfuse ${fuse_VERSION}: with kernel passthrough")
endif()

# Boost.Interprocess has only headers.
find_path(boost_headers boost/interprocess/xsi_shared_memory.hpp REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS ../handover/*.cpp *.cpp ../keeper/*.cpp)
add_library(graftfs_fuse STATIC ${sources})
target_link_libraries(graftfs_fuse PUBLIC graftfs_fs PRIVATE PkgConfig::fuse)
target_include_directories(graftfs_fuse SYSTEM PRIVATE ${boost_headers})

set(GRAFTFS_FUSERMOUNT /usr/bin/fusermount3 CACHE FILEPATH "The system's setuid mount helper")
target_compile_definitions(graftfs_fuse PRIVATE GRAFTFS_FUSERMOUNT="${GRAFTFS_FUSERMOUNT}")
