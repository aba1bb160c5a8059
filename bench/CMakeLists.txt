find_package(benchmark REQUIRED)

add_executable(kernel_bench kernels.cpp)
target_link_libraries(kernel_bench PRIVATE graftfs_codec benchmark::benchmark)
