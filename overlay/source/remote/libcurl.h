#pragma once

#include <curl/curl.h>

#include <optional>

namespace graftfs {

// Loads libcurl at its first use. With its thirty libraries it would take most of the time that the
// program needs to start, and a local source needs none of them. Thread-safe.
void* find_in_libcurl(const char* name);

// What replaces libcurl's own file of trusted certificates where that is missing, as the wheel's
// is: the host's file, or null if it has none.
std::optional<const char*> certificates_unknown_to_libcurl();

}  // namespace graftfs

// As in GRAFTFS_CURL(easy_init)().
#define GRAFTFS_CURL(name) \
  reinterpret_cast<decltype(&curl_##name)>(graftfs::find_in_libcurl("curl_" #name))
