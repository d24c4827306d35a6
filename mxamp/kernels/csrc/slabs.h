// Large blocks of memory whose pages are kept from one step to the next.
//
// glibc gives such blocks back to the system, and faulting their pages in again can take a third of
// a step. A slab that is returned waits for the next request, and is resized to fit it.
#ifndef MXAMP_SLABS_H_
#define MXAMP_SLABS_H_

#include <stddef.h>

#include <memory>

std::shared_ptr<void> take_slab(size_t bytes);
// These go back to the system at once.
std::shared_ptr<void> fresh_pages(size_t bytes);

#endif  // MXAMP_SLABS_H_
