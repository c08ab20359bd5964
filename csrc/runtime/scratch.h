#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

namespace pycompile {

// Working space for one call: zeroed, and on the stack while it is small.
template <class T, size_t OnStack = 64>
class Scratch {
 public:
  explicit Scratch(size_t size) : size_(size), heap_(size > OnStack ? new T[size] : nullptr) {
    data_ = heap_ ? heap_.get() : stack_;
    std::fill_n(data_, size, T{});
  }
  Scratch(const Scratch&) = delete;
  T& operator[](size_t index) { return data_[index]; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }

 private:
  size_t size_;
  std::unique_ptr<T[]> heap_;
  T stack_[OnStack];
  T* data_;
};

}  // namespace pycompile
