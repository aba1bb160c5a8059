#include "overlay/source/remote/libcurl.h"

#include <dlfcn.h>

#include "base/error.h"

namespace graftfs {

void* find_in_libcurl(const char* name) {
  static void* const library = [] {
    void* opened = ::dlopen("libcurl.so.4", RTLD_LAZY);
    if (opened == nullptr) fail("a source on the Hub needs libcurl: {}", ::dlerror());
    return opened;
  }();
  void* function = ::dlsym(library, name);
  if (function == nullptr) fail("libcurl is too old: {}", ::dlerror());
  return function;
}

}  // namespace graftfs
