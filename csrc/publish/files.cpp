#include "publish/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>
#include <filesystem>
#include <tuple>

namespace torchpace::publish {

void replace_file(const std::string& path, const std::string& text) {
  const std::string partial = path + "." + std::to_string(getpid()) + ".partial";
  std::FILE* file = std::fopen(partial.c_str(), "we");
  if (file == nullptr && errno == ENOENT) {
    std::filesystem::create_directories(std::filesystem::path(path).parent_path());
    file = std::fopen(partial.c_str(), "we");
  }
  if (file == nullptr) throw std::system_error(errno, std::generic_category());
  int error = std::fwrite(text.data(), 1, text.size(), file) == text.size() ? 0 : errno;
  if (std::fclose(file) != 0) error = errno;
  if (error == 0 && std::rename(partial.c_str(), path.c_str()) != 0) error = errno;
  if (error == 0) return;
  remove_file(partial);
  throw std::system_error(error, std::generic_category());
}

void append_whole(const std::string& path, std::string_view bytes) {
  constexpr int kFlags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC;
  int file = open(path.c_str(), kFlags, 0666);
  while (file < 0 && errno == EINTR) file = open(path.c_str(), kFlags, 0666);
  if (file < 0 && errno == ENOENT) {
    std::filesystem::create_directories(std::filesystem::path(path).parent_path());
    file = open(path.c_str(), kFlags, 0666);
  }
  if (file < 0) throw std::system_error(errno, std::generic_category());
  int error = 0;
  off_t written = 0;
  while (error == 0 && !bytes.empty()) {
    const ssize_t size = write(file, bytes.data(), bytes.size());
    if (size < 0) {
      error = errno == EINTR ? 0 : errno;
    } else {
      written += size;
      bytes.remove_prefix(static_cast<size_t>(size));
    }
  }
  if (error != 0 && written > 0) std::ignore = ftruncate(file, lseek(file, 0, SEEK_CUR) - written);
  if (close(file) != 0 && error == 0) error = errno;
  if (error != 0) throw std::system_error(error, std::generic_category());
}

void remove_file(const std::string& path) noexcept { unlink(path.c_str()); }

int64_t number_after(const std::string& path, std::string_view start) {
  constexpr size_t kDigits = 9;
  std::string text(start.size() + kDigits, ' ');
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return 0;
  const size_t size = std::fread(text.data(), 1, text.size(), file);
  std::fclose(file);
  int64_t number = 0;
  if (text.starts_with(start)) std::from_chars(&text[start.size()], &text[size], number);
  return number;
}

}  // namespace torchpace::publish
