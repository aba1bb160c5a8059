find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET GLOBAL re2)

graftfs_sources(sources)
add_library(graftfs_base STATIC ${sources})
target_include_directories(graftfs_base PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(graftfs_base PRIVATE OpenSSL::Crypto
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json spdlog::spdlog Threads::Threads PkgConfig::re2)
