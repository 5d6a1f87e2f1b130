// Names that travel with a call, and the JSON in which they reach Python.
#pragma once

#include <charconv>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace safeops {

// An immutable string that is cheap to copy, and free if it is a literal. Empty stands for None.
class Text {
 public:
  Text() = default;
  template <size_t kSize>
  Text(const char (&literal)[kSize]) : view_(literal, kSize - 1) {}
  explicit Text(std::string text) : owner_(std::make_shared<const std::string>(std::move(text))), view_(*owner_) {}

  explicit operator bool() const { return !view_.empty(); }
  std::string_view view() const { return view_; }

 private:
  std::shared_ptr<const std::string> owner_;
  std::string_view view_;
};

namespace json {

// Already JSON. Empty stands for null.
struct Encoded {
  std::string_view text;
};

inline void append_string(std::string& out, std::string_view text) {
  out += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ') {
      (out += "\\u00") += {"0123456789abcdef"[letter >> 4], "0123456789abcdef"[letter & 15]};
    } else {
      out += letter;
    }
  }
  out += '"';
}

template <class T>
void append(std::string& out, const T& value) {
  if constexpr (std::is_same_v<T, Encoded>) {
    out += value.text.empty() ? "null" : value.text;
  } else if constexpr (std::is_same_v<T, Text>) {
    value ? append_string(out, value.view()) : append(out, Encoded{});
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    append_string(out, value);
  } else if constexpr (std::is_same_v<T, bool>) {
    out += value ? "true" : "false";
  } else if constexpr (std::is_integral_v<T>) {
    char digits[20];
    out.append(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
  } else if constexpr (std::is_same_v<T, std::optional<int64_t>>) {
    value ? append(out, *value) : append(out, Encoded{});
  } else {
    out += '[';
    for (const auto& item : value) {
      if (out.back() != '[') out += ',';
      append(out, item);
    }
    out += ']';
  }
}

template <class First, class... Rest>
std::string array(const First& first, const Rest&... rest) {
  std::string out = "[";
  out.reserve(128);
  append(out, first);
  (append(out += ',', rest), ...);
  out += ']';
  return out;
}

// Takes keys and values in turn.
template <class... KeysAndValues>
std::string object(const KeysAndValues&... parts) {
  std::string out;
  int count = 0;
  ((out += count == 0 ? '{' : count % 2 ? ':' : ',', ++count, append(out, parts)), ...);
  out += '}';
  return out;
}

}  // namespace json
}  // namespace safeops
