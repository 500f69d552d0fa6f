/* Shoehorn's pool, for C and C++. `python -m shoehorn.profiler.pool` prints the compiler's flags.
 *
 * A function that returns an int returns 0 or an errno value. The others return 0 or NULL when they
 * fail, and set errno. Either way shoehorn_last_error says what happened.
 *
 *   ENOMEM  The limit is reached, or the device, the host or the disk is full.
 *   EINVAL  No live block starts there, or an argument is out of range. Nothing has changed.
 *   ENODEV  There is no such GPU, or no CUDA driver.
 *   EPERM   The process is a fork of the one that opened this tier. Only the host's is inherited.
 *   others  From the file system, or EIO from CUDA.
 *
 * Every function may be called from any thread. A stream is a CUstream or a cudaStream_t of the
 * tier's GPU, where NULL is the default stream. The host and files ignore streams.
 */
#ifndef SHOEHORN_H_
#define SHOEHORN_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Later versions only add functions. */
#define SHOEHORN_ABI_VERSION 1
int shoehorn_abi_version(void);

/* Describes the calling thread's latest failure. The text lasts until its next one. */
const char* shoehorn_last_error(void);

typedef struct shoehorn_tier shoehorn_tier;

/* A process has one of each, which JAX and Python use too. They last as long as it does. */
shoehorn_tier* shoehorn_open_device(int gpu);
shoehorn_tier* shoehorn_open_pinned(int gpu);
shoehorn_tier* shoehorn_open_host(void);
/* A new file in that folder, which goes with the process. On Windows the name is in UTF-8. */
shoehorn_tier* shoehorn_open_file(const char* folder);
/* Deletes a file, with its blocks. Other tiers stay open. */
void shoehorn_close(shoehorn_tier* tier);
/* Whether it is a file on tmpfs or ramfs, where it saves no memory. */
int shoehorn_is_file_in_ram(shoehorn_tier* tier);

/* The address of a block, aligned to 256 bytes. In a file it is an offset, for the copies below.
 *
 * Work that goes on `stream` from now on may use the block. The host may use a pinned one at once
 * if `stream` is NULL. The stream must last until the block is freed. Size 0 gets one too. */
uintptr_t shoehorn_allocate(shoehorn_tier* tier, size_t size, void* stream);
/* Doesn't wait. Whoever gets these bytes next runs after all that is on the block's streams now. */
int shoehorn_free(shoehorn_tier* tier, uintptr_t block);
/* Says that this stream uses the block too. Ordering its work after the others' is up to you. */
int shoehorn_use_on(shoehorn_tier* tier, uintptr_t block, void* stream);
/* A promise that the stream isn't destroyed until this is called again with `lasts` 0. It spares
 * each free on that stream an event. The default stream needs none. */
int shoehorn_set_stream_lasts(shoehorn_tier* tier, void* stream, int lasts);

/* A position in a block. Without a tier, `block` is the address of other memory of the host. */
typedef struct {
  shoehorn_tier* tier;
  uintptr_t block;
  size_t offset;
} shoehorn_place;

/* Copies between any tiers. It waits for the streams of both blocks, and then for the copy. */
int shoehorn_copy(shoehorn_place to, shoehorn_place from, size_t size);
/* Copies between the device and pinned tiers of one GPU. The copy goes on `stream`, after all that
 * is on the streams of both blocks, and `stream` becomes one of theirs. */
int shoehorn_copy_async(shoehorn_place to, shoehorn_place from, size_t size, void* stream);

/* Caps the reserved bytes, in whole pages. Fails if live blocks hold more. SIZE_MAX lifts it. */
int shoehorn_set_limit(shoehorn_tier* tier, size_t bytes);
/* Gives back the pages that no block touches, once no stream can still be using them. */
void shoehorn_trim(shoehorn_tier* tier);

typedef struct {
  size_t live_bytes;
  size_t peak_bytes;         /* the most bytes live at once */
  size_t reserved_bytes;     /* what the tier holds, holes included */
  size_t largest_free_bytes; /* the largest block that fits within the limit */
  size_t allocations;
} shoehorn_stats;
shoehorn_stats shoehorn_get_stats(shoehorn_tier* tier);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
