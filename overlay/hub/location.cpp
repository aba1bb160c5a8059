#include "overlay/hub/location.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <cctype>

#include "overlay/support/file.h"

namespace graftfs {

std::optional<HubLocation> HubLocation::parse(std::string_view text) {
  static const RE2 form(R"((\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@([^/]+))?(?:/(.*?))?/*)");
  // Either would make the name of the repository's folder in the Hub cache ambiguous.
  static const RE2 forbidden(R"(--|\.\.)");
  static const RE2 encoded_slash("%2[Ff]");

  const bool bare = !text.starts_with(kHubScheme);
  if (!bare) text.remove_prefix(kHubScheme.size());
  HubLocation location;
  if (!RE2::FullMatch(std::string(text), form, &location.repository, &location.revision,
                      &location.subfolder) ||
      RE2::PartialMatch(location.repository, forbidden)) {
    return std::nullopt;
  }
  if (bare && location.revision.empty() &&
      (!location.subfolder.empty() || location.repository.ends_with(".safetensors"))) {
    return std::nullopt;
  }
  if (location.revision.empty()) location.revision = "main";
  RE2::GlobalReplace(&location.revision, encoded_slash, "/");
  if (!is_plain_relative_path(location.revision)) return std::nullopt;
  if (!location.subfolder.empty() && !is_plain_relative_path(location.subfolder)) {
    return std::nullopt;
  }
  return location;
}

std::string HubLocation::text() const {
  return fmt::format("{}{}@{}{}{}", kHubScheme, repository, url_encode(revision),
                     subfolder.empty() ? "" : "/", subfolder);
}

bool is_git_hash(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string url_encode(std::string_view text, std::string_view keep) {
  constexpr std::string_view unreserved = "-._~";
  std::string encoded;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool plain = std::isalnum(byte) != 0 || unreserved.find(letter) != unreserved.npos ||
                       keep.find(letter) != keep.npos;
    encoded += plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

}  // namespace graftfs
