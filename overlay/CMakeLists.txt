find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(overlay_libraries REQUIRED IMPORTED_TARGET GLOBAL re2 yaml-cpp libxxhash)

graftfs_sources(sources)
add_library(graftfs_overlay STATIC ${sources})
target_compile_definitions(graftfs_overlay PUBLIC GRAFTFS_VERSION="${PROJECT_VERSION}")
target_link_libraries(graftfs_overlay
  PUBLIC graftfs_codec spdlog::spdlog Threads::Threads PkgConfig::overlay_libraries
  PRIVATE CURL::libcurl OpenSSL::Crypto)
