// A merge sort of (key, position) items. Blocks first sort pieces of each row in shared memory, and
// each later launch merges FAN sorted pieces into one. A piece keeps only its first `kept` items.

enum Direction { Ascending, Descending };

// Unsigned, and in the order of the elements. NaN is last, and the two zeros are equal.
template <class T> __device__ auto sort_key(T a) {
    if constexpr (sizeof(T) == 8) {
        if constexpr (!is_real<T>) return uint64(a) - uint64(lowest<T>());
        else return a != a ? ~0ULL : a < 0 ? ~__double_as_longlong(a) : __double_as_longlong(a) | 1ULL << 63;
    } else {
        if constexpr (!is_real<T>) return uint32(a) - uint32(lowest<T>());
        else return a != a ? ~0u : a < 0 ? ~__float_as_uint(a) : __float_as_uint(a) | 1u << 31;
    }
}

template <class Index, class Item> struct Sort {
    static constexpr int THREADS = 1024, SLOTS = 2 * THREADS;
    const Index rows, columns, kept;
    const Index span;  // How many elements of a row each piece stands for, once this launch is done.
    const Index pieces = (columns + span - 1) / span, room = min(span, kept);
    Item* const to;

    __device__ Sort(Index rows, Index columns, Index kept, Index span, void* to)
        : rows(rows), columns(columns), kept(kept), span(span), to(static_cast<Item*>(to)) {}

    // A block sorts SLOTS / span pieces side by side, with a bitonic network.
    template <Direction DIRECTION, class Source, class Finish>
    __device__ void sort_pieces(Source source, Finish finish) const {
        __shared__ Item items[SLOTS];
        auto each = [&](auto visit) {
            for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
                const Index piece = Index(blockIdx.x) * (SLOTS / span) + slot / span;
                const Index row = piece / pieces, col = piece % pieces * span + slot % span;
                visit(items[slot], row < rows && col < columns, row, col, slot % span);
            }
        };
        each([&](Item& item, bool exists, Index row, Index col, Index) {
            item = ~Item(0);
            if (!exists) return;
            const auto key = sort_key(source(row, col));
            item = Item(DIRECTION == Descending ? ~key : key) << bits<Item> / 2 | col;
        });
        for (int size = 2; size <= span; size *= 2)
            for (int distance = size / 2; distance; distance /= 2) {
                __syncthreads();
                const int low = 2 * threadIdx.x - (threadIdx.x & distance - 1);
                const int high = low ^ (distance == size / 2 ? size - 1 : distance);
                const Item a = items[low], b = items[high];
                if (b < a) items[low] = b, items[high] = a;
            }
        __syncthreads();
        each([&](Item item, bool exists, Index row, Index col, Index rank) {
            if (exists) place(item, row, col / span, rank, finish);
        });
    }

    // A thread takes one item. Its rank is how many in its own and the sibling pieces come first.
    template <int FAN, class Finish> __device__ void merge(const void* sorted, Finish finish) const {
        const Index old_span = span / FAN, old_room = min(old_span, kept);
        const Index old_pieces = (columns + old_span - 1) / old_span;
        const Index thread = Index(blockIdx.x) * BLOCK + threadIdx.x;
        const Index row = thread / old_room / old_pieces, own = thread / old_room % old_pieces;
        auto length = [&](Index piece) { return min(old_room, columns - piece * old_span); };
        if (row >= rows || thread % old_room >= length(own)) return;
        const Item* items = static_cast<const Item*>(sorted) + row * old_pieces * old_room;
        const Item item = items[own * old_room + thread % old_room];
        const Index first = own / FAN * FAN;
        Index rank = thread % old_room;
        for (Index piece = first; piece < min(first + FAN, old_pieces) && rank < kept; ++piece)
            if (piece != own) rank += search<false>(items + piece * old_room, length(piece), item);
        place(item, row, own / FAN, rank, finish);
    }

  private:
    template <class Finish>
    __device__ void place(Item item, Index row, Index piece, Index rank, Finish finish) const {
        if (rank >= kept) return;
        if (pieces == 1) finish(row, rank, {int64(item & ~Item(0) >> bits<Item> / 2)});
        else to[(row * pieces + piece) * room + rank] = item;
    }
};
