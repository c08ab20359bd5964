// The file of weights, mapped into memory.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "description.h"
#include "pool.h"

namespace pycompile::exported {

class Weights {
 public:
  Weights(std::string path, int64_t bytes) : path_(std::move(path)), bytes_(bytes) {
    const int file = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (file >= 0 && fstat(file, &status) == 0) memory_ = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file, 0);
    const int error = errno;
    if (file >= 0) close(file);
    if (memory_ == MAP_FAILED) throw std::system_error(error, std::generic_category(), path_ + " cannot be opened");
    if (status.st_size == bytes) return;
    munmap(memory_, bytes);
    throw std::runtime_error(path_ + " is truncated, or belongs to another export: it has " +
                             std::to_string(status.st_size) + " bytes, not " + std::to_string(bytes));
  }
  Weights(const Weights&) = delete;
  ~Weights() { munmap(memory_, bytes_); }

  char* address(const Chunk& chunk) const { return static_cast<char*>(memory_) + chunk.offset; }

  // Compares checksums, as `pycompile.exporting.weights` defines them. The threads so fault the pages in together,
  // which the first run would otherwise have to do.
  void verify(const std::vector<const Chunk*>& chunks, Pool& pool) const {
    struct Piece {
      std::span<const uint64_t> words;
      size_t chunk;
      uint64_t first_word;
    };
    std::vector<Piece> pieces;
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      const std::span words(reinterpret_cast<const uint64_t*>(address(*chunks[chunk])), chunks[chunk]->bytes / 8);
      for (size_t at = 0; at < words.size(); at += kPieceWords)
        pieces.push_back({words.subspan(at, std::min(kPieceWords, words.size() - at)), chunk, at});
    }
    std::vector<std::atomic<uint64_t>> sums(chunks.size());
    std::atomic<size_t> next = 0;
    pool.run([&](int, int) {
      for (size_t at; (at = next++) < pieces.size();)
        sums[pieces[at].chunk] += weighted_sum(pieces[at].words, pieces[at].first_word);
    });
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk)
      if (sums[chunk] != chunks[chunk]->checksum)
        throw std::runtime_error(path_ + " is damaged, or belongs to another export: a checksum differs");
  }

 private:
  static constexpr size_t kPieceWords = 1 << 18;

  static uint64_t weighted_sum(std::span<const uint64_t> words, uint64_t position) {
    uint64_t total = 0;
    for (const uint64_t word : words) total += word * (2 * position++ + 1);
    return total;
  }

  std::string path_;
  int64_t bytes_;
  void* memory_ = MAP_FAILED;
};

}  // namespace pycompile::exported
