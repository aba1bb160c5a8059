#include "overlay/source/remote/settings.h"

#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

// As Python's expanduser and expandvars: a variable that is not set stays as it is written.
Path path_variable(std::initializer_list<const char*> names, const Path& fallback) {
  static const RE2 variable(R"(((?s:.*?))(\$(?:(\w+)|\{([^}]*)\})))", RE2::Latin1);
  const std::string text = first_variable(names, fallback);
  re2::StringPiece rest(text);
  std::string path;
  if (text == "~" || text.starts_with("~/")) {
    path = first_variable({"HOME"});
    rest.remove_prefix(1);
  }
  for (std::string before, written, bare, braced;
       RE2::Consume(&rest, variable, &before, &written, &bare, &braced);) {
    const char* value = std::getenv((bare + braced).c_str());
    path += before + (value != nullptr ? value : written);
  }
  return path.append(rest.data(), rest.size());
}

bool flag_variable(std::initializer_list<const char*> names) {
  return RE2::FullMatch(first_variable(names), "(?i)1|on|yes|true");
}

std::chrono::seconds seconds_variable(const char* name, const char* fallback) {
  constexpr double kDay = 86'400;
  const std::string text = first_variable({name}, fallback);
  double count = 0;
  if (!RE2::FullMatch(text, R"((\d+(?:\.\d*)?))", &count) || count <= 0) {
    fail("{} is '{}'; set it to a number of seconds above 0", name, printable(text));
  }
  return std::chrono::seconds(std::lround(std::ceil(std::min(count, kDay))));
}

Path hub_home() {
  return path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
}

}  // namespace

HubToken HubToken::from_environment() {
  if (flag_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string origin = first_variable({"HF_TOKEN"}).empty() ? "HUGGING_FACE_HUB_TOKEN" : "HF_TOKEN";
  std::string text = first_variable({origin.c_str()});
  const Path file = path_variable({"HF_TOKEN_PATH"}, hub_home() / "token");
  if (text.empty() && ::access(file.c_str(), F_OK) == 0) {
    text = read_file(file, 64 * kKiB);
    origin = file;
  }
  // A line break inside would end the HTTP header that carries the token.
  std::string token;
  if (!RE2::FullMatch(text, R"(\x{FEFF}?\s*([[:graph:]]*)\s*)", &token)) {
    fail("{}: a Hub token is one word of ASCII; log in again with 'hf auth login'", origin);
  }
  return {token, origin};
}

HubSettings HubSettings::from_environment() {
  HubSettings settings{
      .endpoint = first_variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .user_cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() / "hub"),
      .offline = flag_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .ca_file = first_variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .ca_folder = first_variable({"SSL_CERT_DIR"}),
      .stall_timeout = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", "10"),
      .read_deadline = seconds_variable("GRAFTFS_READ_DEADLINE", "30"),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  return settings;
}

}  // namespace graftfs
