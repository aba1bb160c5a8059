#include "base/digest.h"

// OpenSSL 3 would have us use EVP, which runs the same code but takes 2 ms to set itself up.
#define OPENSSL_SUPPRESS_DEPRECATED

#include <fmt/format.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace graftfs {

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

struct Hasher::State {
  void hash(ConstBytes bytes) {
    is_sha1 ? SHA1_Update(&sha1, bytes.data(), bytes.size())
            : SHA256_Update(&sha256, bytes.data(), bytes.size());
  }
  void flush() { hash({pending.data(), std::exchange(pending_size, 0)}); }
  // Inlined, it copies a field of a fixed size without a call.
  [[gnu::always_inline]] void append(ConstBytes bytes) {
    if (bytes.size() > pending.size() - pending_size) {
      flush();
      hash(bytes);
    } else if (!bytes.empty()) {
      std::memcpy(&pending[pending_size], bytes.data(), bytes.size());
      pending_size += bytes.size();
    }
  }

  bool is_sha1;
  SHA_CTX sha1;
  SHA256_CTX sha256;
  // The fields of a key gather here, since a call of the library costs more than hashing one.
  std::array<std::byte, 256> pending;
  size_t pending_size = 0;
};

Hasher::Hasher(bool is_sha1) : state_(new State, [](State* state) { delete state; }) {
  state_->is_sha1 = is_sha1;
  is_sha1 ? SHA1_Init(&state_->sha1) : SHA256_Init(&state_->sha256);
}

Hasher& Hasher::update(ConstBytes bytes) {
  state_->append(bytes);
  return *this;
}

Hasher& Hasher::add(std::string_view text) { return add(text.size()).update(bytes_of(text)); }

Hasher& Hasher::add(uint64_t number) {
  state_->append(std::as_bytes(std::span(&number, 1)));
  return *this;
}

Hasher& Hasher::add(const Digest& digest) {
  state_->append(std::as_bytes(std::span(digest)));
  return *this;
}

Digest Hasher::finish() {
  Digest digest{};
  state_->flush();
  state_->is_sha1 ? SHA1_Final(digest.data(), &state_->sha1)
                  : SHA256_Final(digest.data(), &state_->sha256);
  return digest;
}

}  // namespace graftfs
