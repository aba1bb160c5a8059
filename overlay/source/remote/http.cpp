#include "overlay/source/remote/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <exception>
#include <new>
#include <utility>

#include "base/text.h"

namespace graftfs {
namespace {

// Loads libcurl at its first use. With its thirty libraries it would take most of the time that the
// program needs to start, and a local source needs none of them. Thread-safe.
void* find_in_libcurl(const char* name) {
  static void* const library = [] {
    void* opened = ::dlopen("libcurl.so.4", RTLD_LAZY);
    if (opened == nullptr) fail("a source on the Hub needs libcurl: {}", ::dlerror());
    return opened;
  }();
  void* function = ::dlsym(library, name);
  if (function == nullptr) fail("libcurl is too old: {}", ::dlerror());
  return function;
}

// As in GRAFTFS_CURL(easy_init)().
#define GRAFTFS_CURL(name) reinterpret_cast<decltype(&curl_##name)>(find_in_libcurl("curl_" #name))

// What replaces libcurl's own file of trusted certificates where that is missing, as the wheel's
// is: the host's file, or null if it has none.
std::optional<const char*> certificates_unknown_to_libcurl() {
  const char* own = GRAFTFS_CURL(version_info)(CURLVERSION_NOW)->cainfo;
  if (own == nullptr || ::access(own, F_OK) == 0) return std::nullopt;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt",                 // Debian, Arch
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // RHEL, Fedora
                           "/etc/pki/tls/certs/ca-bundle.crt",                   // Amazon Linux
                           "/etc/ssl/ca-bundle.pem",                             // SUSE
                           "/etc/ssl/cert.pem"})
    if (::access(file, R_OK) == 0) return file;
  return nullptr;
}

constexpr long kConnectSeconds = 10;
constexpr long kReceiveBufferBytes = 256 * kKiB;
constexpr size_t kMaxResponseHeaderBytes = 256 * kKiB;
// A short unwanted body is read to its end, since breaking off costs the connection.
constexpr size_t kMaxUnwantedBodyBytes = 16 * kKiB;

std::string url_part(CURLU* url, CURLUPart which, unsigned flags = 0) {
  char* part = nullptr;
  if (GRAFTFS_CURL(url_get)(url, which, &part, flags) != CURLUE_OK) return {};
  const std::unique_ptr<char, void (*)(void*)> owner(part, GRAFTFS_CURL(free));
  return part;
}

// What libcurl's callbacks share during one request.
struct HttpExchange {
  const Receiver& receiver;
  HttpResponse response;
  size_t header_bytes = 0, unwanted_bytes = 0;
  bool started = false, stopped = false;
  std::exception_ptr error;

  bool on_header(std::string_view line) {
    static const RE2 status_line(R"(HTTP/\S+ (\d{3})(?s:.*))", RE2::Latin1);
    static const RE2 field(R"(([^:\s]+):\s*(.*?)\s*)", RE2::Latin1);
    header_bytes += line.size();
    const std::string text(line);
    std::string name, value;
    if (RE2::FullMatch(text, status_line, &response.status)) {
      response.headers.clear();
    } else if (RE2::FullMatch(text, field, &name, &value)) {
      std::string& joined = response.headers[lower_case(name)];
      if (joined != value) joined += joined.empty() ? value : ", " + value;
    }
    return header_bytes <= kMaxResponseHeaderBytes;
  }

  bool on_body(std::string_view bytes) {
    if (response.succeeded()) {
      start();
      stopped = !receiver.take(bytes_of(bytes));
    } else {
      unwanted_bytes += bytes.size();
      stopped = unwanted_bytes > kMaxUnwantedBodyBytes;
    }
    return !stopped;
  }

  void start() {
    if (!std::exchange(started, true)) receiver.start(response);
  }

  // No exception may unwind through libcurl.
  template <bool (HttpExchange::*method)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t size, void* self) noexcept {
    auto& exchange = *static_cast<HttpExchange*>(self);
    try {
      return (exchange.*method)({data, size}) ? size : 0;
    } catch (...) {
      exchange.error = std::current_exception();
      return 0;
    }
  }
};

// Zero is libcurl's "no limit".
long timeout_milliseconds(Deadline deadline) {
  if (deadline == kNoDeadline) return 0;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now());
  return std::max<long>(1, left.count());
}

}  // namespace

std::optional<Url> Url::parse(const std::string& reference, const Url* base) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(GRAFTFS_CURL(url)(),
                                                     GRAFTFS_CURL(url_cleanup));
  if (!url) throw std::bad_alloc();
  if (base != nullptr) GRAFTFS_CURL(url_set)(url.get(), CURLUPART_URL, base->text.c_str(), 0);
  if (reference.empty() ||
      GRAFTFS_CURL(url_set)(url.get(), CURLUPART_URL, reference.c_str(), 0) != CURLUE_OK) {
    return std::nullopt;
  }
  const std::string scheme = url_part(url.get(), CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return std::nullopt;
  return Url{url_part(url.get(), CURLUPART_URL),
             fmt::format("{}://{}:{}", scheme, lower_case(url_part(url.get(), CURLUPART_HOST)),
                         url_part(url.get(), CURLUPART_PORT, CURLU_DEFAULT_PORT))};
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

std::string url_decode(const std::string& text) {
  int length = 0;
  const std::unique_ptr<char, void (*)(void*)> decoded(
      GRAFTFS_CURL(easy_unescape)(nullptr, text.c_str(), 0, &length), GRAFTFS_CURL(free));
  return {decoded.get(), static_cast<size_t>(length)};
}

std::string HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

Http::Http(const HubSettings& settings) : settings_(settings) {
  static const CURLcode started = GRAFTFS_CURL(global_init)(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) fail("cannot start libcurl: {}", GRAFTFS_CURL(easy_strerror)(started));
}

Http::Handle Http::take_handle() {
  const std::lock_guard lock(mutex_);
  if (!idle_.empty()) {
    Handle handle = std::move(idle_.back());
    idle_.pop_back();
    return handle;
  }
  Handle handle(GRAFTFS_CURL(easy_init)(), GRAFTFS_CURL(easy_cleanup));
  if (!handle) throw std::bad_alloc();
  CURL* curl = handle.get();
  const auto set = GRAFTFS_CURL(easy_setopt);
  set(curl, CURLOPT_NOSIGNAL, 1L);
  set(curl, CURLOPT_USERAGENT, "graftfs/" GRAFTFS_VERSION);
  set(curl, CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  set(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(curl, CURLOPT_LOW_SPEED_TIME, long{settings_.stall_timeout.count()});
  set(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(curl, CURLOPT_HEADERFUNCTION, &HttpExchange::callback<&HttpExchange::on_header>);
  set(curl, CURLOPT_WRITEFUNCTION, &HttpExchange::callback<&HttpExchange::on_body>);
  if (const auto file = certificates_unknown_to_libcurl()) {
    set(curl, CURLOPT_CAINFO, *file);
    set(curl, CURLOPT_PROXY_CAINFO, *file);
  }
  if (!settings_.ca_file.empty()) set(curl, CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_folder.empty()) {
    set(curl, CURLOPT_CAPATH, settings_.ca_folder.c_str());
  }
  return handle;
}

HttpResponse Http::get(const Url& url, const std::vector<std::string>& headers, Deadline deadline,
                       const Receiver& receiver) {
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> list(nullptr, GRAFTFS_CURL(slist_free_all));
  for (const std::string& header : headers) {
    curl_slist* head = GRAFTFS_CURL(slist_append)(list.get(), header.c_str());
    if (head == nullptr) throw std::bad_alloc();
    if (!list) list.reset(head);
  }
  HttpExchange exchange{receiver};
  Handle handle = take_handle();
  CURL* curl = handle.get();
  const auto set = GRAFTFS_CURL(easy_setopt);
  set(curl, CURLOPT_URL, url.text.c_str());
  set(curl, CURLOPT_HTTPHEADER, list.get());
  set(curl, CURLOPT_TIMEOUT_MS, timeout_milliseconds(deadline));
  set(curl, CURLOPT_HEADERDATA, &exchange);
  set(curl, CURLOPT_WRITEDATA, &exchange);
  const CURLcode code = GRAFTFS_CURL(easy_perform)(curl);
  long sent = 0;
  GRAFTFS_CURL(easy_getinfo)(curl, CURLINFO_REQUEST_SIZE, &sent);
  set(curl, CURLOPT_HTTPHEADER, nullptr);
  {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(handle));
  }

  if (exchange.error) std::rethrow_exception(exchange.error);
  if (code != CURLE_OK && !exchange.stopped) {
    throw ConnectionError(fmt::format("{}: {}", url.origin, GRAFTFS_CURL(easy_strerror)(code)),
                          sent > 0);
  }
  if (exchange.response.succeeded()) exchange.start();
  return std::move(exchange.response);
}

}  // namespace graftfs
