// Hashing and looking up whole columns of labels. The hash function is the murmurhash package's,
// which hands it over in a capsule.
#pragma once

#include <pybind11/pybind11.h>

#include <limits>
#include <span>

#include "bindings/arguments.h"
#include "cpu/label_index.h"

namespace sl::bindings {

using Hash128 = void (*)(const void* key, int length, uint32_t seed, void* out);

inline Hash128 read_hash(const pybind11::capsule& capsule) {
  void* address = PyCapsule_GetPointer(capsule.ptr(), "void (void const *, int, uint32_t, void *)");
  if (address == nullptr) throw pybind11::error_already_set();
  return reinterpret_cast<Hash128>(address);
}

// An int64 tensor of shape (count, 2).
inline std::span<cpu::LabelKey> read_keys(handle keys) {
  const Matrix view = Arguments().matrix(keys, "keys");
  require(view.type == Type::kInt64 && view.width == 2, "keys", "be pairs of int64");
  return {static_cast<cpu::LabelKey*>(view.data), static_cast<size_t>(view.rows)};
}

inline void hash_one(Hash128 hash, const char* text, int64_t length, uint32_t seed, void* out) {
  require(length <= std::numeric_limits<int>::max(), "a label", "be shorter than 2 GB");
  hash(text, static_cast<int>(length), seed, out);
}

// Label i is the bytes from offsets[i] to offsets[i + 1].
inline void hash_bytes(const pybind11::capsule& function, handle offsets, handle bytes,
                       uint32_t seed, handle out) {
  const Hash128 hash = read_hash(function);
  const auto keys = read_keys(out);
  const Arguments read;
  const auto* ends =
      read.array(offsets, "offsets", Type::kInt64, std::ssize(keys) + 1).as<int64_t>();
  const Array text = read.array(bytes, "bytes", Type::kInt8, read.matrix(bytes, "bytes").width);
  const pybind11::gil_scoped_release unlocked;
  for (size_t i = 0; i < keys.size(); ++i) {
    const int64_t begin = read_once(ends[i]);
    const int64_t end = read_once(ends[i + 1]);
    require(0 <= begin && begin <= end && end <= text.size, "offsets", "lie within the bytes");
    hash_one(hash, text.as<char>() + begin, end - begin, seed, &keys[i]);
  }
}

// Returns false if one of the labels is not a string.
inline bool hash_strings(const pybind11::capsule& function, const pybind11::list& labels,
                         uint32_t seed, handle out) {
  constexpr size_t kAhead = 16;
  const Hash128 hash = read_hash(function);
  const auto keys = read_keys(out);
  require(keys.size() == labels.size(), "keys", "be as many as the labels");
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kAhead < keys.size())
      prefetch(reinterpret_cast<uintptr_t>(PyList_GET_ITEM(labels.ptr(), i + kAhead)) + 32);
    PyObject* const label = PyList_GET_ITEM(labels.ptr(), i);
    if (!PyUnicode_Check(label)) return false;
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(label, &length);
    if (text == nullptr) {  // it has a lone surrogate
      PyErr_Clear();
      return false;
    }
    hash_one(hash, text, length, seed, &keys[i]);
  }
  return true;
}

// The GIL keeps an index from growing while it is read.
inline void bind_labels(pybind11::module_& module) {
  module.def("hash_bytes", hash_bytes);
  module.def("hash_strings", hash_strings);
  pybind11::class_<cpu::LabelIndex>(module, "LabelIndex")
      .def(pybind11::init())
      .def("add", [](cpu::LabelIndex& index, handle keys) { index.add(read_keys(keys)); })
      .def("find", [](const cpu::LabelIndex& index, handle keys, int32_t first, handle out) {
        const auto wanted = read_keys(keys);
        return index.find(
            wanted, first,
            Arguments().array(out, "out", Type::kInt64, std::ssize(wanted)).as<int64_t>());
      });
}

}  // namespace sl::bindings
