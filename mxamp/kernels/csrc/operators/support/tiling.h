// How a stage's places are cut into tiles, and how a tensor's values get into a tile and out of it.

const int64_t kTile = 512;  // values; a dozen tiles stay in the first cache
const int64_t kLanes = 8;
// A tile's scratch memory is a little longer, so that its last run may end in a whole vector.
const int64_t kSlot = kTile + 2 * kLanes;

typedef float Lanes __attribute__((vector_size(kLanes * sizeof(float))));
MXAMP_INLINE Lanes lanes_at(const float* values) { return _mm256_loadu_ps(values); }

// One tensor's values along a stage's axes.
struct Access {
  Values values;
  Shape strides;
  int64_t size = 0;  // of the whole tensor

  // Within a tile it has runs of this length, which begin at `starts` and are dense or constant.
  int64_t run;
  bool repeats;
  std::vector<int32_t> starts;
  Shape steps;  // from tile to tile, along each outer loop

  bool is_dense() const { return starts.size() == 1 && !repeats; }

  // Calls `body(place in the tile, place in the tensor, length)` for the first `n` of a tile.
  template <class Body>
  MXAMP_INLINE void each_run(int64_t n, const Body& body) const {
    const int32_t* start = starts.data();
    for (int64_t at = 0; at < n; at += run) body(at, *start++, std::min(run, n - at));
  }

  void load(Values from, float* tile, int64_t n) const {
    if (run == 1 && from.dtype == kFloat32) {
      MXAMP_EACH(i, n) tile[i] = from.floats()[starts[i]];
      return;
    }
    each_run(n, [&](int64_t at, int64_t start, int64_t length) {
      if (!repeats) return copy_run(from + start, tile + at, length);
      float scratch;
      const __m256 value = _mm256_set1_ps(*(from + start).read(1, &scratch));
      for (int64_t i = 0; i < length; i += kLanes) _mm256_storeu_ps(tile + at + i, value);
    });
  }

  void store(const float* tile, Values to, int64_t n) const {
    if (run == 1 && to.dtype == kFloat32) {
      for (int64_t i = 0; i < n; ++i) to.floats()[starts[i]] = tile[i];
      return;
    }
    each_run(n, [&](int64_t at, int64_t start, int64_t length) {
      (to + start).write(tile + at, length);
    });
  }
};

// A tile is the whole of the innermost axes, and a piece of the next. Outer loops go over the rest.
class Tiling {
 public:
  Tiling(Shape extents, std::vector<Access*>& accesses) {
    merge(extents, accesses);
    size_t cut = extents.size() - 1;
    while (cut > 0 && row * extents[cut] <= kTile) row *= extents[cut--];
    length = extents[cut];
    const int64_t pieces = (length + kTile / row - 1) / (kTile / row);
    piece = (length + pieces - 1) / pieces;
    if (row == 1) piece = std::min((piece + 15) / 16 * 16, length);  // whole vectors
    counts.assign(extents.begin(), extents.begin() + cut + 1);
    counts[cut_loop = cut] = (length + piece - 1) / piece;
    extents[cut] = piece;
    for (Access* each : accesses) find_runs(*each, extents, cut);
  }

  int64_t tiles() const { return product_of(counts); }
  int64_t values() const { return tiles() * piece * row; }
  int64_t size_at(const Shape& index) const {
    return std::min(piece, length - index[cut_loop] * piece) * row;
  }

  // Puts first the loops along which `access` moves, and returns how many there are.
  size_t lead_with(const Access& access, std::vector<Access*>& accesses) {
    Shape order(counts.size());
    std::iota(order.begin(), order.end(), 0);
    const auto moves = [&](int64_t loop) { return access.steps[loop] != 0; };
    const size_t leading = std::stable_partition(order.begin(), order.end(), moves) - order.begin();
    cut_loop = std::find(order.begin(), order.end(), cut_loop) - order.begin();
    counts = permuted(counts, order);
    for (Access* each : accesses) each->steps = permuted(each->steps, order);
    return leading;
  }

  Shape counts;  // of the outer loops

 private:
  // Drops axes of size 1, and joins neighbours that all tensors step through as one.
  static void merge(Shape& extents, std::vector<Access*>& accesses) {
    size_t kept = 0;
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      const int64_t extent = extents[axis];
      if (extent == 1) continue;
      const bool joins = kept > 0 && std::all_of(accesses.begin(), accesses.end(), [&](Access* x) {
                           return x->strides[kept - 1] == x->strides[axis] * extent;
                         });
      kept += !joins;
      extents[kept - 1] = joins ? extents[kept - 1] * extent : extent;
      for (Access* each : accesses) each->strides[kept - 1] = each->strides[axis];
    }
    extents.resize(kept);
    if (!kept) extents = {1};
    for (Access* each : accesses) kept ? each->strides.resize(kept) : each->strides.assign(1, 1);
  }

  void find_runs(Access& access, const Shape& extents, size_t cut) const {
    const Shape& strides = access.strides;
    access.steps.assign(strides.begin(), strides.begin() + cut + 1);
    access.steps[cut] *= piece;
    access.repeats = strides.back() == 0, access.run = 1;
    size_t inner = extents.size();
    while (inner > cut && strides[inner - 1] == (access.repeats ? 0 : access.run)) {
      access.run *= extents[--inner];
    }
    // A loop over a few values costs more than looking up each of them.
    if (access.run < 8 && inner > cut) access.run = 1, inner = extents.size();
    access.starts = {0};
    for (size_t axis = inner; axis-- > cut;) {
      const size_t known = access.starts.size();
      access.starts.resize(known * extents[axis]);
      for (size_t i = known; i < access.starts.size(); ++i) {
        access.starts[i] = access.starts[i - known] + strides[axis];
      }
    }
  }

  int64_t row = 1, length, piece;  // a tile has `piece` rows, of the `length` along the cut axis
  int64_t cut_loop;
};
