# Only the parsers are built here, with coverage for libFuzzer. It needs clang; see scripts/fuzz.
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(parser_libraries REQUIRED IMPORTED_TARGET re2 yaml-cpp libxxhash libcrypto
                  libdeflate)

set(parsers
  codec/gguf.cpp codec/gguf_value.cpp
  codec/pickle.cpp codec/state_dict.cpp codec/torch_tensor.cpp codec/zip.cpp
  codec/dtype.cpp codec/safetensors.cpp
  fs/cache/records.cpp
  overlay/source/remote/block_log.cpp base/ranges.cpp
  overlay/source/file_names.cpp overlay/source/journal.cpp base/digest.cpp
  overlay/steps/keys.cpp overlay/steps/node.cpp overlay/model/pattern.cpp overlay/plan/recipe.cpp
  overlay/plan/paths.cpp overlay/plan/sweep.cpp overlay/plan/variables.cpp
  overlay/steps/numbers.cpp overlay/steps/yaml.cpp
  base/file.cpp base/fold.cpp base/json.cpp base/text.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)

add_library(graftfs_parsers STATIC entry.cpp ${parsers})
set_target_properties(graftfs_parsers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(graftfs_parsers PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(graftfs_parsers
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json PkgConfig::parser_libraries)
target_compile_options(graftfs_parsers PUBLIC -fsanitize=fuzzer-no-link)

foreach(target config gguf header index pattern pickle recipe record zip)
  add_executable(fuzz_${target} ${target}.cpp)
  target_link_libraries(fuzz_${target} PRIVATE graftfs_parsers)
  target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
endforeach()
