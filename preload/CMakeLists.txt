# It is loaded into other people's programs, so it needs only libc, and is never sanitized. The
# fortified headers would define the very functions that it replaces.
graftfs_sources(sources)
add_library(graftfs_preload MODULE ${sources})
target_include_directories(graftfs_preload PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(graftfs_preload PRIVATE -O2 -fno-exceptions -fno-rtti -fno-sanitize=all
                       -U_FORTIFY_SOURCE -fvisibility=hidden -fvisibility-inlines-hidden
                       -ftls-model=initial-exec)
target_link_options(graftfs_preload PRIVATE -fno-sanitize=all
                    LINKER:--as-needed,-Bsymbolic-functions,-z,defs,-z,relro,-z,now)
target_link_libraries(graftfs_preload PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(graftfs_preload PROPERTIES OUTPUT_NAME graftfs-preload
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
