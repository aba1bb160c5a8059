include(GNUInstallDirs)

# A libfuse from outside the system must still be found after installing. CMake adds the folders
# of linked libraries by itself, but not those inside the project, such as .deps.
set(own_folders ${fuse_LIBRARY_DIRS})
list(REMOVE_ITEM own_folders ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
set_target_properties(graftfs_api PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(graftfs PROPERTIES INSTALL_RPATH "${own_folders}"
                                         INSTALL_RPATH_USE_LINK_PATH ON)
set(man_page ${CMAKE_CURRENT_BINARY_DIR}/graftfs.1)
add_custom_command(OUTPUT ${man_page} DEPENDS graftfs graftfs.1.in man_page.cmake VERBATIM
  COMMAND ${CMAKE_COMMAND} -Dprogram=$<TARGET_FILE:graftfs> -Dlibraries=${GRAFTFS_CARRIED}
          -Dversion=${PROJECT_VERSION} -Dpage=${man_page}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/man_page.cmake)
add_custom_target(man_page ALL DEPENDS ${man_page})
if(SKBUILD)
  add_subdirectory(wheel)
  return()
endif()
install(TARGETS graftfs graftfs_api)

find_program(gzip_program gzip REQUIRED)
add_custom_command(TARGET man_page POST_BUILD COMMAND ${gzip_program} -9nkf ${man_page} VERBATIM)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS changelog)
execute_process(COMMAND ${gzip_program} -9n INPUT_FILE ${CMAKE_CURRENT_SOURCE_DIR}/changelog
                OUTPUT_FILE ${CMAKE_CURRENT_BINARY_DIR}/changelog.gz COMMAND_ERROR_IS_FATAL ANY)

install(FILES ${man_page}.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES graftfs.bash RENAME graftfs
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES graftfs.zsh RENAME _graftfs
        DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
# It is loaded at its first use, so dpkg-shlibdeps does not see it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libcurl4)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_SOURCE_DIR}/triggers)
install(FILES lintian-overrides RENAME graftfs
        DESTINATION ${CMAKE_INSTALL_DATADIR}/lintian/overrides)
if(GRAFTFS_MOUNT)
  install(TARGETS graftfs_preload DESTINATION lib/graftfs)
  install(FILES graftfs@.service DESTINATION lib/systemd/system)
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", fuse3")
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_SOURCE_DIR}/postinst)
endif()
install(FILES copyright ${CMAKE_CURRENT_BINARY_DIR}/changelog.gz TYPE DOC)
install(DIRECTORY ../docs ../examples TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The graftfs project <graftfs@example.org>"
    CACHE STRING "The package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "mount changed language models without copying them")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
"A FUSE daemon that shows a grafted, stripped, renamed, merged or quantized
checkpoint as safetensors or GGUF files. They are made on read from the source
shards, and only computed tensors take room in a cache.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION otherosfs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
include(CPack)
