#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "base/bytes.h"

namespace graftfs {

// A SHA-256.
using Digest = std::array<uint8_t, 32>;

std::string to_hex(const Digest& digest);
std::optional<Digest> parse_digest(std::string_view hex);

// No other call gives the same digest, in any process.
Digest random_digest();
// Its first 64 bits.
uint64_t leading_bits(const Digest& digest);

class Hasher {
 public:
  // A SHA-1, for git's hashes, fills only the start of its digest.
  explicit Hasher(bool is_sha1 = false);
  // The bytes as they are, for hashing a file.
  Hasher& update(ConstBytes bytes);
  // Fields of a key. They are framed, so different lists of fields give different digests.
  Hasher& add(std::string_view text);
  Hasher& add(uint64_t number);
  Hasher& add(const Digest& digest);
  Digest finish();

 private:
  struct State;
  std::unique_ptr<State, void (*)(State*)> state_;
};

}  // namespace graftfs
