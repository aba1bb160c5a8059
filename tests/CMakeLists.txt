find_package(GTest REQUIRED)

set(property_cases 60)
if(GRAFTFS_SANITIZE)
  set(property_cases 20)
endif()

# One test program for each layer, from the folder of the same name.
function(graftfs_tests layer)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  add_executable(${layer}_tests ${sources})
  target_link_libraries(${layer}_tests PRIVATE graftfs_${layer} GTest::gmock_main ${ARGN})
  add_test(NAME ${layer} COMMAND ${layer}_tests --gtest_brief=1)
  set_tests_properties(${layer} PROPERTIES TIMEOUT 600
                       ENVIRONMENT "RC_PARAMS=seed=20261225 max_success=${property_cases}")
endfunction()

graftfs_tests(codec)
if(NOT GRAFTFS_CODEC_ONLY)
  find_library(rapidcheck_library rapidcheck REQUIRED)
  graftfs_tests(overlay ${rapidcheck_library})
  graftfs_tests(fs)
  if(GRAFTFS_MOUNT)
    graftfs_tests(fuse ${rapidcheck_library})
    add_dependencies(fuse_tests graftfs)
    target_compile_definitions(fuse_tests PRIVATE GRAFTFS_PROGRAM="$<TARGET_FILE:graftfs>")
    set_tests_properties(fuse PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
  endif()
endif()
