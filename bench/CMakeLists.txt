find_package(benchmark REQUIRED)

add_executable(kernel_bench kernels.cpp)
target_link_libraries(kernel_bench PRIVATE graftfs_codec benchmark::benchmark ${CMAKE_DL_LIBS})
target_compile_definitions(kernel_bench PRIVATE ${libggml_definition})
