#include "overlay/model/pattern.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "base/error.h"

namespace graftfs {
namespace {

std::string renamed(const std::string& pattern, const std::string& into, std::string_view name) {
  const auto captures = Pattern(pattern).match(name);
  return captures ? Template(into).expand(*captures) : "no match";
}

// The definition, by trying every way to cut the name.
bool glob_matches(std::string_view pattern, std::string_view name) {
  if (pattern.empty()) return name.empty();
  if (pattern[0] == '*')
    return glob_matches(pattern.substr(1), name) ||
           (!name.empty() && glob_matches(pattern, name.substr(1)));
  return !name.empty() && pattern[0] == name[0] && glob_matches(pattern.substr(1), name.substr(1));
}

TEST(Pattern, StarsMatchAsDefinedAndCarryTheirText) {
  EXPECT_TRUE(rc::check([] {
    const auto text_from = [](const std::string& letters) {
      return *rc::gen::resize(7, rc::gen::container<std::string>(rc::gen::elementOf(letters)));
    };
    for (int tries = 0; tries < 30; ++tries) {
      const std::string pattern = "a" + text_from("a.+(\n**"), name = "a" + text_from("aa.+(\n");
      RC_ASSERT(renamed(pattern, pattern, name) ==
                (glob_matches(pattern, name) ? name : "no match"));
    }
  }));
}

TEST(Pattern, StarsAreGreedy) { EXPECT_EQ(renamed("*.*", "*|*", "a.b.c"), "a.b|c"); }

TEST(Pattern, FieldsStopAtDots) {
  EXPECT_EQ(renamed("{p}_lora_a", "{p}.A", "up_lora_a"), "up.A");
  EXPECT_EQ(renamed("{p}_lora_a", "{p}.A", "mlp.up_lora_a"), "no match");
}

TEST(Pattern, ExpressionsMatchWholeNames) {
  EXPECT_EQ(renamed(R"(re:h\.(\d+)\.(.*))", R"(\2.\1)", "h.12.bias"), "bias.12");
  EXPECT_EQ(renamed(R"(re:h\.\d+)", "x", "h.12.bias"), "no match");
}

TEST(Template, DoesArithmeticAndPads) {
  EXPECT_EQ(renamed("head.{i}", "head_{i-1:02}", "head.10"), "head_09");
  EXPECT_THROW(renamed("head.{i}", "head_{i+1}", "head.last"), Error);
  EXPECT_THROW(renamed("head.{i}", "head_{j}", "head.1"), Error);
}

}  // namespace
}  // namespace graftfs
