// 3 x 3 convolution with a stride and a padding of 1. Tiles are transformed a slab at a time, and
// filters a panel at a time, so that neither is ever held whole.
#include "layouts.h"
#include "multiply.h"
#include "winograd_transforms.h"

namespace dlprof {
namespace {

constexpr int64_t kMostTiles = 192, kMostDepth = 128, kBand = 8 * kTileRows;

// One matrix for each place in a transformed tile. The extra vector keeps them in different sets
// of the cache.
struct Matrices {
  int64_t down, apart;
  float* data = nullptr;

  Matrices(int64_t rows, int64_t columns)
      : down(columns), apart((rows * columns / kLanes | 1) * kLanes) {}
  Target operator[](int place) const { return {data + place * apart, down, 1}; }
  Source source(int place) const { return {data + place * apart, down, 1}; }

  Tensor allocate(int places) {
    const Tensor memory = at::cpu::empty({places * apart}, at::kFloat);
    data = memory.mutable_data_ptr<float>();
    return memory;
  }
};

// Output channels. Where the last panel would be under a vector wide, the one before gives it one.
struct Panel {
  int64_t first, width;

  Panel(int64_t index, int64_t channels) {
    auto start = [=](int64_t at) {
      return at >= channels ? channels : channels - at < kLanes ? at - kLanes : at;
    };
    first = start(index * kPanel);
    width = start((index + 1) * kPanel) - first;
  }
};

template <int Tile>
struct Winograd {
  using T = Transforms<Tile>;
  static constexpr int kSide = Tile + 2, kPlaces = kSide * kSide;

  const int64_t height, width, rows = parts_of(height, Tile), columns = parts_of(width, Tile);

  // The pixels of a square that starts `margin` before the tile, or `outside` beyond the image.
  template <int Side, typename Number>
  void locate(Number* images, int64_t channels, int64_t tile, Number* outside,
              Number* (&pixels)[Side][Side]) const {
    constexpr int64_t kMargin = (Side - Tile) / 2;
    const int64_t image = tile / columns / rows, top = tile / columns % rows * Tile - kMargin,
                  left = tile % columns * Tile - kMargin;
    for (int64_t y = top; y < top + Side; ++y)
      for (int64_t x = left; x < left + Side; ++x)
        pixels[y - top][x - left] = y >= 0 && y < height && x >= 0 && x < width
                                        ? images + ((image * height + y) * width + x) * channels
                                        : outside;
  }

  // `count` channels of the tiles from `first` on become the rows `begin` to `end`.
  template <const auto& M>
  void transform_tiles(const float* images, int64_t channels, int64_t count, int64_t first,
                       int64_t begin, int64_t end, const Matrices made) const {
    const std::vector<float> zeros(count);
    const float* pixels[M.kColumns][M.kColumns];
    for (int64_t row = begin; row < end; ++row) {
      locate(images, channels, first + row, zeros.data(), pixels);
      for_whole_vectors(count, [&](int64_t at) {
        transform<M>(
            [&](int y, int x) { return load(pixels[y][x] + at); },
            [&](int y, int x, Floats one) { store(&made[y * kSide + x].at(row, at), one); });
      });
    }
  }

  // Calls `work(first, count, inputs)` for each slab of tiles.
  template <typename Work>
  void for_slabs(const Tensor& images, int64_t most, Work work) const {
    const int64_t channels = images.size(1), tiles = images.size(0) * rows * columns,
                  each = parts_of(tiles, parts_of(tiles, most));
    Matrices inputs(each, (parts_of(channels, kLanes) | 1) * kLanes);
    const Tensor memory = inputs.allocate(kPlaces);
    const float* const given = images.const_data_ptr<float>();
    for (int64_t first = 0; first < tiles; first += each) {
      const int64_t count = std::min(each, tiles - first);
      at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
        transform_tiles<T::kInputs>(given, channels, channels, first, begin, end, inputs);
      });
      work(first, count, inputs);
    }
  }

  // `taps` has nine rows of a panel for each input channel.
  static void transform_filters(const float* taps, int64_t depth, int64_t width, bool is_flipped,
                                const Matrices made) {
    const int64_t step = is_flipped ? -kPanel : kPanel;
    for (int64_t channel = 0; channel < depth; ++channel)
      for (int64_t at = 0; at < width; at += kLanes) {
        const float* const own = taps + (9 * channel + 8 * is_flipped) * kPanel + at;
        transform<T::kFilters>(
            [&](int y, int x) { return load(own + (3 * y + x) * step); },
            [&](int y, int x, Floats one) { store(&made[y * kSide + x].at(channel, at), one); });
      }
  }

  void write_outputs(const Matrices products, int64_t first, int64_t count, Panel panel,
                     const float* bias, float* result, int64_t channels) const {
    float nowhere[kPanel], *pixels[Tile][Tile];
    for (int64_t row = 0; row < count; ++row) {
      locate(result + panel.first, channels, first + row, nowhere, pixels);
      for_whole_vectors(panel.width, [&](int64_t at) {
        const Floats start = bias ? load(bias + panel.first + at) : Floats{};
        transform<T::kOutputs>(
            [&](int y, int x) { return load(&products[y * kSide + x].at(row, at)); },
            [&](int y, int x, Floats one) { store(pixels[y][x] + at, one + start); });
      });
    }
  }

  // Backward, the filters are turned over and lead from the outputs to the inputs.
  void correlate(const Tensor& images, const float* weight, const float* bias, bool is_backward,
                 const Tensor& result) const {
    const int64_t depth = images.size(1), channels = result.size(1),
                  panels = parts_of(channels, kPanel), groups = groups_for(panels),
                  deep = parts_of(depth, parts_of(depth, kMostDepth));
    float* const made = result.mutable_data_ptr<float>();
    for_slabs(images, groups * kMostTiles, [&](int64_t first, int64_t tiles, Matrices inputs) {
      const int64_t each = parts_of(tiles, groups);
      at::parallel_for(0, panels * parts_of(tiles, each), 1, [&](int64_t begin, int64_t end) {
        Matrices filters(deep, kPanel), products(each, kPanel);
        filters.data = room_for<0>(kPlaces * filters.apart);
        products.data = room_for<1>(kPlaces * products.apart);
        float* const taps = room_for<2>(9 * deep * kPanel);
        for (int64_t cell = begin; cell < end; ++cell) {
          const Panel panel(cell % panels, channels);
          const int64_t row = cell / panels * each, count = std::min(each, tiles - row);
          for (int64_t done = 0; done < depth; done += deep) {
            const int64_t some = std::min(deep, depth - done);
            if (!is_backward)
              pack_panels({weight + 9 * (panel.first * depth + done), 1, 9 * depth}, 9 * some,
                          panel.width, taps);
            for (int64_t one = 0; is_backward && one < some; ++one)
              pack_panels({weight + 9 * ((done + one) * channels + panel.first), 1, 9}, 9,
                          panel.width, taps + 9 * one * kPanel);
            transform_filters(taps, some, panel.width, is_backward, filters);
            for (int place = 0; place < kPlaces; ++place)
              multiply_panels(inputs.source(place).from(row, done), filters[place].data,
                              {count, parts_of(panel.width, kLanes) * kLanes, some},
                              products[place], {done ? products.source(place) : Source{}});
          }
          write_outputs(products, first + row, count, panel, bias, made, channels);
        }
      });
    });
  }

  void of_weight(const Tensor& images, const Tensor& upstream, const Tensor& result) const {
    const int64_t depth = images.size(1), channels = upstream.size(1),
                  panels = parts_of(channels, kPanel), each = parts_of(depth, groups_for(panels));
    const Tensor all_sums = at::cpu::empty({panels, depth, 9, kPanel}, at::kFloat);
    const float* const given = upstream.const_data_ptr<float>();
    float *const sums = all_sums.mutable_data_ptr<float>(), *const made =
                                                                result.mutable_data_ptr<float>();
    for_slabs(images, kMostTiles, [&](int64_t first, int64_t tiles, Matrices inputs) {
      const bool is_last = first + tiles == images.size(0) * rows * columns;
      at::parallel_for(0, panels * parts_of(depth, each), 1, [&](int64_t begin, int64_t end) {
        Matrices gradients(tiles, kPanel), products(kBand, kPanel);
        gradients.data = room_for<0>(kPlaces * gradients.apart);
        products.data = room_for<1>(kPlaces * products.apart);
        for (int64_t cell = begin; cell < end; ++cell) {
          const Panel panel(cell % panels, channels);
          transform_tiles<T::kOutputsBack>(given + panel.first, channels, panel.width, first, 0,
                                           tiles, gradients);
          const int64_t last = std::min(depth, (cell / panels + 1) * each);
          for (int64_t row = cell / panels * each; row < last; row += kBand) {
            const int64_t count = std::min(kBand, last - row);
            for (int place = 0; place < kPlaces; ++place)
              multiply_panels(inputs.source(place).from(0, row).transposed(), gradients[place].data,
                              {count, parts_of(panel.width, kLanes) * kLanes, tiles},
                              products[place], {});
            float* const taps = sums + 9 * (cell % panels * depth + row) * kPanel;
            add_taps(products, count, panel.width, first > 0, taps);
            if (is_last)
              transpose<float>(taps, kPanel, 9 * count, panel.width,
                               made + 9 * (panel.first * depth + row), 9 * depth);
          }
        }
      });
    });
  }

  static void add_taps(const Matrices products, int64_t count, int64_t width, bool has_sums,
                       float* taps) {
    for (int64_t row = 0; row < count; ++row)
      for (int64_t at = 0; at < width; at += kLanes)
        transform<T::kFiltersBack>(
            [&](int y, int x) { return load(&products[y * kSide + x].at(row, at)); },
            [&](int y, int x, Floats one) {
              float* const sum = taps + (9 * row + 3 * y + x) * kPanel + at;
              store(sum, has_sums ? load(sum) + one : one);
            });
  }

  // Each panel is shared by this many threads, so that all have about as much to do.
  static int64_t groups_for(int64_t panels) {
    const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
    int64_t groups = 1;
    while (8 * parts_of(panels * groups, threads) * threads > 9 * panels * groups) ++groups;
    return groups;
  }
};

void check(const Tensor& images, const Tensor& weight, int64_t tile) {
  TORCH_CHECK(is_plain_float(images) && images.dim() == 4 && (tile == 2 || tile == 4) &&
                  weight.sizes().equals({weight.size(0), images.size(1), 3, 3}) &&
                  std::min(weight.size(0), weight.size(1)) >= kLanes,
              "Winograd's kernel needs 3 x 3 filters, a vector of channels, and a tile of 2 or 4");
}

template <typename Run>
void with_kernel(const Tensor& images, int64_t tile, Run run) {
  const int64_t height = images.size(2), width = images.size(3);
  tile == 2 ? run(Winograd<2>{height, width}) : run(Winograd<4>{height, width});
}

Tensor correlate(const Tensor& images, const Tensor& weight, const float* bias, int64_t tile,
                 bool is_backward) {
  const Tensor filters = weight.contiguous(),
               result = at::cpu::empty(
                   {images.size(0), weight.size(is_backward), images.size(2), images.size(3)},
                   at::kFloat, kLast);
  with_kernel(images, tile, [&](auto kernel) {
    kernel.correlate(images, filters.const_data_ptr<float>(), bias, is_backward, result);
  });
  return result;
}

Tensor laid_out_like(const Tensor& images, const Tensor& result) {
  return in_layout(result, images.is_contiguous() ? at::MemoryFormat::Contiguous : kLast);
}

Tensor forward(const Tensor& images, const Tensor& weight, const std::optional<Tensor>& bias,
               int64_t tile) {
  check(images, weight, tile);
  TORCH_CHECK(!bias || bias->sizes().equals({weight.size(0)}), "Each filter needs one bias");
  const Tensor start = bias ? bias->contiguous() : Tensor();
  return laid_out_like(images,
                       correlate(in_layout(images, kLast), weight,
                                 bias ? start.const_data_ptr<float>() : nullptr, tile, false));
}

std::tuple<Tensor, Tensor> backward(const Tensor& upstream, const Tensor& images,
                                    const Tensor& weight, int64_t tile, bool wants_images,
                                    bool wants_weight) {
  check(images, weight, tile);
  TORCH_CHECK(
      upstream.sizes().equals({images.size(0), weight.size(0), images.size(2), images.size(3)}),
      "The gradient must have the shape of the output");
  const Tensor dense = in_layout(upstream, kLast);
  Tensor of_images, of_weight;
  if (wants_images)
    of_images = laid_out_like(images, correlate(dense, weight, nullptr, tile, true));
  if (wants_weight) {
    of_weight = at::cpu::empty(weight.sizes(), at::kFloat);
    with_kernel(images, tile,
                [&](auto kernel) { kernel.of_weight(in_layout(images, kLast), dense, of_weight); });
  }
  return {of_images, of_weight};
}

}  // namespace

TORCH_LIBRARY(dlprof_winograd, library) {
  library.def("convolve", forward);
  library.def("convolve_backward", backward);
}

}  // namespace dlprof
