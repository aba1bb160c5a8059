#pragma once

#include <memory>

#include "overlay/source/remote/listing.h"

namespace graftfs {

// Compares a file's bytes, given in order, with the hash that the listing has for it.
class ContentCheck {
 public:
  explicit ContentCheck(const ListedFile& file);
  ContentCheck& update(ConstBytes bytes);
  // True too if the listing has no hash.
  bool matches();

 private:
  std::string expected_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace graftfs
