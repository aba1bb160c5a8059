#include "overlay/source/remote/content_check.h"

#include <openssl/evp.h>

#include "overlay/source/remote/location.h"

namespace graftfs {

ContentCheck::ContentCheck(const ListedFile& file)
    : expected_(file.hash), context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const bool git = is_git_hash(expected_);
  if (!context_ || EVP_DigestInit(context_.get(), git ? EVP_sha1() : EVP_sha256()) != 1) {
    fail("OpenSSL cannot start a hash");
  }
  if (git) update(bytes_of(fmt::format("blob {}", file.size) + '\0'));
}

ContentCheck& ContentCheck::update(ConstBytes bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  return *this;
}

bool ContentCheck::matches() {
  Digest digest{};
  EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr);
  return to_hex(digest).starts_with(expected_);
}

}  // namespace graftfs
