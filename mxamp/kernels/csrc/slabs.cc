#include "slabs.h"

#include "loops.h"

#ifdef MXAMP_HAS_OPERATORS
#include <sys/mman.h>

#include <iterator>
#include <map>
#include <mutex>

namespace {

struct Spare {
  std::mutex mutex;
  std::multimap<size_t, void*> slabs;  // by their size
  int releases = 0;
};

// Never destroyed, since MXNet's threads may still be running when the process exits.
Spare& spare = *new Spare;

void* mapped(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? throw std::bad_alloc() : data;
}

void give_back(void* data, size_t bytes, int releases_before) {
  const std::lock_guard<std::mutex> lock(spare.mutex);
  if (releases_before == spare.releases) {
    spare.slabs.emplace(bytes, data);
  } else {
    munmap(data, bytes);
  }
}

}  // namespace

std::shared_ptr<void> fresh_pages(size_t bytes) {
  return {mapped(bytes), [=](void* pages) { munmap(pages, bytes); }};
}

std::shared_ptr<void> take_slab(size_t bytes) {
  std::unique_lock<std::mutex> lock(spare.mutex);
  void* data;
  if (spare.slabs.empty()) {
    data = mapped(bytes);
  } else {
    auto nearest = spare.slabs.lower_bound(bytes);
    if (nearest == spare.slabs.end() ||
        (nearest != spare.slabs.begin() &&
         bytes - std::prev(nearest)->first < nearest->first - bytes)) {
      --nearest;
    }
    data = nearest->second;
    if (nearest->first != bytes) data = mremap(data, nearest->first, bytes, MREMAP_MAYMOVE);
    if (data != MAP_FAILED) spare.slabs.erase(nearest);
  }
  if (data == MAP_FAILED) throw std::bad_alloc();
  const int releases = spare.releases;
  lock.unlock();
  return {data, [=](void* slab) { give_back(slab, bytes, releases); }};
}

// The slabs that are in use go back to the system as soon as they are returned.
MXAMP_EXPORT void mxamp_release_slabs() {
  const std::lock_guard<std::mutex> lock(spare.mutex);
  for (const auto& slab : spare.slabs) munmap(slab.second, slab.first);
  spare.slabs.clear();
  ++spare.releases;
}
#else
MXAMP_EXPORT void mxamp_release_slabs() {}
#endif
