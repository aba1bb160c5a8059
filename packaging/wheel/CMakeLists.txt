# A wheel's data folder is installed as the prefix, so the program needs no launcher. Its libraries
# are in libexec, because `pip install --target` drops lib.
set(own_folder ${SKBUILD_DATA_DIR}/libexec/graftfs)
install(TARGETS graftfs DESTINATION ${SKBUILD_DATA_DIR}/bin)
install(TARGETS graftfs_api LIBRARY DESTINATION ${own_folder}
                            PUBLIC_HEADER DESTINATION ${SKBUILD_DATA_DIR}/include)
if(GRAFTFS_MOUNT)
  install(TARGETS graftfs_preload DESTINATION ${own_folder})
endif()
install(FILES ${man_page} DESTINATION ${SKBUILD_DATA_DIR}/share/man/man1)
install(FILES ../graftfs.bash RENAME graftfs
        DESTINATION ${SKBUILD_DATA_DIR}/share/bash-completion/completions)
install(FILES ../graftfs.zsh RENAME _graftfs
        DESTINATION ${SKBUILD_DATA_DIR}/share/zsh/site-functions)

if(GRAFTFS_CARRIED)
  set_target_properties(graftfs graftfs_api PROPERTIES SKIP_BUILD_RPATH ON INSTALL_RPATH ""
                                                       INSTALL_RPATH_USE_LINK_PATH OFF)
  # It is loaded at its first use, so auditwheel would not see it.
  file(REAL_PATH ${GRAFTFS_CARRIED}/lib/libcurl.so.4 libcurl)
  install(PROGRAMS ${libcurl} RENAME libcurl.so.4 DESTINATION ${own_folder})
  install(DIRECTORY ${GRAFTFS_CARRIED}/licenses DESTINATION ${SKBUILD_METADATA_DIR})
endif()
