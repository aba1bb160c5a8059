# Cross-compiles for arm64 with Debian's toolchain, and runs tests under qemu-user.
# CMAKE_STAGING_PREFIX names the usr folder of the unpacked arm64 libraries: see scripts/test-arm64.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu
    -E LD_LIBRARY_PATH=${CMAKE_STAGING_PREFIX}/lib/aarch64-linux-gnu)

# CMake's trial builds read this file again, in the same environment.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CMAKE_STAGING_PREFIX)

# Never take a library of the host's.
set(CMAKE_FIND_ROOT_PATH ${CMAKE_STAGING_PREFIX})
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(ENV{PKG_CONFIG_PATH} "")
set(ENV{PKG_CONFIG_LIBDIR} ${CMAKE_STAGING_PREFIX}/lib/aarch64-linux-gnu/pkgconfig)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CMAKE_STAGING_PREFIX}/..)
