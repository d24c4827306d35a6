// Room for the large temporaries of one pass through a region. It must outlive them.
//
// It lies in a slab as large as any pass has needed so far.
class Arena {
 public:
  Buffer room_for(int64_t size, int dtype) {
    const size_t bytes = aligned(size * item_size(dtype));
    if (bytes < kSmallest) return Buffer(size, dtype);
    if (!slab_ && (capacity_ = needed())) slab_ = take_slab(capacity_);
    size_t start = 0;
    for (const auto& block : taken_) {
      if (block.first - start >= bytes) break;
      start = block.second;
    }
    taken_[start] = start + bytes;
    needed() = std::max(needed(), start + bytes);
    // The heap would keep the pages of a block that does not fit, beside those of the next slab.
    const std::shared_ptr<void> own = start + bytes > capacity_ ? fresh_pages(bytes) : nullptr;
    void* data = own ? own.get() : static_cast<char*>(slab_.get()) + start;
    return Buffer({data, dtype}, {data, [this, start, own](void*) { taken_.erase(start); }});
  }

  // One line more, since arrays that lie a power of two apart would compete for the cache.
  static size_t aligned(size_t bytes) { return (bytes + 127) / 64 * 64; }

 private:
  static size_t& needed() {
    static thread_local size_t bytes = 0;
    return bytes;
  }

  static const size_t kSmallest = 1 << 18;
  std::map<size_t, size_t> taken_;  // the ends of the blocks, by their starts
  std::shared_ptr<void> slab_;
  size_t capacity_ = 0;
};
