find_package(CURL REQUIRED)
pkg_check_modules(overlay_libraries REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp libxxhash sentencepiece)

foreach(part written derived inventory gguf mmproj mlx trainers)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS model/architectures/${part}.json)
  file(READ model/architectures/${part}.json ${part})
endforeach()
configure_file(model/architectures/table.h.in embedded/architecture_table.h @ONLY)

graftfs_sources(sources)
add_library(graftfs_overlay STATIC ${sources})
target_include_directories(graftfs_overlay SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded
                           ${CURL_INCLUDE_DIRS})
target_compile_definitions(graftfs_overlay PUBLIC GRAFTFS_VERSION="${PROJECT_VERSION}")
target_link_libraries(graftfs_overlay
  PUBLIC graftfs_base graftfs_codec PkgConfig::overlay_libraries
  PRIVATE ${CMAKE_DL_LIBS})
