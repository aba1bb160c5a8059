#include "codec/safetensors.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace graftfs {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

struct StoredDtype {
  std::string_view name;
  uint64_t bytes_of_eight;
};

// In the format's ascending order.
constexpr std::array<StoredDtype, 22> kStoredDtypes{{
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
}};

std::string entry_json(std::string_view name, std::string_view dtype, std::string_view shape,
                       uint64_t begin, uint64_t end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, dtype,
                     shape, begin, end);
}

std::string bytes_json(std::string_view name, uint64_t begin, uint64_t end) {
  return entry_json(name, "U8", fmt::format("[{}]", end - begin), begin, end);
}

std::string braced(const std::string& members) { return "{" + members + "}"; }

std::string length_prefix(uint64_t length) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(length >> shift);
  return bytes;
}

std::string refusal_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

auto named(const std::string& name) { return Field(&HeaderEntry::name, name); }

TEST(Safetensors, EveryDtypeIsWrittenAndRead) {
  for (size_t rank = 0; rank < kStoredDtypes.size(); ++rank) {
    const auto [name, size] = kStoredDtypes[rank];
    SCOPED_TRACE(name);
    std::string json = braced(entry_json("t", name, "[2,4]", 0, size));
    const HeaderEntry entry = parse_header(json, size).entries.at(0);
    EXPECT_EQ(entry.dtype, static_cast<Dtype>(rank));
    EXPECT_EQ(entry.shape, (Shape{2, 4}));

    HeaderWriter writer({});
    writer.add("t", entry.dtype, entry.shape);
    while (json.size() % 8 != 0) json += ' ';
    EXPECT_EQ(std::move(writer).finish(), length_prefix(json.size()) + json);
  }
}

TEST(Safetensors, WritesMetadataFirstAndEscapesOnlyWhatJsonMust) {
  const std::string name = "é\"\\\n\x01/";
  HeaderWriter writer(Metadata{{"format", "pt"}});
  writer.add(name, Dtype::F32, {});
  writer.add("empty", Dtype::BF16, {0, 4});
  const std::string json = std::move(writer).finish().substr(8);
  EXPECT_EQ(json.substr(0, json.find_last_not_of(' ') + 1),
            braced(R"("__metadata__":{"format":"pt"},)" +
                   entry_json(R"(é\"\\\n\u0001/)", "F32", "[]", 0, 4) + "," +
                   entry_json("empty", "BF16", "[0,4]", 4, 4)));
  const Header header = parse_header(json, 4);
  EXPECT_THAT(header.entries, ElementsAre(named(name), named("empty")));
  EXPECT_THAT(header.metadata, ElementsAre(Pair("format", "pt")));
}

TEST(Safetensors, PadsTheHeaderToTheOffsetAskedFor) {
  for (const uint64_t remainder : {0, 8, 4088}) {
    const std::string start = HeaderWriter({}).finish(4096, remainder);
    EXPECT_EQ(start.size() % 4096, remainder);
    EXPECT_EQ(header_length(bytes_of(start), start.size()), start.size() - 8);
    EXPECT_THAT(parse_header(start.substr(8), 0).entries, IsEmpty());
  }
}

TEST(Safetensors, ReadsAnyOrderOfKeysAndUnalignedData) {
  const std::string json = R"( {"late": {"shape": [1], "data_offsets": [3, 7], "dtype": "F32"},)" +
                           bytes_json("early", 0, 3) + "}\n";
  EXPECT_THAT(parse_header(json, 7).entries, ElementsAre(named("early"), named("late")));
  for (const char* empty : {"{}", R"({"__metadata__":{}})", R"({"__metadata__":null})"})
    EXPECT_THAT(parse_header(empty, 0).metadata, IsEmpty());
}

TEST(Safetensors, RefusesBadHeadersWithTheCause) {
  const auto lone = [](std::string_view dtype, std::string_view shape, uint64_t end) {
    return braced(entry_json("t", dtype, shape, 0, end));
  };
  std::string many_axes = "[1";
  for (size_t axis = 0; axis < kMaxRank; ++axis) many_axes += ",1";
  const std::vector<std::tuple<std::string, uint64_t, std::string>> cases{
      {"", 0, "invalid JSON"},
      {"{}{}", 0, "invalid JSON"},
      {std::string("{}\0", 3), 0, "NUL"},
      {braced(bytes_json("\xff", 0, 1)), 1, "invalid JSON"},
      {"[]", 0, "not an object"},
      {R"({"t":1})", 0, "'t': its entry is not an object"},
      {R"({"t":{"dtype":"U8","shape":[0]}})", 0, "two data_offsets"},
      {R"({"t":{"dtype":"U8","shape":[0],"data_offsets":[0,0,0]}})", 0, "two data_offsets"},
      {R"({"t":{"x":)" + std::string(200, '['), 0, "nested over"},
      {R"({"__metadata__":{"step":1}})", 0, "object of strings"},
      {R"({"__metadata__":["pt"]})", 0, "object of strings"},
      {lone("bf16", "[1]", 2), 2, "unknown dtype 'bf16'"},
      {lone("U8", "[-1]", 1), 1, "whole numbers"},
      {lone("U8", "[1.0]", 1), 1, "whole numbers"},
      {lone("U8", "[[1]]", 1), 1, "whole numbers"},
      {lone("U8", "[18446744073709551616]", 0), 0, "whole numbers"},
      {lone("U8", many_axes + "]", 1), 1, "over 32 numbers"},
      {lone("U8", "[4294967296,4294967296]", 0), 0, "overflows"},
      {lone("F4", "[3]", 2), 2, "not a whole number of bytes"},
      {lone("F32", "[2]", 4), 4, "takes 8 bytes"},
      {braced(entry_json("t", "U8", "[1]", UINT64_MAX, 0)), 0, "its offsets are"},
      {braced(bytes_json(std::string(kMaxNameBytes + 1, 'n'), 0, 1)), 1, "name is longer"},
      {braced(bytes_json("a", 0, 2) + "," + bytes_json("a", 2, 4)), 4,
       "'a' is in the header twice"},
      {braced(bytes_json("a", 3, 4)), 4, "gap of 3 bytes before tensor 'a'"},
      {braced(bytes_json("a", 0, 3) + "," + bytes_json("b", 1, 4)), 4, "'b' overlaps"},
      {braced(bytes_json("a", 0, 9)), 4, "5 bytes are missing, from tensor 'a'"},
      {braced(bytes_json("a", 0, 4)), 10, "6 trailing bytes"},
  };
  for (const auto& bad : cases)
    EXPECT_THAT(refusal_of([&] { parse_header(std::get<0>(bad), std::get<1>(bad)); }),
                HasSubstr(std::get<2>(bad)))
        << std::get<0>(bad).substr(0, 100);
}

TEST(Safetensors, SaysWhatAFileIsInstead) {
  const auto verdict = [](std::string_view start, uint64_t file_size) {
    return refusal_of([&] { header_length(bytes_of(start), file_size); });
  };
  EXPECT_THAT(verdict("version https://git-lfs.github.com/spec/v1\n", 130), HasSubstr("LFS"));
  EXPECT_THAT(verdict("\n<!doctype html>", 900), HasSubstr("HTML"));
  EXPECT_THAT(verdict("PK\x03\x04 and more", 900), HasSubstr("zip"));
  EXPECT_THAT(verdict("GGUF and more", 900), HasSubstr("GGUF"));
  EXPECT_THAT(verdict("abc", 3), HasSubstr("only 3 bytes"));
  EXPECT_THAT(verdict(length_prefix(100), 50), HasSubstr("58 bytes of the header are missing"));
  EXPECT_THAT(verdict(length_prefix(100'000'001), kGiB), HasSubstr("limit of 100000000"));
  EXPECT_EQ(verdict(length_prefix(100'000'000), kGiB), "accepted");
  // This length begins with the byte '<'.
  EXPECT_EQ(verdict(length_prefix(60), 68), "accepted");
}

TEST(Safetensors, WritesNoHeaderOverTheLimit) {
  EXPECT_THAT(refusal_of([] { HeaderWriter({}).finish(kMaxHeaderBytes + 16); }),
              HasSubstr("over the format's limit"));
}

TEST(Safetensors, ReadsOnlyTheWeightMapOfAnIndex) {
  std::map<std::string, std::string> files;
  const auto read = [&](std::string_view json) {
    return refusal_of([&] {
      parse_index(json, [&](std::string&& name, std::string_view file) { files[name] = file; });
    });
  };
  EXPECT_EQ(read(R"({"metadata":{"a":"x"},"weight_map":{"b":"y","c":"z"}})"), "accepted");
  EXPECT_THAT(files, ElementsAre(Pair("b", "y"), Pair("c", "z")));
  EXPECT_THAT(read(R"({"metadata":{}})"), HasSubstr("no weight_map"));
  EXPECT_THAT(read(R"({"weight_map":{"a":1}})"), HasSubstr("must map"));
}

TEST(Safetensors, ListsEachEntryOnceWhereverTheJsonStopsBeingPlain) {
  for (const char* value :
       {R"("\n")", "\"é\"", "-1", "1.5", "1e3", "18446744073709551616", "null"}) {
    for (const std::string& json :
         {fmt::format(R"({{"a":[1,{}],"weight_map":{{"b":"y","c":"z"}}}})", value),
          fmt::format(R"({{"weight_map":{{"b":"y","c":"z"}},"a":{{"d":{}}}}})", value),
          std::string(R"({"weight_map":{"b":"y","\u0063":"z"}})")}) {
      std::string listed;
      parse_index(json,
                  [&](std::string&& name, std::string_view file) { (listed += name) += file; });
      EXPECT_EQ(listed, "bycz") << json;
    }
  }
  for (const char* rest :
       {"01}", "1,}", "[1,]}", "[1}}", "1 2}", "1}x", "1", "\"\t\"}", "\"\xff\"}"}) {
    const std::string json = std::string(R"({"weight_map":{},"a":)") + rest;
    EXPECT_THAT(refusal_of([&] { parse_index(json, nullptr); }), HasSubstr("invalid JSON")) << json;
  }
}

TEST(Safetensors, EscapesAnyByteAtAnyPlaceOfANameAndCountsIt) {
  for (int byte = 0; byte < 256; ++byte) {
    for (size_t place = 0; place < 19; ++place) {
      std::string name(19, 'a'), entry;
      name[place] = static_cast<char>(byte);
      const uint64_t size = UINT64_MAX >> (byte % 64);
      append_header_entry(entry, name, Dtype::U8, {9, 10}, size, size);
      const std::string quoted =
          nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
      ASSERT_EQ(entry, quoted + entry_json("", "U8", "[9,10]", size, size).substr(2));
      ASSERT_EQ(HeaderWriter::entry_bound(name, Dtype::U8, {9, 10}, size), 1 + entry.size());
    }
  }
}

}  // namespace
}  // namespace graftfs
