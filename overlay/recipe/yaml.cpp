#include <re2/re2.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include "base/bytes.h"
#include "base/text.h"
#include "overlay/recipe/node.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {

// Builds nodes from the parser's events, which lets it bound what aliases expand to.
class YamlBuilder final : public YAML::EventHandler {
 public:
  explicit YamlBuilder(const std::string& file) : file_(std::make_shared<std::string>(file)) {
    root_.file_ = file_;
  }

  Node take() { return std::move(root_); }

  Node node_at(const YAML::Mark& mark, Node::Kind kind) const {
    Node node;
    node.kind_ = kind;
    node.file_ = file_;
    // YAML typed after a flag has no lines to speak of.
    node.line_ = file_->starts_with("--") ? 0 : mark.line + 1;
    return node;
  }

 private:
  static constexpr uint64_t kMaxExpandedBytes = 64 * kMiB;

  struct Built {
    Node node;
    uint64_t bytes = sizeof(Node);
    size_t height = 0;
    YAML::anchor_t anchor = YAML::NullAnchor;
  };

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Node node = node_at(mark, Node::Kind::Null);
    // The parser marks a missing value at the next token, which may be lines further on.
    if (!open_.empty() && !open_.back().node.items_.empty() && open_.back().node.is_map())
      node.line_ = open_.back().node.items_.back().line_;
    add_new({.node = std::move(node), .anchor = anchor});
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    Node node = node_at(mark, Node::Kind::Scalar);
    if (!is_utf8(value)) node.refuse("'{:.80}' is not UTF-8; save the file as UTF-8", value);
    node.quoted_ = tag == "!" || tag == "tag:yaml.org,2002:str";
    if (!node.quoted_ && tag != "?") node.refuse("YAML tags such as '{}' mean nothing here", tag);
    node.text_ = value;
    add_new({std::move(node), sizeof(Node) + value.size(), 0, anchor});
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto known = anchors_.find(anchor);
    if (known == anchors_.end()) node_at(mark, Node::Kind::Null).refuse("an alias contains itself");
    add_new({known->second.node, known->second.bytes, known->second.height});
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open({.node = node_at(mark, Node::Kind::List), .anchor = anchor});
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open({.node = node_at(mark, Node::Kind::Map), .anchor = anchor});
  }

  void OnSequenceEnd() override { close(); }

  void OnMapEnd() override {
    pair_up(open_.back().node);
    close();
  }

  // An open map gathers its keys and values in turn, as items.
  static void pair_up(Node& map) {
    std::vector<Node> items = std::exchange(map.items_, {}), merged;
    std::set<std::string> keys;
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const Node& key = items[i];
      if (key.text() == "<<" && !key.quoted_) {
        std::ranges::move(items[i + 1].items(), std::back_inserter(merged));
      } else if (keys.insert(key.text_).second) {
        map.entries_.emplace_back(key, std::move(items[i + 1]));
      } else {
        key.refuse("the key '{}' appears twice", key.text_);
      }
    }
    for (const Node& other : merged) {
      for (const auto& entry : other.entries())
        if (keys.insert(entry.first.text_).second) map.entries_.push_back(entry);
    }
  }

  void open(Built built) {
    check_limits(built, built.bytes);
    open_.push_back(std::move(built));
  }

  void close() {
    Built built = std::move(open_.back());
    open_.pop_back();
    attach(std::move(built));
  }

  void add_new(Built built) {
    check_limits(built, built.bytes);
    attach(std::move(built));
  }

  void check_limits(const Built& built, uint64_t more_bytes) {
    bytes_ += more_bytes;
    if (bytes_ > kMaxExpandedBytes)
      built.node.refuse("the recipe expands to over {} MiB", kMaxExpandedBytes / kMiB);
    if (open_.size() + built.height > kMaxNesting)
      built.node.refuse("the recipe is nested over {} deep", kMaxNesting);
  }

  void attach(Built built) {
    if (built.anchor != YAML::NullAnchor) {
      check_limits(built, built.bytes);
      anchors_.insert_or_assign(built.anchor, built);
    }
    if (open_.empty()) {
      if (built.node.is_null()) return;
      if (!root_.is_null()) built.node.refuse("a recipe is one YAML document, but here is another");
      root_ = std::move(built.node);
      return;
    }
    Built& parent = open_.back();
    parent.bytes += built.bytes;
    parent.height = std::max(parent.height, built.height + 1);
    parent.node.items_.push_back(std::move(built.node));
  }

  std::shared_ptr<const std::string> file_;
  Node root_;
  std::vector<Built> open_;
  std::map<YAML::anchor_t, Built> anchors_;
  uint64_t bytes_ = 0;
};

namespace {

std::string_view syntax_hint(std::string_view yaml, int line) {
  // The parser reports this mistake on a later line, so the whole text is searched.
  if (yaml.find(":\u00a0") != std::string_view::npos)
    return "; a colon has a no-break space after it";
  for (; line > 0 && yaml.find('\n') != std::string_view::npos; --line)
    yaml.remove_prefix(yaml.find('\n') + 1);
  yaml = yaml.substr(0, yaml.find('\n'));
  if (yaml.starts_with("```")) return "; remove the Markdown fence";
  if (yaml.find('\t') < yaml.find_first_not_of(" \t")) return "; indent with spaces, not tabs";
  if (yaml.find('\\') != std::string_view::npos)
    return "; quote the pattern with single quotes, which keep a backslash";
  if (yaml.find_first_of("*{") != std::string_view::npos)
    return "; quote a pattern or path that holds * or {, as in \"*.bias\"";
  return "";
}

// JSON writes a character past U+FFFF as two escapes, which YAML takes only as one.
std::string with_surrogates_joined(std::string_view json) {
  static const RE2 escape(
      R"((?i)(?s)([^\\]*)(?:\\u(d[89ab][\da-f][\da-f])\\u(d[c-f][\da-f][\da-f])|(\\.)))",
      RE2::Latin1);
  re2::StringPiece rest(json.data(), json.size());
  std::string joined;
  for (std::string plain, high, low, other;
       RE2::Consume(&rest, escape, &plain, &high, &low, &other);) {
    const auto bits = [](const std::string& half) { return std::stoul(half, nullptr, 16) & 0x3ff; };
    joined += plain + other;
    if (other.empty()) joined += fmt::format("\\U{:08x}", 0x10000 + (bits(high) << 10 | bits(low)));
  }
  return joined.append(rest.data(), rest.size());
}

}  // namespace

Node Node::parse(std::string_view yaml, const std::string& file) {
  // The parser reports endless empty documents for some stray tokens.
  constexpr int kMaxDocuments = 16;
  // The parser holds all the tokens of a bracketed value at once, before our own limits apply.
  constexpr ptrdiff_t kMaxFlowValues = 200'000;
  if (std::ranges::count_if(yaml, [](char c) { return c == '[' || c == '{' || c == ','; }) >
      kMaxFlowValues)
    throw LocatedError(fmt::format("{}: it holds over {} values", file, kMaxFlowValues));
  YamlBuilder builder(file);
  std::string text =
      lower_case(file).ends_with(".json") ? with_surrogates_joined(yaml) : std::string(yaml);
  // The parser does not end a line at a lone CR, so a comment would swallow the steps after it.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream stream(text);
  try {
    YAML::Parser parser(stream);
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents)
      if (documents == kMaxDocuments) throw LocatedError(file + ": invalid YAML");
  } catch (const YAML::Exception& error) {
    builder.node_at(error.mark, Kind::Null)
        .refuse("invalid YAML: {}{}", error.msg, syntax_hint(text, error.mark.line));
  }
  return builder.take();
}

}  // namespace graftfs
