find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET GLOBAL libhwy)
pkg_check_modules(deflate REQUIRED IMPORTED_TARGET GLOBAL libdeflate)

graftfs_sources(sources)
list(FILTER sources EXCLUDE REGEX "/highway_runtime.cpp$")
add_library(graftfs_codec STATIC ${sources})
target_include_directories(graftfs_codec PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(graftfs_codec PUBLIC fmt::fmt nlohmann_json::nlohmann_json PkgConfig::hwy
                      PRIVATE PkgConfig::deflate)

# Highway compiles a kernel by including its file once per target, which a unity build would
# break. Unoptimised intrinsics are too slow even for tests. A short loop that crosses a cache
# line runs up to 1.7 times slower, so without alignment the speed would depend on the link order.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                  COMPILE_OPTIONS "-O2;-falign-loops=64")

# The kernels need a lane count known at compile time, which SVE lacks; NEON runs on those CPUs.
# SSSE3 would only add compile time. Public, so that tests list the same targets.
set(disabled "HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128")
if(GRAFTFS_SANITIZE)
  # An instrumented target takes a minute to compile.
  string(APPEND disabled "|HWY_SSE4|HWY_AVX3")
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O1)
endif()
target_compile_definitions(graftfs_codec PUBLIC "HWY_DISABLED_TARGETS=(${disabled})")

# The program starts sooner without this version's library. The tests keep it, to choose targets,
# and so does the wheel, whose static library brings only what is called.
add_library(graftfs_highway_runtime INTERFACE)
if(hwy_VERSION VERSION_EQUAL 1.0.3 AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64"
   AND NOT GRAFTFS_CARRIED)
  target_sources(graftfs_highway_runtime INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/highway_runtime.cpp)
  target_link_options(graftfs_highway_runtime INTERFACE LINKER:--as-needed)
  target_compile_definitions(graftfs_codec INTERFACE GRAFTFS_OWN_HIGHWAY_RUNTIME)
endif()
