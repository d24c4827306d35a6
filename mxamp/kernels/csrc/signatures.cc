// The facts of mxamp/_mxnet/descriptions.py as one text, without a trip through ctypes for each.
#include <string>

#include "loops.h"

namespace {

// Functions of MXNet's C API. Each returns 0 if it succeeds.
struct Api {
  int (*is_recording)(bool*);
  int (*is_training)(bool*);
  int (*dtype)(void*, int*);
  int (*storage_type)(void*, int*);
  int (*context)(void*, int*, int*);
  int (*shape)(void*, int*, const int**);
  int (*gradient)(void*, void**);
  int (*free_array)(void*);
  int (*record)(void*, void**);
  int (*name)(void*, const char**, int*);
  int (*attribute)(void*, const char*, const char**, int*);
  int (*free_symbol)(void*);
};

void append(std::string& text, unsigned number) {
  do text += char('0' + number % 32);
  while (number /= 32);
  text += ' ';
}

void append_history(const Api& api, void* array, std::string& text) {
  void *gradient = nullptr, *symbol = nullptr;
  const char* word = nullptr;
  int found = 0;
  if (!api.gradient(array, &gradient) && gradient) {
    api.storage_type(gradient, &found);
    text += found ? "sparse" : "dense";
    api.free_array(gradient);
  } else if (!api.record(array, &symbol)) {
    // The first two letters tell a constant ("null") from a leaf and from a result.
    if (!api.name(symbol, &word, &found) && found) text.append(std::string(word), 0, 2);
    if (!api.attribute(symbol, "op_name", &word, &found) && found) text += word;
    api.free_symbol(symbol);
  }
}

}  // namespace

// The text lasts until this thread's next call.
MXAMP_EXPORT const char* mxamp_signature(const Api* api, void* const* arrays, int count) {
  static thread_local std::string text;
  bool is_recording = false, is_training = false;
  api->is_recording(&is_recording);
  api->is_training(&is_training);
  text.assign(1, '0' + 2 * is_recording + is_training);
  for (int i = 0; i < count; ++i) {
    int dtype = -1, storage = -1, device = -1, device_number = 0, rank = 0;
    const int* extents = nullptr;
    api->dtype(arrays[i], &dtype);
    api->storage_type(arrays[i], &storage);
    api->context(arrays[i], &device, &device_number);
    api->shape(arrays[i], &rank, &extents);
    for (int number : {dtype, storage, device, rank}) append(text, number);
    for (int axis = 0; axis < rank; ++axis) append(text, extents[axis]);
    if (is_recording) append_history(*api, arrays[i], text);
    text += '\n';
  }
  return text.c_str();
}
