#include "base/digest.h"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <charconv>
#include <cstring>

#include "base/error.h"

namespace graftfs {
namespace {

void check_openssl(int result) {
  if (result != 1) fail("OpenSSL cannot compute SHA-256");
}

// Looking the algorithm up for each hash would take longer than hashing a key.
const EVP_MD* sha256_algorithm() {
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return algorithm;
}

}  // namespace

std::string to_hex(const Digest& digest) { return fmt::format("{:02x}", fmt::join(digest, "")); }

std::optional<Digest> parse_digest(std::string_view hex) {
  Digest digest{};
  if (hex.size() != 2 * digest.size()) return std::nullopt;
  for (size_t i = 0; i < digest.size(); ++i) {
    const char* pair = hex.data() + 2 * i;
    if (std::from_chars(pair, pair + 2, digest[i], 16).ptr != pair + 2) return std::nullopt;
  }
  return digest;
}

Digest random_digest() {
  Digest digest{};
  if (::getentropy(digest.data(), digest.size()) != 0) fail("the kernel gives no random bytes");
  return digest;
}

uint64_t leading_bits(const Digest& digest) {
  uint64_t bits = 0;
  std::memcpy(&bits, digest.data(), sizeof bits);
  return bits;
}

Hasher::Hasher(bool is_sha1) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  check_openssl(context_ ? EVP_DigestInit_ex(context_.get(),
                                             is_sha1 ? EVP_sha1() : sha256_algorithm(), nullptr)
                         : 0);
}

Hasher& Hasher::update(ConstBytes bytes) {
  check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  return *this;
}

Hasher& Hasher::add(std::string_view text) { return add(text.size()).update(bytes_of(text)); }

Hasher& Hasher::add(uint64_t number) { return update(std::as_bytes(std::span(&number, 1))); }

Hasher& Hasher::add(const Digest& digest) { return update(std::as_bytes(std::span(digest))); }

Digest Hasher::finish() {
  Digest digest{};
  check_openssl(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
  return digest;
}

}  // namespace graftfs
