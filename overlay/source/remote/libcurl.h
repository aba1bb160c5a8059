#pragma once

#include <curl/curl.h>

namespace graftfs {

// Loads libcurl at its first use. With its thirty libraries it would take most of the time that the
// program needs to start, and a local source needs none of them. Thread-safe.
void* find_in_libcurl(const char* name);

}  // namespace graftfs

// As in GRAFTFS_CURL(easy_init)().
#define GRAFTFS_CURL(name) \
  reinterpret_cast<decltype(&curl_##name)>(graftfs::find_in_libcurl("curl_" #name))
