/* Shared memory that remembers who last read and wrote each 32-bit word, and when. */
#include <cstring>
#include <vector>

#include "machine.h"

namespace standin {

namespace {

constexpr int most_bytes = 99 * 1024;
constexpr int most_warps = 32;

/* Who made an access: a thread, or one of these. */
constexpr int several_lanes = -1, several_warps = -2;

struct Access {
    uint32_t time;
    int16_t warp, thread;
};

struct Word {
    Access write, read;
    bool in_flight;
};

struct Copy {
    int offset;
    const char *from;
};

char memory[most_bytes];
Word words[most_bytes / 4];
int size;
std::vector<Copy> copies[most_warps * warp_size];

/* The clock ticks at every barrier. */
uint32_t now = 1, block_start, block_ordered, warp_ordered[most_warps];

Access this_thread() {
    return {now, static_cast<int16_t>(position.thread / warp_size),
            static_cast<int16_t>(position.thread)};
}

bool comes_before(Access earlier, Access later) {
    if (earlier.time < block_ordered)
        return true;
    if (earlier.warp != later.warp)
        return false;
    return earlier.time < warp_ordered[later.warp] ||
           (earlier.thread == later.thread && later.thread != several_lanes);
}

Word *words_at(int offset, int bytes, int alignment, Site site) {
    if (offset < 0 || offset > size - bytes)
        fault(site, "access outside shared memory");
    if ((offset & (alignment - 1)) != 0 || (offset | bytes) % 4 != 0)
        fault(site, "misaligned access to shared memory");
    return &words[offset / 4];
}

void read(Access reader, void *to, int offset, int bytes, int alignment, Site site) {
    Word *first = words_at(offset, bytes, alignment, site);
    for (Word *word = first; word < first + bytes / 4; word++) {
        if (word->in_flight)
            fault(site, "read of shared memory before its cp.async was waited for");
        if (word->write.time < block_start)
            fault(site, "read of shared memory that nobody wrote");
        if (!comes_before(word->write, reader))
            fault(site, "read of shared memory that another thread wrote, with no barrier between");
        if (comes_before(word->read, reader))
            word->read = reader;
        else if (word->read.warp == reader.warp)
            word->read = {now, reader.warp, several_lanes};
        else
            word->read = {now, several_warps, several_lanes};
    }
    std::memcpy(to, memory + offset, bytes);
}

void claim(int offset, int bytes, int alignment, bool in_flight, Site site) {
    const Access writer = this_thread();
    Word *first = words_at(offset, bytes, alignment, site);
    for (Word *word = first; word < first + bytes / 4; word++) {
        if (word->in_flight)
            fault(site, "write to shared memory before its cp.async was waited for");
        if (!comes_before(word->write, writer) || !comes_before(word->read, writer))
            fault(site, "write to shared memory that another thread uses, with no barrier between");
        word->write = writer;
        word->in_flight = in_flight;
    }
}

} // namespace

void reset_shared_memory(int bytes) {
    size = bytes;
    block_start = block_ordered = ++now;
}

void order_block() {
    block_ordered = ++now;
}

void order_warp() {
    warp_ordered[position.thread / warp_size] = ++now;
}

void read_shared(void *to, int offset, int bytes, int alignment, Site site) {
    read(this_thread(), to, offset, bytes, alignment, site);
}

void read_shared_as_warp(void *to, int offset, Site site) {
    read({now, this_thread().warp, several_lanes}, to, offset, 16, 16, site);
}

void write_shared(int offset, const void *from, int bytes, int alignment, Site site) {
    claim(offset, bytes, alignment, false, site);
    std::memcpy(memory + offset, from, bytes);
}

void copy_async(int offset, const char *from, Site site) {
    claim(offset, 16, 16, true, site);
    copies[position.thread].push_back({offset, from});
}

/* A copy lands as late as it may, and counts as written only then. */
void wait_for_copies(Site site) {
    for (const Copy &copy : copies[position.thread]) {
        for (int word = 0; word < 4; word++)
            words[copy.offset / 4 + word].in_flight = false;
        write_shared(copy.offset, copy.from, 16, 16, site);
    }
    copies[position.thread].clear();
}

void check_no_copies() {
    if (!copies[position.thread].empty())
        fault(Site::current(), "a thread ends before its cp.async was waited for");
}

} // namespace standin
