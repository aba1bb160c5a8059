find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET GLOBAL re2)

graftfs_sources(sources)
add_library(graftfs_base STATIC ${sources})
target_link_libraries(graftfs_base
  PUBLIC graftfs_codec spdlog::spdlog Threads::Threads PkgConfig::re2 PRIVATE OpenSSL::Crypto)
