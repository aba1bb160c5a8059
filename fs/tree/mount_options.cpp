#include "fs/tree/mount_options.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

// What mount(8) and fstab pass to any file system. A mount is always ro, nosuid and nodev.
constexpr std::string_view kWithoutEffect[] = {
    "ro",       "rw",         "dev",         "nodev",         "suid",     "nosuid",
    "exec",     "symfollow",  "atime",       "noatime",       "relatime", "norelatime",
    "diratime", "nodiratime", "strictatime", "nostrictatime", "lazytime", "nolazytime",
    "iversion", "noiversion", "mand",        "nomand",        "defaults", "auto",
    "noauto",   "nofail",     "user",        "users",         "nouser",   "nousers",
    "owner",    "noowner",    "group",       "nogroup",       "_netdev",  "comment",
    "async",    "sync",       "dirsync",     "silent",        "loud",     "seclabel",
    "nonempty"};

constexpr std::string_view kSelinuxOptions[] = {"context", "fscontext", "defcontext",
                                                "rootcontext"};

uint32_t parse_number(const std::string& option, std::string_view text, int base = 10) {
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  if (error != std::errc() || end != text.end())
    fail("-o {}: expected {} number", option, base == 8 ? "an octal" : "a whole");
  return number;
}

std::chrono::seconds parse_seconds(const std::string& option, std::string_view text) {
  const std::chrono::seconds time(parse_number(option, text));
  if (time.count() == 0) fail("-o {}: it must be at least 1 second", option);
  return time;
}

}  // namespace

MountOptions parse_mount_options(const std::vector<std::string>& options) {
  MountOptions parsed;
  bool no_passthrough = false;
  const std::map<std::string_view, bool*> switches{
      {"allow_other", &parsed.allow_other},
      {"allow_root", &parsed.allow_root},
      {"auto_unmount", &parsed.auto_unmount},
      {"default_permissions", &parsed.default_permissions},
      {"noexec", &parsed.noexec},
      {"nosymfollow", &parsed.nosymfollow},
      {"nopassthrough", &no_passthrough}};
  for (const std::string& option : options) {
    const std::string name = option.substr(0, option.find('='));
    const std::string value = option.substr(std::min(option.size(), name.size() + 1));
    if (const auto found = switches.find(option); found != switches.end()) {
      *found->second = true;
    } else if (name == "fsname" && !value.empty()) {
      parsed.fsname = value;
    } else if (name == "uid") {
      parsed.uid = parse_number(option, value);
    } else if (name == "gid") {
      parsed.gid = parse_number(option, value);
    } else if (name == "umask") {
      parsed.umask = parse_number(option, value, 8);
    } else if (name == "settle") {
      parsed.settle = parse_seconds(option, value);
    } else if (name == "recovery") {
      parsed.recovery = parse_seconds(option, value);
    } else if (std::ranges::count(kSelinuxOptions, name) > 0 && !value.empty()) {
      parsed.selinux_labels.push_back(option);
    } else if (std::ranges::count(kWithoutEffect, name) == 0 &&
               !lower_case(name).starts_with("x-")) {
      std::vector<std::string_view> names{
          "fsname=", "uid=", "gid=", "umask=", "settle=", "recovery="};
      for (const auto& known : switches) names.push_back(known.first);
      fail("-o: unknown option '{}'{}", option, suggestion(option, names));
    }
  }
  parsed.passthrough = !no_passthrough;
  // Without it the kernel would not check the modes.
  parsed.default_permissions |= parsed.admits_others();
  return parsed;
}

}  // namespace graftfs
