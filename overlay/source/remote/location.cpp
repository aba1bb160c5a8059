#include "overlay/source/remote/location.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <cctype>
#include <memory>

#include "base/file.h"
#include "overlay/source/remote/http.h"

namespace graftfs {
namespace {

constexpr std::string_view kHubScheme = "hf://";

// What follows hf:// for the same model, or nothing for any other URL.
std::string without_scheme(const std::string& url) {
  static const RE2 typed(R"(hf://(?:models/([^/]+/[^/].*)|(.*)))");
  static const RE2 page(
      R"((?i:https?://(?:www\.)?(?:huggingface|hf)\.co)/([^/?#@]+/[^/?#@]+))"
      R"((?:/(?:tree|blob|resolve)/(refs/pr/\d+|[^/?#]+)([^?#]*))?/*(?:[?#].*)?)");
  std::string repository, revision, path;
  if (RE2::FullMatch(url, typed, &repository, &path)) return repository + path;
  if (!RE2::FullMatch(url, page, &repository, &revision, &path) || revision.empty())
    return repository;
  revision = url_decode(revision);
  RE2::GlobalReplace(&revision, "/", "%2F");
  return repository + '@' + revision + url_decode(path);
}

}  // namespace

std::optional<HubLocation> HubLocation::parse(std::string_view text) {
  static const RE2 form(R"((\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@([^/]+))?(?:/(.*?))?/*)");
  static const RE2 not_a_model("^(datasets|spaces|buckets|collections)/");
  // Either would make the name of the repository's folder in the Hub cache ambiguous.
  static const RE2 forbidden(R"(--|\.\.)");
  static const RE2 encoded_slash("%2[Ff]");

  const bool bare = !is_url(text);
  const std::string rest = bare ? std::string(text) : without_scheme(std::string(text));
  HubLocation location;
  if (RE2::PartialMatch(rest, not_a_model) ||
      !RE2::FullMatch(rest, form, &location.repository, &location.revision, &location.subfolder) ||
      RE2::PartialMatch(location.repository, forbidden)) {
    return std::nullopt;
  }
  if (bare && location.revision.empty() &&
      (!location.subfolder.empty() || location.repository.ends_with(".safetensors") ||
       location.repository.ends_with(".gguf"))) {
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

}  // namespace graftfs
