#include "overlay/report/recipe_schema.h"

#include <fmt/format.h>

#include <algorithm>

#include "overlay/plan/mean.h"
#include "overlay/plan/recipe.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

struct ValueKind {
  Takes takes;
  const char *name, *in_help;
  const char* schema;  // Null if the schema is built from keys.
};

// Text takes any scalar, since YAML reads `0` or `true` as another type unless it is quoted.
constexpr ValueKind kValueKinds[] = {
    {Takes::Text, "text", "text", R"({"type": ["string", "number", "boolean"]})"},
    {Takes::Texts, "texts", "text or a list",
     R"({"type": ["string", "number", "array"], "items": {"$ref": "#/definitions/text"}})"},
    {Takes::Patterns, "patterns", "a pattern or a list", R"({"$ref": "#/definitions/texts"})"},
    {Takes::Integer, "integer", "an integer", R"({"type": "integer"})"},
    {Takes::Integers, "integers", "a list of integers",
     R"({"type": ["integer", "array"], "items": {"type": "integer"}})"},
    {Takes::Number, "number", "a number", R"({"type": "number"})"},
    {Takes::Boolean, "boolean", "true or false", R"({"type": "boolean"})"},
    {Takes::Source, "source", "a source", nullptr},
    {Takes::Renames, "renames", "{PATTERN: TEMPLATE}",
     R"({"type": "object", "additionalProperties": {"$ref": "#/definitions/text"}})"},
    {Takes::Weights, "weights", "{SOURCE: NUMBER}",
     R"({"type": "object", "additionalProperties": {"anyOf": [{"type": "number"},
         {"$ref": "#/definitions/variable"}]}})"},
    {Takes::Map, "map", "a map", R"({"type": ["object", "null"]})"},
    {Takes::Any, "any", "any value", "{}"},
    {Takes::Steps, "steps", "a list of steps", nullptr},
    {Takes::Output, "output", "a map", nullptr},
    {Takes::Architecture, "architecture", "a map", nullptr}};

const ValueKind& kind_of(Takes takes) {
  return *std::ranges::find(kValueKinds, takes, &ValueKind::takes);
}

Json schema_of(Takes takes) {
  return {{"$ref", fmt::format("#/definitions/{}", kind_of(takes).name)}};
}

// JSON Schema's patterns have no flag to ignore case.
std::string in_either_case(const std::vector<std::string_view>& choices) {
  std::string pattern;
  for (const char c : fmt::format("^({})$", fmt::join(choices, "|")))
    pattern += c >= 'a' && c <= 'z' ? std::string{'[', c, static_cast<char>(c - 'a' + 'A'), ']'}
                                    : std::string{c};
  return pattern;
}

Json schema_of(const RecipeKey& key) {
  Json schema{{"description", key.help}};
  const Json own = key.choices.empty() ? schema_of(key.takes) : Json{{"enum", key.choices}};
  schema["anyOf"] = Json::array({own, {{"$ref", "#/definitions/variable"}}});
  if (key.takes == Takes::Texts && !key.choices.empty())
    schema["anyOf"].push_back({{"type", "array"}, {"items", own}});
  if (key.ignores_case)
    schema["anyOf"].push_back({{"type", "string"}, {"pattern", in_either_case(key.choices)}});
  return schema;
}

Json schema_of(const RecipeKeys& keys, const Json& type = "object") {
  Json schema{{"type", type}, {"additionalProperties", false}};
  for (const RecipeKey& key : keys) {
    schema["properties"][std::string(key.name)] = schema_of(key);
    if (key.fallback == kRequired) schema["required"].push_back(key.name);
  }
  return schema;
}

bool needs_no_value(const Step& step) {
  return step.form == Step::Form::KeysOrShort && step.keys.front().fallback != kRequired &&
         step.keys.front().fallback != kOptional;
}

Json schema_of(const Step& step) {
  RecipeKeys keys = step.keys;
  keys.push_back(optional_key());
  Json forms =
      Json::array({step.form == Step::Form::Renames ? schema_of(Takes::Renames) : schema_of(keys)});
  if (step.form == Step::Form::KeysOrShort) forms.push_back(schema_of(step.keys.front()));
  if (needs_no_value(step)) forms.push_back({{"type", "null"}});
  return {{"description", step.summary}, {"anyOf", forms}};
}

// `steps` is one step, a list of them, or nothing. A step that needs no value may be a bare name.
Json steps_schema() {
  Json call = schema_of(RecipeKeys{optional_key()}), bare = Json::array({nullptr});
  for (const Step& step : all_steps()) {
    call["properties"][std::string(step.name)] = schema_of(step);
    call["oneOf"].push_back({{"required", Json::array({step.name})}});
    if (needs_no_value(step)) bare.push_back(step.name);
  }
  const Json list{{"type", "array"}, {"items", schema_of(Takes::Steps)}};
  return {{"anyOf", Json::array({call, list, {{"enum", bare}}})}};
}

}  // namespace

std::string_view kind_in_words(Takes takes) { return kind_of(takes).in_help; }

RecipeKey optional_key() {
  return {"optional", Takes::Boolean, "false", "whether it may match no tensor"};
}

Json recipe_schema() {
  const DocumentKeys& keys = document_keys();
  Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "graftfs recipe"}};
  schema.update(schema_of(keys.view));
  schema["properties"]["views"] = {{"description", "several views, by their folders"},
                                   {"type", "object"},
                                   {"additionalProperties", schema_of(keys.view)}};
  schema["dependencies"]["views"]["maxProperties"] = 1;
  Json& definitions = schema["definitions"];
  for (const ValueKind& kind : kValueKinds)
    if (kind.schema != nullptr) definitions[kind.name] = Json::parse(kind.schema);
  definitions["variable"] = {{"type", "string"}, {"pattern", R"(\$\{.+\})"}};
  Json mean = schema_of(mean_keys().source);
  mean["properties"]["mean"]["anyOf"][0] = {
      {"if", {{"type", "array"}}},
      {"then", {{"items", schema_of(Takes::Source)}, {"minItems", 1}}},
      {"else", schema_of(mean_keys().folders)}};
  definitions["source"] = {
      {"if", {{"type", "object"}, {"required", Json::array({"merge_method"})}}},
      {"else",
       {{"if", {{"type", "object"}, {"required", Json::array({"mean"})}}},
        {"then", mean},
        {"else", schema_of(keys.source, Json::array({"string", "object"}))}}}};
  definitions["output"] = schema_of(keys.output, Json::array({"object", "null"}));
  definitions["architecture"] = schema_of(keys.architecture, Json::array({"object", "null"}));
  definitions["steps"] = steps_schema();
  return schema;
}

}  // namespace graftfs
