#include "overlay/source/remote/libcurl.h"

#include <dlfcn.h>
#include <unistd.h>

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

std::optional<const char*> certificates_unknown_to_libcurl() {
  const char* own = GRAFTFS_CURL(version_info)(CURLVERSION_NOW)->cainfo;
  if (own == nullptr || ::access(own, F_OK) == 0) return std::nullopt;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt",                 // Debian, Arch
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // RHEL, Fedora
                           "/etc/pki/tls/certs/ca-bundle.crt",                   // Amazon Linux
                           "/etc/ssl/ca-bundle.pem",                             // SUSE
                           "/etc/ssl/cert.pem"})
    if (::access(file, R_OK) == 0) return file;
  return nullptr;
}

}  // namespace graftfs
