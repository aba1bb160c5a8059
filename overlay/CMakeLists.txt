find_package(CURL REQUIRED)
pkg_check_modules(overlay_libraries REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp libxxhash)

graftfs_sources(sources)
add_library(graftfs_overlay STATIC ${sources})
target_compile_definitions(graftfs_overlay PUBLIC GRAFTFS_VERSION="${PROJECT_VERSION}")
target_link_libraries(graftfs_overlay
  PUBLIC graftfs_base graftfs_codec PkgConfig::overlay_libraries
  PRIVATE CURL::libcurl)
