#include "overlay/plan/card_credits.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/plan/card_text.h"
#include "overlay/plan/provenance.h"
#include "overlay/plan/shared_folders.h"

namespace graftfs {
namespace {

// The Hub refuses a card with any other `license`.
constexpr std::string_view kHubLicences =
    R"(apache-2\.0|mit|(bigscience-|bigcode-|creativeml-)openrail-m|openrail(\+\+)?|unlicense)"
    R"(|bigscience-bloom-rail-1\.0|afl-3\.0|artistic-2\.0|bsl-1\.0|bsd(-[23]-clause|-3-clause-clear)?)"
    R"(|c-uda|cc|cc0-1\.0|cc-by-(2\.[05]|[34]\.0|sa-[34]\.0|nc-(sa-)?[234]\.0|nd-4\.0|nc-nd-[34]\.0))"
    R"(|cdla-(sharing-1|permissive-[12])\.0|wtfpl|ecl-2\.0|epl-[12]\.0|etalab-2\.0|eupl-1\.[12])"
    R"(|agpl-3\.0|gfdl|gpl(-[23]\.0)?|lgpl(-2\.1|-3\.0|-lr)?|isc|h-research|intel-research|lppl-1\.3c)"
    R"(|ms-pl|apple-(ascl|amlr)|mpl-2\.0|odc-by|odbl|openmdw-1\.0|osl-3\.0|postgresql|ofl-1\.1|ncsa)"
    R"(|zlib|pddl|deepfloyd-if-license|fair-noncommercial-research-license|llama(2|3(\.[123])?|4))"
    R"(|grok2-community|gemma|unknown|other)";

// Returns the address or the file that a source's card gives for its licence, or "".
std::string licence_link(const CreditedSource& source) {
  static const RE2 address(R"(https://[\w.-]+(/[\w./%+~#=-]*)?)");
  std::string link = publishable(source.card->text("license_link"));
  if (RE2::FullMatch(link, address)) return link;
  // The Hub knows only these two files.
  const std::string name = Path(link).lexically_normal();
  return is_one_of(name, {"LICENSE", "LICENSE.md"}) &&
                 std::ranges::count(source.licence_files, name, &ViewFile::path) > 0
             ? name
             : "";
}

}  // namespace

void find_licence_files(CreditedSource& source, FilesByPath& files) {
  const FolderPtr folder = source.origin.folder.lock();
  for (const std::string& name : folder->names()) {
    if (!is_licence_file(name)) continue;
    const DataPtr content = whole_file_data(folder->open(name));
    const std::string ending = Path(name).extension();
    ViewFilePtr file = plain_file(name, content);
    for (size_t number = 2; !is_same_file(*files.emplace(file->path, file).first->second, *file);
         ++number)
      file =
          plain_file(fmt::format("{}-{}{}", Path(name).stem().native(), number, ending), content);
    source.licence_files.push_back(files.at(file->path));
  }
}

std::string licence_keys(const std::vector<CreditedSource>& sources) {
  static const RE2 known(std::string{kHubLicences});
  static const RE2 foreign(R"(^[^a-z0-9]+|[^a-z0-9]+$)", RE2::Latin1);
  static const RE2 gap(R"([^a-z0-9.]+)", RE2::Latin1);
  constexpr size_t kLongestName = 100;
  std::vector<std::string> ids, names, links;
  const auto add_name = [&](const std::string& text) {
    std::string name = lower_case(publishable(text)).substr(0, kLongestName);
    RE2::GlobalReplace(&name, foreign, "");
    RE2::GlobalReplace(&name, gap, "-");
    add_once(names, name);
  };
  for (const CreditedSource& source : sources) {
    for (const std::string& licence : source.card->texts("license")) {
      const bool is_known = RE2::FullMatch(lower_case(licence), known);
      add_once(ids, is_known ? lower_case(licence) : "other");
      if (!is_known && source.card->text("license_name").empty()) add_name(licence);
    }
    add_name(source.card->text("license_name"));
    add_once(links, licence_link(source));
  }
  if (ids.empty()) return "";
  // One link would pass for that of all the licences.
  if (ids.size() > 1 || names.size() > 1 || links.size() > 1) links.clear();
  if (!names.empty()) names = {fmt::format("{}", fmt::join(names, "-and-"))};
  return yaml_key("license", ids) + yaml_key("license_name", names) +
         yaml_key("license_link", links);
}

std::string credits_table(const std::vector<CreditedSource>& sources) {
  constexpr size_t kMaxTextBytes = 200;
  if (sources.empty()) return "";
  std::string text = "| Made from | Licence |\n|---|---|\n";
  for (const CreditedSource& source : sources) {
    std::vector<std::string> terms;
    for (const char* key : {"license", "license_name"})
      for (const std::string& term : source.card->texts(key))
        add_once(terms, code_span(publishable(term).substr(0, kMaxTextBytes)));
    if (const std::string link = licence_link(source); is_url(link))
      terms.push_back(fmt::format("[terms]({})", link));
    for (const ViewFilePtr& file : source.licence_files)
      terms.push_back("see " + code_span(file->path));
    if (terms.empty()) terms.emplace_back("not stated");
    const auto hub = hub_location_of(source.origin.location);
    text +=
        fmt::format("| {} | {} |\n",
                    hub ? fmt::format("[`{0}`](https://huggingface.co/{0})", hub->repository)
                        : code_span(published_place(source.origin.word, source.origin.location)),
                    fmt::join(terms, ", "));
  }
  return text;
}

}  // namespace graftfs
