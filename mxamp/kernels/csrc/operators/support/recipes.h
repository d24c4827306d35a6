// The members of a region, and reading them from the text that compiler/passes/regions.py writes.

struct Member {
  const OperatorEntry* entry;
  Attributes attrs;
  Shape in, out;               // the numbers of values; the region's inputs come first
  std::string needs_gradient;  // a 0 for each input that needs none
};

struct Recipe {
  explicit Recipe(const std::string& text) {
    std::istringstream all(text);
    for (std::string part; std::getline(all, part, '|');) {
      std::map<std::string, std::string> texts;
      std::istringstream pairs(part);
      for (std::string key; std::getline(pairs, key, '=');) std::getline(pairs, texts[key], ';');
      const Attributes attrs(texts);
      const OperatorEntry* entry = MXAMP_TABLE;
      while (entry->name && attrs.text("op") != entry->name) ++entry;
      require(entry->name, "a region names an unknown operator");
      members.push_back({entry, attrs, attrs.integers("in"), attrs.integers("out"),
                         attrs.text("needs_gradient")});
      members.back().needs_gradient.resize(members.back().in.size(), '1');
    }
    require(!members.empty() && !members.back().out.empty(), "a region is empty");
    values = members.back().out.back() + 1;
  }

  std::vector<Member> members;  // each after those that it reads
  int64_t values;
};

// The terms of one value's gradient. A second term makes the sum float32.
class GradientSum {
 public:
  // A term that `is_spare` may be written to.
  void add(const Buffer& term, bool is_spare, int64_t size) {
    if (!sum_) return void((sum_ = term, is_spare_ = is_spare));
    const Buffer to = is_spare_ && sum_.dtype == kFloat32  ? sum_
                      : is_spare && term.dtype == kFloat32 ? term
                                                           : Buffer(size);
    each_run(size, [&](int64_t at, int64_t n) {
      float first[kRun], second[kRun], *total = to.floats() + at;
      const float *a = (sum_ + at).read(n, first), *b = (term + at).read(n, second);
      MXAMP_EACH(i, n) total[i] = a[i] + b[i];
    });
    sum_ = to, is_spare_ = true;
  }

  void write(Values to, int64_t size) const {
    if (!sum_) return fill_zeros(to, size);
    if (sum_.data != to.data) copy(sum_, to, size);
  }

  // It is empty afterwards.
  Buffer take(int64_t size, int dtype) {
    const Buffer total = sum_ && sum_.dtype == dtype ? sum_ : Buffer(size, dtype);
    write(total, size);
    sum_ = Buffer();
    return total;
  }

 private:
  Buffer sum_;
  bool is_spare_ = false;
};
