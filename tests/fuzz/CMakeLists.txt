graftfs_sources(sources)
add_executable(fuzzer ${sources})
target_link_libraries(fuzzer PRIVATE graftfs_fs)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

# Given files, libFuzzer runs each once. Only scripts/fuzz compiles in the coverage to search by.
file(GLOB folders CONFIGURE_DEPENDS seeds/*)
foreach(folder ${folders})
  cmake_path(GET folder FILENAME target)
  file(GLOB seeds CONFIGURE_DEPENDS ${folder}/*)
  add_test(NAME seeds_${target} COMMAND fuzzer --target=${target} ${seeds})
endforeach()
